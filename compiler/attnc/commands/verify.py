"""`attnc verify`: does the compiled model give a reference's logits?"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Unpack

from attnc import manifest
from attnc.backends.registry import HOST
from attnc.checkpoints.adapters import open_weights, with_merged
from attnc.checkpoints.locate import locate
from attnc.checkpoints.overlay import small_files
from attnc.commands.adapters import Adapters, adapters_in, adapters_of, with_checkpoints
from attnc.commands.arguments import Progress, is_folder, is_foreign, note, quiet, refuse_overrides
from attnc.commands.calibrate import calibrate_on_random_ids
from attnc.commands.compile import compile_plan
from attnc.commands.evidence import Evidence, gather, text_for
from attnc.commands.gpu_report import gpu_report
from attnc.commands.origins import checkpoint_of, model_of
from attnc.commands.specs import load_spec
from attnc.diagnostics import AttncError, error
from attnc.frontend.load import load
from attnc.ir import masks
from attnc.ir.model import Checkpoint, Model
from attnc.lowering.pipeline import make_plan
from attnc.options import Options, StrPath, check_names, choose
from attnc.prompts.encoder import Encoder
from attnc.prompts.pipeline import FILE as TOKENIZER
from attnc.runtime.foreign import Foreign, read_foreign
from attnc.runtime.libraries import genai, is_available, onnxruntime
from attnc.runtime.session import require_weights
from attnc.scratch import scratch_folder
from attnc.textfiles import read_text
from attnc.verification import image_files, transformers_model
from attnc.verification.image_rules import IMAGE_RULES, ImageRule
from attnc.verification.judging import References
from attnc.verification.locating import Transparent
from attnc.verification.numpy_model import NumpyModel
from attnc.verification.prompt_ids import SCENARIO, Prompt, prompts_of
from attnc.verification.results import Verification, refusal_note
from attnc.verification.runner import LONG_PROMPT, Findings, Settings, run_scenarios
from attnc.verification.scenarios import Described
from attnc.verification.shrink import with_random_checkpoint
from attnc.verification.tolerances import DIVERGENCE_ON_GRID, quant_of
from attnc.verification.transformers_images import transformers_images
from attnc.verification.transformers_prompts import transformers_prompts

_Kind = Literal["transformers", "numpy"]
_KINDS: tuple[_Kind, ...] = ("transformers", "numpy")
_SHRUNK_LONG_PROMPT = 150
_SOURCES = ("weights", "adapter", "switchable_adapters")


@dataclass(frozen=True)
class _Build:
    """A model folder, the checkpoint that it came from, and its spec's model if that is known."""

    folder: Path
    checkpoint: Path
    model: Model | None
    foreign: Foreign | None = None
    adapters: Adapters = field(default_factory=Adapters)

    def described(self) -> Described:
        if self.foreign:
            return Described(contract=self.foreign.contract, tokens=self.foreign.tokens)
        return manifest.read(self.folder)


def verify(
    model: StrPath,
    *,
    shrink: bool = False,
    spec: StrPath | None = None,
    reference: str | None = None,
    image_rule: str | None = None,
    tolerance: float | None = None,
    text: StrPath | None = None,
    record: bool = True,
    progress: Progress = quiet,
    **options: Unpack[Options],
) -> Verification:
    """Run a model through every scenario in the real runtime, and compare it with a reference.

    `model` is a model folder, or a spec, which is compiled into a temporary one. Another
    exporter's genai folder needs `weights`, its checkpoint. `reference` is
    `transformers` or `numpy`; by default the first if it is installed and knows the checkpoint.
    NumPy evaluates the spec: a folder's own copy, unless `spec` names another. `image_rule` names
    the mask that transformers gives to images. `shrink` needs no checkpoint: it checks a small
    random model of the spec's structure against NumPy. `tolerance` replaces the bound on the logit
    error, or for quantised weights or an int8 cache on the mean KL divergence.

    The result's `accuracy` is measured on the file `text`, or for a quantised build by default on
    built-in prose. With `record`, a folder that passes gets the figures in its model card.

    A wrong model gives a result whose `passed` is false. `AttncError` means no verdict.
    """
    check_names(options)
    kind = choose("reference", reference, _KINDS) if reference else None
    rule = choose("image rule", image_rule, IMAGE_RULES) if image_rule else None
    if shrink and (kind == "transformers" or rule or any(map(options.get, _SOURCES))):
        raise error(
            "`--shrink` uses random weights and NumPy",
            hint="leave out `--weights`, adapters, `--reference` and `--image-rule`, or `--shrink`",
        )
    if text is not None:
        if shrink:
            raise error("`--shrink` uses random weights, which have no accuracy on `--text`")
        read_text(text)  # a mistyped name is told at once
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise error(f"a tolerance of {tolerance} is not a finite number of 0 or more")
    onnxruntime()
    with scratch_folder() as scratch:
        provider = None
        if is_folder(model):
            build = _existing(Path(model), spec, shrink, options)
            provider = options.get("provider")
        elif spec is not None:
            raise error(f"`--spec` names the spec of a model folder, and {model} is not a folder")
        else:
            build = _compiled(Path(model), shrink, options, scratch, progress)
        described = build.described()
        asked = "numpy" if shrink else kind
        kind, judge, settings, notes = _reference(build, asked, rule)
        least = _SHRUNK_LONG_PROMPT if shrink else LONG_PROMPT
        settings = replace(settings, long=max(least, _span_of_masks(build.model, described)))
        with small_files(build.checkpoint, build.adapters.merged) as small:
            settings = replace(
                settings, prompts=_prompts(small, kind, notes), foreign=build.foreign
            )
            if kind == "transformers" and described["contract"]["media"]:
                settings = replace(settings, image_processor=_images(build.checkpoint, notes))
            if not shrink:
                settings = replace(settings, text=text_for(text, small, described, settings))
        quantised = quant_of(described["contract"]) != "none"
        if shrink:
            settings = replace(settings, tolerance=DIVERGENCE_ON_GRID if quantised else None)
            notes.append("The model was shrunk, with random weights.")
        if tolerance is not None:
            settings = replace(settings, tolerance=tolerance)
        if isinstance(judge, transformers_model.TransformersModel) and _has_images(described):
            notes.append(f"Its images follow `--image-rule {judge.rule.replace('_', '-')}`.")
        evidence = None
        if build.model and not build.foreign:
            evidence = gather(build.folder, build.checkpoint, build.model)
        elif quantised:
            notes.append(
                "The folder has no spec, so its rounding may hide a small fault or a fine-tune."
            )
        references = evidence.references(judge, notes) if evidence else References(judge)
        found = run_scenarios(
            build.folder, described, references, settings, provider, lambda s: progress(note(s))
        )
        quantised = references.measure(described["contract"]) != "none"
        del judge, references  # they hold the weights
        for name in build.adapters.switchable:
            with_it = replace(settings, adapter=name, text=None)
            found = _also_with(found, build, evidence, with_it, asked, progress)
        other = evidence.faults(notes) if evidence else []
        gpu = gpu_report({Path(model).name: build.folder}, found.provider, progress)
    notes += found.notes
    outcomes = (*found.outcomes, *other)
    result = Verification(
        kind, quantised, outcomes, (*notes,), found.departure, gpu, found.accuracy
    )
    if record and evidence and result.passed and is_folder(model) and spec is None:
        return evidence.recorded(result, found.provider, own_text=text is not None)
    return result


def _also_with(
    found: Findings,
    build: _Build,
    evidence: Evidence | None,
    settings: Settings,
    asked: _Kind | None,
    progress: Progress,
) -> Findings:
    """Adds the scenarios with a switchable adapter active."""
    name = settings.adapter
    assert name
    adapter = build.adapters.switchable[name]
    model = build.model and with_merged(build.model, adapter)
    _, judge, _, notes = _reference(
        replace(build, model=model, adapters=Adapters(adapter)), asked, None
    )
    more = run_scenarios(
        build.folder,
        build.described(),
        evidence.with_adapter(judge, model) if evidence and model else References(judge),
        replace(settings, prompts=(), image_processor=None),
        found.provider,
        lambda text: progress(note(f"{text}, with {name}")),
    )
    rows = (
        replace(o, scenario=f"{o.scenario} with {name}")
        for o in more.outcomes
        if o.runtime != "none"
    )
    notes += [text for text in more.notes if text not in found.notes]
    return replace(
        found,
        outcomes=(*found.outcomes, *rows),
        notes=[*found.notes, *(f"With `{name}`: {text}" for text in notes)],
        departure=found.departure or more.departure,
    )


def _existing(folder: Path, spec: StrPath | None, shrink: bool, options: Options) -> _Build:
    if shrink:
        raise error(f"`--shrink` compiles a spec afresh, and {folder} is a folder")
    if spec is None:
        refuse_overrides(folder, options, allowed=["provider", *_SOURCES])
    if is_foreign(folder):
        return _foreign(folder, spec, options)
    described = manifest.read(folder)
    require_weights(folder, described)
    checkpoint = checkpoint_of(folder, described, options.get("weights"))
    # Here `provider` says where the folder runs, and is no override of the spec.
    model = (
        load(spec, options | Options(provider=None)).model if spec else model_of(folder, described)
    )
    adapters, contract = adapters_of(folder, described, options), described["contract"]
    model = model and with_merged(model, adapters.merged)
    if model and _sizes(model) != (contract["vocab"], _media_widths(contract["media"])):
        source = spec or "its spec"
        raise error(f"{folder} was not compiled from {source}: their vocabularies or media differ")
    return _Build(folder, checkpoint, model, adapters=adapters)


def _foreign(folder: Path, spec: StrPath | None, options: Options) -> _Build:
    genai()
    if not (weights := options.get("weights")):
        raise error(
            f"attnc did not write {folder}, so it does not know the checkpoint to compare with",
            hint="name it with `--weights DIR|ID`",
        )
    foreign = read_foreign(folder)
    checkpoint = locate(Checkpoint(str(weights), None, Path.cwd(), None))
    model = None if spec is None else load(spec, options | Options(provider=None)).model
    adapters = adapters_of(folder, None, options)
    model = model and with_merged(model, adapters.merged)
    return _Build(folder, checkpoint, model, foreign, adapters)


def _images(checkpoint: Path, notes: list[str]) -> image_files.Processor | None:
    try:
        if (processor := transformers_images(checkpoint)) is None:
            notes.append("The checkpoint has no processor config, so no image files were compared.")
        return processor
    except AttncError as refusal:
        notes.append(refusal_note(image_files.SCENARIO, refusal))
        return None


def _prompts(checkpoint: Path, kind: _Kind, notes: list[str]) -> tuple[Prompt, ...]:
    """By transformers if that is the reference and can read the tokenizer, or by its files."""
    if not (checkpoint / TOKENIZER).is_file():
        return ()
    if kind == "transformers":
        with suppress(AttncError):
            if (prompts := transformers_prompts(checkpoint)) is None:
                notes.append("transformers' tokenizer loses text, so no prompt ids were compared.")
            return prompts or ()
    try:
        encoder = Encoder(checkpoint)
    except AttncError as refusal:
        notes.append(refusal_note(SCENARIO, refusal))
        return ()
    return prompts_of(encoder.encode, is_chat=encoder.template is not None)


def _sizes(model: Model) -> tuple[int, list[int]]:
    encoders = (model.media.image, model.media.audio) if model.media else ()
    return model.vocab, [encoder.input_width for encoder in encoders if encoder]


def _media_widths(media: manifest.MediaEntry | None) -> list[int]:
    return [*filter(None, (media["patch_width"], media["samples_per_token"]))] if media else []


def _compiled(
    spec: Path, shrink: bool, options: Options, scratch: Path, progress: Progress
) -> _Build:
    loaded = load_spec(spec, options, shrink=shrink)
    if shrink:
        quantised = loaded.target.quant != "none"
        model = with_random_checkpoint(
            with_merged(loaded.model, None), scratch / "checkpoint", on_grid=quantised
        )
        loaded = replace(loaded, model=model)
        if loaded.target.int8_cache:
            options = options | Options(scales=scratch / "scales.json")
            calibrate_on_random_ids(loaded, options, progress)
    plan = make_plan(with_checkpoints(loaded, options), options)
    if (gaps := HOST.gaps_in(plan.relies_on)) and not is_available(plan.target.provider):
        for gap in gaps:
            progress(note(f"the CPU checks a build without `{gap.rule}`, since {gap.reason}"))
        without = [*(options.get("without") or ()), *(gap.rule for gap in gaps)]
        options = options | Options(without=without)
        plan = make_plan(plan.spec, options)
    for warning in plan.warnings:
        progress(warning)
    progress(note(f"compiling {spec}"))
    folder = compile_plan(plan, scratch / "model", no_weights=False).folder
    assert plan.model.checkpoint
    adapters = adapters_in(plan.model)
    model = with_merged(plan.model, adapters.merged)
    return _Build(folder, locate(plan.model.checkpoint), model, adapters=adapters)


def _reference(
    build: _Build, asked: _Kind | None, rule: ImageRule | None
) -> tuple[_Kind, Transparent, Settings, list[str]]:
    adapter = build.adapters.merged
    obstacle = None if asked == "numpy" else transformers_model.obstacle(build.checkpoint, adapter)
    if asked != "numpy" and obstacle is None:
        judge = transformers_model.TransformersModel(build.checkpoint, rule, adapter)
        told = f"The reference is transformers {judge.version}, from the checkpoint's config.json."
        told += " PEFT applies the adapter." if adapter else ""
        return "transformers", judge, Settings(judge.windows, judge.placeholders), [told]
    if asked == "transformers":
        raise error("transformers cannot be the reference", notes=filter(None, [obstacle]))
    if rule:
        raise error(
            "`--image-rule` is for transformers, and the reference is NumPy",
            notes=filter(None, [obstacle]),
        )
    if build.model is None:
        raise error(
            f"the NumPy reference needs the spec that {build.folder} was compiled from",
            notes=filter(None, [obstacle]),
            hint="name it with `--spec`",
        )
    notes = [
        "The reference is a NumPy evaluation of the spec. "
        "This tests the compiler and the runtime, not the spec.",
        *([f"NumPy was chosen because {obstacle}."] if obstacle else []),
    ]
    numpy_model = NumpyModel(build.model, open_weights(build.checkpoint, build.model).read)
    return "numpy", numpy_model, Settings(), notes


def _span_of_masks(model: Model | None, described: Described) -> int:
    """A length past every number in a mask, for masks such as kept tokens that have no reach."""
    nodes = (node for group in (model.groups if model else ()) for node in masks.walk(group.mask))
    numbers = (int(abs(node.value)) for node in nodes if isinstance(node, masks.Number))
    return 2 * max((n for n in numbers if n < described["contract"]["capacity"]), default=0)


def _has_images(described: Described) -> bool:
    return bool(described["contract"]["media"] or described["contract"]["block_tokens"])
