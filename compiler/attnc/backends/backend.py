"""What planning, lowering and the runtime may ask about an execution provider."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from attnc.backends.kernels import Call, GqaUse, Prediction
from attnc.backends.memory import Operation, Scratch
from attnc.options import Provider
from attnc.targets.target import Target


@dataclass(frozen=True)
class Preference:
    """The better of `external` and `maskless` for a causal group, and why the other lost."""

    form: Literal["external", "maskless"]
    reason: str
    other: str


@dataclass(frozen=True)
class Gap:
    """Why a provider cannot run what `rule` emits for another."""

    reason: str
    rule: str


@dataclass(frozen=True, kw_only=True)
class Backend:
    """No field has a default, so that a new provider inherits nothing by accident."""

    provider: Provider
    label: str  # in messages
    execution_provider: str  # ONNX Runtime's name

    # Whether a graph may hold If and Loop.
    control_flow: bool
    # Whether it computes in memory of its own, to which inputs and weights are copied.
    separate_device: bool
    # Whether the host must wait to read a value. Then no shape may depend on data.
    readback_waits: bool
    # Whether an index out of range is an error.
    checks_indices: bool
    # Whether its kernels fail on a tensor of over 2**31 elements.
    offsets_in_32_bits: bool
    # Whether each node that multiplies by a float matrix keeps a packed copy of it.
    packs_floats: bool
    # The provider option that turns graph capture on, if there is one.
    capture_option: str | None
    # The fused kernels want a multiple of this many keys.
    key_alignment: int
    # Whether MatMulNBits must be given f32.
    quantised_in_f32: bool
    # Whether its time follows the number of blocks, and not just the bytes.
    costly_blocks: bool
    # Whether a kernel's launch costs enough that fewer, larger products are faster.
    costly_launches: bool
    # Slots beyond the window in GroupQueryAttention's short cache.
    gqa_slack: int
    # Whether GroupQueryAttention is known to take a bias together with each row's token count.
    gqa_counts_pads_with_bias: bool
    # Whether giving it those counts takes one token to a slower kernel.
    gqa_counting_slows_decode: bool
    # Whether it takes a bias together with sinks.
    gqa_bias_with_sinks: bool
    # Whether it reads an int8 cache for several queries as fast as it reads a float copy.
    gqa_int8_prefill: bool

    # Entries of `session_options` in genai's config.
    session_options: Mapping[str, Any]
    # The provider options of every session.
    provider_options: Mapping[str, str]
    # The lowering rules, by name, in the order in which they apply.
    rules: tuple[str, ...]
    # By capability, what keeps it from running another provider's build.
    gaps: Mapping[str, Gap]

    prefer: Callable[[Target, Call], Preference]
    # The kernel of an Attention node, and of a GroupQueryAttention node.
    predict: Callable[[Target, Call], Prediction]
    predict_gqa: Callable[[Target, Call], Prediction]
    # Why standard operators would serve that use better than GroupQueryAttention, if they would.
    against_gqa: Callable[[Target, GqaUse], Iterable[str]]
    # The bytes that a node's kernel allocates for itself on a separate device.
    scratch: Callable[[Target, Operation], Scratch]
    # What a graph cannot detect here, given whether it has fixed buffers.
    limits: Callable[[Target, bool], Iterable[str]]

    def genai_options(self, *, capture: bool) -> dict[str, Any]:
        """`session_options`, with the provider itself unless it is the one that genai assumes."""
        own = {self.capture_option: "1"} if capture and self.capture_option else {}
        provider = (
            {"provider_options": [{self.provider: {**own, **self.provider_options}}]}
            if self.separate_device
            else {}
        )
        return {**provider, **self.session_options}

    def gaps_in(self, relies_on: Iterable[str]) -> list[Gap]:
        return [self.gaps[name] for name in relies_on if name in self.gaps]

    def aligned(self, keys: int) -> int:
        return keys + -keys % self.key_alignment
