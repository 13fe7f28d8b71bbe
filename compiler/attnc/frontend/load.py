"""From a spec's path to a checked `Spec`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from attnc import limits
from attnc.diagnostics import AttncError, Diagnostic, did_you_mean, error, warning
from attnc.frontend.blocks.fields import Mistakes
from attnc.frontend.blocks.model import read_model
from attnc.frontend.blocks.settings import read_cache, read_target
from attnc.frontend.definitions import Definitions
from attnc.frontend.modules import Definition, File, read_files
from attnc.frontend.names import check_names
from attnc.ir.model import Spec
from attnc.options import Options, StrPath


def load(path: StrPath, options: Options, *, shrink: bool = False) -> Spec:
    """Read, check and evaluate a spec for one target. All its mistakes are raised together.

    `shrink` gives a small model of the same structure.
    """
    try:
        return _load(Path(path), options, shrink)
    except AttncError as mistakes:
        raise _in_order(mistakes.diagnostics) from None
    except RecursionError:  # the limits prevent this unless the caller's own stack is deep
        raise error(f"`{path}` is nested too deeply") from None


def _load(path: Path, options: Options, shrink: bool) -> Spec:
    files = read_files(path)
    _count_statements(files)
    spec, forced = files[-1], options.get("features") or {}
    mistakes = Mistakes()
    findings = check_names(files)
    mistakes.errors += findings.errors
    if len(mistakes.errors) > limits.MISTAKES:
        mistakes.stop_if_any()
    evaluator = Definitions(files, findings.circular, forced, shrink)
    target = None
    with mistakes.gathering():
        target, warnings, target_spans = read_target(evaluator, spec, options, mistakes)
    evaluator.aim(target)
    features = {}
    for file in files:
        for name, definition in file.definitions.items():
            if definition.keyword in ("feature", "attention"):
                with mistakes.gathering():
                    value = evaluator.top_level(file, definition.name)
                    if isinstance(value, bool):
                        features[name] = value
    mistakes.errors += _unknown_features(files, forced)
    with mistakes.gathering():
        folder, text_only = path.absolute().parent, bool(target and target.text_only)
        model, model_spans = read_model(evaluator, spec, folder, options, text_only)
    with mistakes.gathering():
        cache, cache_spans = read_cache(evaluator, spec, options)
    mistakes.stop_if_any()
    assert target
    if model.no_f16 and target.dtype == "f16" and target.computes_in_16_bits:
        hint = "use bf16, which has f32's range and needs a GPU of SM 80 or later"
        message = f"f16 is unsafe for this model: {model.no_f16}"
        warnings.append(warning(message, target_spans.get("dtype"), hint))
    return Spec(
        path=path,
        model=model,
        cache=cache,
        target=target,
        target_names=tuple(block.name.text for block in spec.module.blocks("target")),
        features=features,
        warnings=(*findings.warnings, *warnings),
        spans={**target_spans, **model_spans, **cache_spans},
    )


def _count_statements(files: Sequence[File]) -> None:
    """These are all evaluated, whether or not anything uses them."""
    for keyword in ("attention", "target", "feature"):
        statements = (s for file in files for s in file.module.statements)
        found = [s for s in statements if isinstance(s, Definition) and s.keyword == keyword]
        if len(found) > limits.BLOCKS:
            message = f"a spec may have at most {limits.BLOCKS} `{keyword}` statements"
            raise error(message, found[limits.BLOCKS].name.span)


def _unknown_features(files: Sequence[File], forced: Mapping[str, bool]) -> list[AttncError]:
    known = [n for file in files for n, d in file.definitions.items() if d.keyword == "feature"]
    listed = f"its features are {', '.join(known)}" if known else "it defines no features"
    return [
        error(f"{files[-1].name} has no feature `{name}`", hint=did_you_mean(name, known) or listed)
        for name in forced
        if name not in known
    ]


def _in_order(diagnostics: Sequence[Diagnostic]) -> AttncError:
    """Down each file, as a reader would mend them, and no more than a screen or two."""
    assert diagnostics, "a mistake was passed over without being reported"
    ordered = sorted(
        diagnostics,
        key=lambda d: (0, d.span.source.name, d.span.start) if d.span else (1, "", 0),
    )
    if len(ordered) > limits.MISTAKES:
        ordered[limits.MISTAKES :] = [Diagnostic("there are more mistakes", level="note")]
    return AttncError(*ordered)
