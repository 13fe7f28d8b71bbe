"""Finds the first layer at which a model that failed departs from the reference, and why it may.

The graph's values are matched with the reference's by their numbers, not their names, so this
works on any folder, whatever its spec calls things and whatever was fused.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from attnc.diagnostics import error
from attnc.emission import names
from attnc.manifest import Contract
from attnc.runtime.binding import from_words
from attnc.runtime.media import marker_tokens
from attnc.runtime.session import Array, MediaInputs
from attnc.runtime.tapped import TappedDriver
from attnc.verification.comparison import Reference, Trace, compare, play
from attnc.verification.inside import EMBEDDING, Inside, projection
from attnc.verification.results import Departure, Outcome
from attnc.verification.scenarios import Scenario, Step
from attnc.verification.tolerances import NOISE, measured, quant_of

# A fault's error grows in later layers, but seldom by more than this.
_GROWTH = 100


class Transparent(Reference, Protocol):
    def inside(self, ids: Sequence[int], media: MediaInputs | None) -> Inside:
        """What the layers give for one unpadded sequence."""


@dataclass
class _Row:
    """One sequence as the model ran it. `taps` has each tap's row for a position, if it had one."""

    ids: tuple[int, ...] = ()
    media: MediaInputs | None = None
    step_starts: list[int] = field(default_factory=list)
    taps: dict[str, dict[int, Array]] = field(default_factory=dict)
    caches: dict[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class _Suspect:
    """`exact` says that the position before was seen, and was right."""

    row: _Row
    layer: int
    position: int
    exact: bool
    state: str | None


def locate(
    folder: Path,
    contract: Contract,
    scenario: Scenario,
    outcome: Outcome,
    reference: Transparent,
    windows: Sequence[int],
    options: Mapping[str, Any],
) -> Departure:
    """`windows` are the reference's own, and `options` the driver's."""
    from attnc.emission.taps import with_taps

    first, edges = scenario.steps[0], {*windows, *contract["windows"]}
    width = reference.inside(first.rows[0][:1], None).width
    if not width:
        raise error("the spec's names do not number its layers")
    graph, taps = with_taps(folder / names.DECODER, projection(width))
    driver = TappedDriver(folder, graph, taps, batch=len(first.rows), **options)
    rows = list(_played(driver, scenario, taps, contract))
    stepwise = _stepwise(first.rows[0], contract, edges)
    if stepwise.steps:
        driver.reset(1)
        rows += [replace(r, step_starts=[]) for r in _played(driver, stepwise, taps, contract)]
    traces = play(driver, scenario, all_logits=contract["logits"] == "all")
    del driver
    if outcome.runtime == "genai":
        [on_the_driver] = compare({scenario.name: traces}, reference).values()
        if measured(on_the_driver, quant_of(contract)) <= outcome.tolerance:
            cause = "genai_config.json, or a release of genai that the folder is not for"
            return Departure(scenario.name, None, "genai", None, cause)

    noise = max(NOISE[contract["dtype"]], NOISE.get(quant_of(contract), 0))
    suspects = [_suspect(row, reference.inside(row.ids, row.media), noise) for row in rows]
    departure = _departure(scenario.name, suspects, contract, edges, batched=len(first.rows) > 1)
    if departure.part == "logits" and quant_of(contract) != "none":
        return replace(departure, cause=f"{departure.cause}, or the quantisation itself")
    return departure


def locate_in_spec(
    trace: Trace, spec: Transparent, reference: Transparent, contract: Contract, edges: set[int]
) -> Departure:
    """The same for the spec's own evaluation, in which no rounding blurs the answer."""
    own = spec.inside(trace.ids, trace.media)
    taps = {str(layer): dict(enumerate(rows)) for layer, rows in own.outputs.items()}
    caches = {
        names.past(layer, part): last[:, None]
        for layer, both in own.last_key_and_value.items()
        for part, last in zip(names.PARTS, both, strict=True)
    }
    if not taps:
        raise error("the spec's names do not number its layers")
    row = _Row(trace.ids, trace.media, [], taps, caches)
    suspect = _suspect(row, reference.inside(trace.ids, trace.media), NOISE["f32"])
    return _departure("spec", [suspect], contract, edges, batched=False)


def _departure(
    name: str,
    suspects: Sequence[_Suspect | None],
    contract: Contract,
    edges: set[int],
    batched: bool,
) -> Departure:
    if not (found := [suspect for suspect in suspects if suspect]):
        cause = "the final norm, the head, or a scale or cap on the logits"
        return Departure(name, None, "logits", None, cause)
    where = min(found, key=lambda s: (s.layer, not s.exact, not s.row.step_starts, s.position))
    cause = _cause(where, contract, edges, batched)
    if where.layer == EMBEDDING:
        return Departure(name, None, "embedding", where.position, cause)
    return Departure(name, where.layer, where.state or "output", where.position, cause)


def _stepwise(ids: tuple[int, ...], contract: Contract, windows: set[int]) -> Scenario:
    """Some layers run on a step's last token alone, so these steps end where faults first show."""
    markers = marker_tokens(contract)
    text = tuple(takewhile(lambda token: token not in markers, ids))
    ends = {1, 2, 3, *windows, *(window + 1 for window in windows)}
    cuts = [0, *sorted(end for end in ends if contract["prefix"] <= end <= len(text))]
    return Scenario("", tuple(Step((text[start:end],)) for start, end in pairwise(cuts)))


def _suspect(row: _Row, inside: Inside, noise: float) -> _Suspect | None:
    errors = {layer: _errors(row, want) for layer, want in sorted(inside.outputs.items())}
    worst = {layer: min(float(np.nanmax(each)), 1) for layer, each in errors.items()}
    least = max(noise, max(worst.values()) / _GROWTH)
    for layer, each in errors.items():
        if worst[layer] > least:
            position = int(np.argmax(each > max(noise, worst[layer] / _GROWTH)))
            exact = position == 0 or not np.isnan(each[position - 1])
            return _Suspect(row, layer, position, exact, _departed_state(row, layer, inside, least))
    return None


def _played(
    driver: TappedDriver, scenario: Scenario, taps: Sequence[str], contract: Contract
) -> Iterator[_Row]:
    """Each row as it stands before a rewind, and at the end."""

    def finished() -> Iterator[_Row]:
        floats = [s for s in contract["states"] if s["dtype"] in ("f32", "f16", "bf16")]
        for state in floats:
            held = driver.caches[state["name"]].numpy()
            for row, own in zip(rows, held, strict=True):
                row.caches[state["name"]] = (
                    from_words(own) if state["dtype"] == "bf16" else own.copy()
                )
        yield from (row for row in rows if row.ids)

    rows = [_Row() for _ in driver.lengths]
    for step in scenario.steps:
        if step.rewind is not None:
            yield from finished()
            driver.rewind(step.rewind)
            rows = [_Row(row.ids[: step.rewind]) for row in rows]
        driver.step(step.rows, step.media)
        width, outputs = max(map(len, step.rows)), {tap: driver.output(tap) for tap in taps}
        for index, (row, tokens) in enumerate(zip(rows, step.rows, strict=True)):
            positions = range(len(row.ids), len(row.ids) + len(tokens))
            for tap, output in outputs.items():
                own = row.taps.setdefault(tap, {})
                if len(output) == len(rows) * width:
                    own.update(zip(positions, output[index * width :], strict=False))
                elif len(output) == len(rows):  # computed for the last token alone
                    own[positions[-1]] = output[index]
            row.step_starts.append(positions[0])
            row.ids += tokens
            row.media = step.media or row.media
    yield from finished()


def _errors(row: _Row, want: Array) -> Array:
    """The relative error at each position, of the tap that is most like a layer's output.

    It is NaN where that tap has no row.
    """
    candidates = []
    for seen in filter(None, row.taps.values()):
        errors = np.full(len(want), np.nan)
        errors[list(seen)] = _distance(np.array(list(seen.values())), want[list(seen)])
        candidates.append((np.nanmean(np.minimum(errors, 1)), errors))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _distance(got: Array, want: Array) -> Array:
    size = np.linalg.norm(want, axis=-1) + np.finfo(np.float32).tiny
    return np.asarray(np.nan_to_num(np.linalg.norm(got - want, axis=-1) / size, nan=np.inf))


def _departed_state(row: _Row, layer: int, inside: Inside, least: float) -> str | None:
    """`value` or `key`, if no slot of that cache holds what the last token should have left."""
    key_and_value = inside.last_key_and_value.get(layer, ())
    if key_and_value and np.array_equal(*key_and_value):
        return None  # a latent, whose buffer may have another layer's name
    for part, want in reversed([*zip(names.PARTS, key_and_value, strict=False)]):
        held = row.caches.get(names.past(layer, part))
        if held is not None and (held.shape[0], held.shape[-1]) == want.shape:
            slots = held.transpose(1, 0, 2).reshape(held.shape[1], -1).astype(np.float32)
            if _distance(slots, want.reshape(-1)).min() > least:
                return part
    return None


def _cause(where: _Suspect, contract: Contract, windows: set[int], batched: bool) -> str:
    row, position = where.row, where.position
    in_block = row.ids[position] in marker_tokens(contract)
    if where.layer == EMBEDDING:
        return "the image or audio encoder" if in_block else "the embedding's table or its scale"
    if where.state == "value":
        return "the norm before attention, or the projection or norm of the values"
    if where.state == "key":
        return "RoPE's base, scaling or pairing, or the projection or norm of the keys"
    if in_block or position < contract["prefix"] > 1:
        return "the mask inside an image or other block"
    if position in windows:
        return "the size of the window, or which layers have one"
    if position == 0:
        return "what is the same at every position: a norm, a bias, the MLP or its activation"
    if not where.exact:
        return "something in that layer that changes with the position"
    if position in row.step_starts[1:]:
        return "the padding of a batch" if batched else "what is carried between steps"
    if position == 1:
        return "how tokens mix: the scale, cap or bias of the scores, the queries, or a decay"
    return "the mask, or something else that changes with the position"
