"""What `verify` can learn from a folder's own spec and weights, beyond its logits."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import cast

from attnc import manifest
from attnc.checkpoints.adapters import open_weights
from attnc.checkpoints.checksum import checksum
from attnc.checkpoints.fingerprint import file_digest
from attnc.checkpoints.tensors import Tensors
from attnc.diagnostics import AttncError, error
from attnc.ir.model import Model
from attnc.options import StrPath
from attnc.output.verified import record
from attnc.runtime.libraries import installed_release
from attnc.runtime.session import chosen_provider
from attnc.verification.accuracy import Text, read_passages
from attnc.verification.judging import References
from attnc.verification.locating import Transparent
from attnc.verification.numpy_model import NumpyModel
from attnc.verification.prose import PROSE
from attnc.verification.results import Outcome, Verification
from attnc.verification.rounded import Rounded, read_rounded
from attnc.verification.runner import Settings, subject_for
from attnc.verification.scenarios import Described
from attnc.verification.tolerances import quant_of, swaps_experts

_OTHER = "the folder is of another checkpoint, such as this one's base model or a fine-tune of it"


@dataclass(frozen=True)
class Evidence:
    """One of attnc's folders, the model of its spec, and the checkpoint to compare it with."""

    folder: Path
    described: manifest.Manifest
    checkpoint: Path
    model: Model
    tensors: Tensors
    rounded: Rounded

    def references(self, judge: Transparent, notes: list[str]) -> References:
        found = self._references(judge, NumpyModel(self.model, self.tensors.read), None)
        if found.rounded:
            notes.append(
                "The scenarios are compared with NumPy on the folder's own 4-bit weights, and "
                "`text` with the checkpoint."
            )
        elif found.kept:
            notes.append("The 4-bit weights are the checkpoint's own, so the bound is int8's.")
        elif self.rounded.strays:
            notes.append(
                f"`{self.rounded.strays[0]}` is not the checkpoint's weight rounded to its nearest "
                "codes, so the scenarios are compared with the checkpoint, within a wider bound."
            )
        if swaps_experts(self.described["contract"]):
            notes.append(
                "The errors leave out positions at which rounding may choose other experts. "
                "`near ties` is the worst scenario's mean KL divergence, with them."
            )
        if found.spec is not judge and quant_of(self.described["contract"]) != "none":
            notes.append("`spec` is the largest logit error of the spec itself, with no rounding.")
        return found

    def with_adapter(self, judge: Transparent, model: Model) -> References:
        """For a switchable adapter, which `judge` and `model` have merged."""
        spec = NumpyModel(model, open_weights(self.checkpoint, model).read)
        return self._references(judge, spec, self.tensors)

    def faults(self, notes: list[str]) -> list[Outcome]:
        """The row `weights`, if it fails. Rounding can hide a fine-tune in the logits."""
        data, digest = manifest.layout_of(self.described)["data"], self.described.get("data_sha256")
        if digest and file_digest(self.folder / data) != digest:
            fault = f"{data} has changed since it was compiled"
        elif self._checksum and checksum(self.tensors, self.model) != self._checksum:
            fault = f"{_OTHER}: their checksums differ"
        elif not self._checksum and self.rounded.strays:
            fault = f"{_OTHER}: its `{self.rounded.strays[0]}` is not this one's, rounded"
        else:
            return []
        notes.append(f"In `weights`, {fault}.")
        return [Outcome("weights", "none", 0, math.inf, 0.0, 0.0)]

    def recorded(self, result: Verification, provider: str | None, own_text: bool) -> Verification:
        """A folder with no checksum is an older attnc's, which must still be able to read it."""
        contract = self.described["contract"]
        found = manifest.Verified(
            reference=result.reference,
            onnxruntime=installed_release(),
            provider=chosen_provider(provider, contract["provider"]),
        )
        if quant_of(contract) == "none":
            found["error"] = max(outcome.error for outcome in result.outcomes)
        if result.accuracy:
            figures = asdict(result.accuracy) | {"built_in": not own_text}
            del figures["text"]
            found["text"] = cast(manifest.TextAccuracy, figures)
        with suppress(OSError, AttncError):  # a read-only folder has its verdict all the same
            if self._checksum and record(self.folder, self.described, found):
                return replace(result, notes=(*result.notes, "The model card has the result."))
        return result

    @property
    def _checksum(self) -> str | None:
        weights = self.described["weights"]
        return weights.get("checksum") if weights else None

    def _references(self, judge: Transparent, spec: NumpyModel, base: Tensors | None) -> References:
        spec = judge if isinstance(judge, NumpyModel) else spec
        if self.rounded.kept or self.rounded.strays or not self.rounded.matrices:
            return References(judge, spec, kept=self.rounded.kept)
        read = self.rounded.over(spec.read, base.read if base else None)
        return References(judge, spec, replace(spec, read=read, f32_products=True))


def gather(folder: Path, checkpoint: Path, model: Model) -> Evidence:
    described = manifest.read(folder)
    try:
        tensors = open_weights(checkpoint, model)
    except AttncError as mismatch:
        raise error(
            f"the spec of {folder} does not fit {checkpoint}",
            notes=[mismatch.diagnostics[0].message],
            hint="check that the folder was compiled from this checkpoint",
        ) from None
    quantised = described["contract"]["quant"] != "none"
    graphs = [folder / name for name in described["files"] if name.endswith(".onnx")]
    rounded = read_rounded(graphs, model, tensors.read) if quantised else Rounded({}, ())
    return Evidence(folder, described, checkpoint, model, tensors, rounded)


def text_for(
    given: StrPath | None, tokenizer: Path, described: Described, settings: Settings
) -> Text | None:
    """The user's text, or prose for a quantised build whose checkpoint can encode it."""
    subject, contract = subject_for(described, settings), described["contract"]
    if given is not None:
        return read_passages(given, tokenizer, subject)
    if quant_of(contract) != "none" and not swaps_experts(contract):
        with suppress(AttncError):
            return read_passages(PROSE, tokenizer, subject)
    return None
