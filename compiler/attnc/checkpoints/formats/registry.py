"""Finds the quantised weights among a checkpoint's tensors, and refuses other schemes by name."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from attnc.checkpoints.formats import awq, compressed, fp8, gptq, mxfp4, nvfp4
from attnc.checkpoints.formats.coded import Coded, Parts
from attnc.checkpoints.formats.scheme import Scheme, scheme_of
from attnc.checkpoints.formats.stacked import unstacked
from attnc.checkpoints.shards import BYTES, FLOATS, Entry, read_entries
from attnc.diagnostics import error

Reader = Callable[[Parts, Scheme], Coded]

# Each refuses what it cannot read, and gives the fewest bits of the checkpoint's integers, if any.
_CHECKS: Mapping[str, Callable[[Scheme], int | None]] = {
    "gptq": gptq.check,
    "awq": awq.check,
    "compressed-tensors": compressed.check,
    "modelopt": nvfp4.check_modelopt,
    "fp8": lambda _: None,
    "mxfp4": lambda _: None,
}
# How the publisher's runtime rounds activations and the cache. A build's target decides that.
_OF_ACTIVATIONS = re.compile(
    r"[._](activation_scale|(input|output)_(scale|global_scale|zero_point))$"
    r"|\.[qkv]_(scale|zero_point)$"
)


def check(scheme: Scheme) -> int | None:
    if scheme.method not in _CHECKS:
        raise scheme.unsupported(scheme.method or f"a `{scheme.keys[0]}` that names no method")
    return _CHECKS[scheme.method](scheme)


def is_quantised(dtypes: Mapping[str, str]) -> bool:
    """Whatever the config says, which is often left over. Old models keep masks as `bias`."""
    plain = (*FLOATS, "F64", "I64", "BOOL")
    return any(dtype not in plain and not name.endswith("bias") for name, dtype in dtypes.items())


def read_weights(folder: Path) -> dict[str, Entry]:
    """The checkpoint's tensors, with the parts of each quantised weight as one, under its name."""
    entries = read_entries(folder)
    if not is_quantised({name: entry.dtype for name, entry in entries.items()}):
        return entries
    if scheme := scheme_of(folder / "config.json"):
        check(scheme)
        if scheme.method == "compressed-tensors":
            entries = unstacked(entries)
    coded: dict[str, Entry] = {}
    # A weight's codes come before its scales, which may be FP8 too.
    for entry in sorted(entries.values(), key=lambda entry: "scale" in entry.name):
        if entry.name in entries and (found := _format(entry, scheme)):
            name, stem, read = found
            coded[name] = read(Parts(entries, stem), scheme or Scheme("", {}))
    if twice := coded.keys() & entries.keys():
        message = f"the checkpoint has `{min(twice)}` both in floats and quantised"
        raise error(message, hint="its files come from different saves; fetch them all again")
    if coded:
        entries = {n: entry for n, entry in entries.items() if not _OF_ACTIVATIONS.search(n)}
    return entries | coded


def _format(entry: Entry, scheme: Scheme | None) -> tuple[str, str, Reader] | None:
    """If these are a weight's codes: its name, how its parts' names begin, and their reader."""
    method, ending = scheme and scheme.method, entry.name.rpartition(".")[2]
    stem = entry.name.removesuffix(ending)
    read: Reader | None = None
    if entry.name.endswith("_blocks") and entry.dtype == BYTES:
        name = entry.name.removesuffix("_blocks")
        return name, name, mxfp4.read
    if entry.dtype in fp8.CODES and "scale" not in ending:
        return entry.name, entry.name, fp8.read
    if ending == "qweight":
        if method not in ("gptq", "awq"):
            raise error(
                f"`{entry.name}` is packed, and config.json does not say whether by GPTQ or AWQ",
                hint="give it the `quantization_config` that the checkpoint was made with",
            )
        read = gptq.read if method == "gptq" else awq.read
    elif ending in ("weight", "weight_packed"):
        if entry.dtype == BYTES and method in (None, "modelopt", "compressed-tensors"):
            read = nvfp4.read
        elif entry.dtype in ("I32", "I8") and method == "compressed-tensors":
            read = compressed.read
    return (f"{stem}weight", stem, read) if read else None
