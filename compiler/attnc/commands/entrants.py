"""The models of a benchmark: a spec's builds, other folders, and the checkpoint behind them."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from attnc import manifest
from attnc.backends.kernels import UNFUSED
from attnc.benchmark.folders import Entrant, entrant
from attnc.checkpoints.adapters import adapted, open_weights, with_merged
from attnc.checkpoints.locate import locate
from attnc.commands.adapters import adapted_plan, adapters_in, adapters_of
from attnc.commands.arguments import Progress, is_folder, note, refuse_overrides
from attnc.commands.compile import compile_plan
from attnc.commands.init import init
from attnc.commands.origins import checkpoint_of, model_of
from attnc.diagnostics import AttncError, error
from attnc.frontend.load import load
from attnc.ir import masks
from attnc.ir.model import Checkpoint, Model
from attnc.ir.remasking import with_runs
from attnc.lowering.pipeline import make_plan
from attnc.lowering.plan import Plan
from attnc.options import FORMS, QUANTS, Options, StrPath, choose
from attnc.reports.summary import as_data
from attnc.verification import transformers_model
from attnc.verification.comparison import Reference
from attnc.verification.numpy_model import NumpyModel

_EVERY_FORM = ("gqa", "auto", "internal", "external", "maskless")  # the baseline first


@dataclass
class Field:
    """Each model by name, and a note for each form that was left out. `model` is the spec's."""

    entrants: dict[str, Entrant] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    model: Model | None = None

    def add(self, name: str, folder: Path) -> None:
        # The same folder twice is a fair way to see the noise.
        name = name if name not in self.entrants else f"{name} ({len(self.entrants) + 1})"
        self.entrants[name] = entrant(folder)


def gathered(
    models: Sequence[StrPath],
    forms: Sequence[str],
    quants: Sequence[str],
    scored: bool,
    options: Options,
    scratch: Path,
    progress: Progress,
) -> Field:
    specs = [model for model in models if not is_folder(model)]
    if not models or len(specs) > 1:
        raise error("a benchmark takes one spec, any number of model folders, or both")
    if not specs:
        given = options | Options(quant=quants[0] if quants else None)
        refuse_overrides(models[0], given, ["provider", *["weights", "adapter"] * scored])
        if forms:
            raise error("`--forms` chooses among a spec's forms, and no spec was named")
    found = Field()
    plans = planned(specs[0], forms, quants, scored, options, found.notes) if specs else {}
    # A mistake in a folder is found before the spec's builds are compiled.
    for folder in (model for model in models if model not in specs):
        entrant(Path(folder))
    for model in models:
        if model not in specs:
            found.add(str(model), Path(model))
            continue
        compiled: dict[str, Path] = {}
        for name, plan in plans.items():
            progress(note(f"compiling {name}"))
            if other := compiled.get(plan.target.quant):
                _share_files(other, scratch / name)
            compiled[plan.target.quant] = compile_plan(plan, scratch / name, False).folder
            found.add(name, scratch / name)
            found.model = found.model or plan.model
    return found


def reference_of(found: Field, options: Options, scratch: Path) -> Reference:
    """The checkpoint in NumPy, which reads one matrix at a time. Failing that, in transformers."""
    weights, model = options.get("weights"), found.model
    own = (e.folder for e in found.entrants.values() if (e.folder / manifest.FILE).exists())
    if model:
        assert model.checkpoint
        checkpoint, adapter = locate(model.checkpoint), adapters_in(model).merged
    elif folder := next(own, None):
        described = manifest.read(folder)
        checkpoint, model = checkpoint_of(folder, described, weights), model_of(folder, described)
        adapter = adapters_of(folder, described, options).merged
    elif weights:
        checkpoint = locate(Checkpoint(str(weights), None, Path.cwd(), None))
        adapter = adapters_of(checkpoint, None, options).merged
    else:
        raise error(
            "attnc wrote none of these folders, so it does not know their checkpoint",
            hint="name it with `--weights DIR|ID`",
        )
    try:
        model = model or adapted(load(init(checkpoint, scratch / "reference.kv"), {})).model
    except AttncError:
        if transformers_model.obstacle(checkpoint, adapter):
            raise
        return transformers_model.TransformersModel(checkpoint, None, adapter)
    model = with_merged(model, adapter)
    return NumpyModel(model, open_weights(checkpoint, model).read, f32_products=True)


def planned(
    spec: StrPath,
    forms: Sequence[str],
    quants: Sequence[str],
    scored: bool,
    options: Options,
    notes: list[str],
) -> dict[str, Plan]:
    """Each of a spec's builds by name. Scoring compares quantisations, and a plain race forms."""
    named = [choose("form", form, FORMS) for form in forms]
    tried: Sequence[str | None] = named or ([None] if scored else _EVERY_FORM)
    plans = {}
    kinds: Sequence[str | None] = [choose("quant", quant, QUANTS) for quant in quants]
    for quant in kinds or [None]:
        for form in tried:
            optional, own = (
                not named and form not in (None, "auto"),
                Options(form=form, quant=quant),
            )
            try:
                plan = adapted_plan(spec, options | own)
            except AttncError as refusal:
                if not optional:
                    raise
                notes.append(f"Left out {form}: {refusal.diagnostics[0].message}.")
                continue
            if optional and form == _EVERY_FORM[0]:
                plan = _as_baseline(plan, options | own, notes)
            kind = plan.target.dtype if plan.target.quant == "none" else plan.target.quant
            plans[" ".join(filter(None, [kind if scored else None, form]))] = plan
    return plans


def _as_baseline(plan: Plan, options: Options, notes: list[str]) -> Plan:
    """A mask for images would give GroupQueryAttention its slowest kernel, in a race on text."""
    if any(isinstance(kind, masks.Runs) for kind in plan.model.blocks):
        for_text = with_runs(plan.model, lambda _: masks.Truth(False))
        plan = make_plan(replace(plan.spec, model=for_text), options)
        notes.append("The gqa form has the masks of text alone, as the genai builder's graph does.")
    if _is_unfused(plan):
        notes.append(
            "The gqa form's kernel is unfused for this model, which flatters the others. "
            "For a fairer baseline, name the genai builder's export first."
        )
    return plan


def _is_unfused(plan: Plan) -> bool:
    kernels = (each for group in as_data(plan)["groups"] for each in group["kernels"].values())
    return any(each["kernel"] == UNFUSED for each in kernels)


def _share_files(compiled: Path, folder: Path) -> None:
    """Compiling replaces files and never edits them, so the forms can share one data file."""
    with suppress(OSError):  # without hard links, each form just writes its own
        shutil.copytree(compiled, folder, copy_function=os.link)
