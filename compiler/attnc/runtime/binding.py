"""Tensors that stay where they are, and ONNX Runtime sessions that run on them."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from attnc.backends.registry import BACKENDS, HOST
from attnc.options import Provider, StateType
from attnc.runtime.libraries import onnxruntime, reporting
from attnc.runtime.session import Array, Floats

# NumPy has no bf16, so such a buffer holds plain 16-bit words and is bound by its ONNX type.
_STORED_AS = {"f32": np.float32, "f16": np.float16, "bf16": np.uint16, "int8": np.int8}
_ONNX_TYPE: dict[StateType, int] = {"f32": 1, "f16": 10, "bf16": 16, "int8": 3}
_FATAL_ONLY = 4


@dataclass(frozen=True)
class Buffer:
    """The memory of the `OrtValue` `value`, seen as `shape` and `dtype`."""

    value: Any
    shape: tuple[int, ...]
    dtype: StateType
    device: Provider

    @staticmethod
    def holding(array: Array, dtype: StateType, device: Provider) -> Buffer:
        value = onnxruntime().OrtValue.ortvalue_from_numpy(array, device, 0)
        return Buffer(value, array.shape, dtype, device)

    @staticmethod
    def copy_of(value: Any, device: Provider) -> Buffer:
        """From an `OrtValue` on the host."""
        dtype = next(name for name, code in _ONNX_TYPE.items() if code == value.element_type())
        raw = bytearray(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()))
        array = np.frombuffer(raw, _STORED_AS[dtype]).reshape(value.shape())
        return Buffer.holding(array, dtype, device)

    @staticmethod
    def zeros(shape: tuple[int, ...], dtype: StateType, device: Provider) -> Buffer:
        return Buffer.holding(np.zeros(shape, _STORED_AS[dtype]), dtype, device)

    @staticmethod
    def unfilled(shape: tuple[int, ...], dtype: StateType, device: Provider) -> Buffer:
        allocate = onnxruntime().OrtValue.ortvalue_from_shape_and_type
        return Buffer(allocate(shape, _STORED_AS[dtype], device, 0), shape, dtype, device)

    def bind_as_input(self, binding: Any, name: str) -> None:
        binding.bind_input(name, *self._description())

    def bind_as_output(self, binding: Any, name: str) -> None:
        binding.bind_output(name, *self._description())

    def _description(self) -> tuple[Any, ...]:
        # ONNX Runtime refuses a null address even for a tensor with no elements.
        address = self.value.data_ptr() if math.prod(self.shape) else _NOWHERE.ctypes.data
        return self.device, 0, _ONNX_TYPE[self.dtype], self.shape, address


_NOWHERE = np.zeros(1, np.float32)


class LoadedGraph:
    """One ONNX file on one provider. `content` stands in for the file's own."""

    def __init__(
        self,
        file: Path,
        provider: Provider,
        options: Any,
        hint: str | None,
        content: bytes | None = None,
    ) -> None:
        self._provider, backend = provider, BACKENDS[provider]
        providers = [(backend.execution_provider, dict(backend.provider_options))]
        with reporting(f"ONNX Runtime {onnxruntime().__version__} cannot load {file}", hint):
            # With the fallback, a provider that fails to start would give way to the CPU.
            self.session = onnxruntime().InferenceSession(
                content or str(file), options, providers, enable_fallback=False
            )
        self.session.disable_fallback()
        self.inputs: dict[str, list[Any]] = {i.name: i.shape for i in self.session.get_inputs()}
        self._factors: dict[str, Buffer] = {}

    def use_adapter(self, file: Path) -> None:
        """ORT ignores an active adapter when outputs are bound, so its tensors are bound too."""
        with reporting(f"ONNX Runtime cannot read {file}"):
            adapter = onnxruntime().AdapterFormat.read_adapter(str(file))
            factors = adapter.get_parameters().items()
            self._factors = {name: Buffer.copy_of(x, self._provider) for name, x in factors}

    def run(
        self,
        inputs: Mapping[str, Array | Buffer],
        wanted: Sequence[str],
        into: Mapping[str, Buffer] | None = None,
    ) -> list[Any]:
        """The `wanted` outputs as host `OrtValue`s. Inputs that the graph lacks are left out."""
        with reporting("the model refused the step"):
            binding = self.session.io_binding()
            for name in self.inputs:
                tensor = inputs[name]
                if isinstance(tensor, Buffer):
                    tensor.bind_as_input(binding, name)
                else:
                    binding.bind_cpu_input(name, tensor)
            for name, factor in self._factors.items():
                factor.bind_as_input(binding, name)
            for name in wanted:
                binding.bind_output(name, HOST.provider)
            for name, buffer in (into or {}).items():
                buffer.bind_as_output(binding, name)
            self.session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            outputs = binding.get_outputs()
            return [outputs[index] for index in range(len(wanted))]


def session_options(threads: int | None, settings: Mapping[str, Any] | None = None) -> Any:
    """`settings` are a contract's `session_options`."""
    options = onnxruntime().SessionOptions()
    for name, value in (settings or {}).items():
        if hasattr(options, name):
            setattr(options, name, value)
        else:
            options.add_session_config_entry(name, str(value))
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = _FATAL_ONLY  # a failure is raised, so it need not be logged too
    return options


def joined(values: Sequence[Any], width: int, dtype: StateType) -> Buffer:
    """The rows of host `OrtValue`s, one after another."""
    raw = b"".join(
        ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()) for value in values
    )
    rows = np.frombuffer(bytearray(raw), _STORED_AS[dtype]).reshape(-1, width)
    return Buffer.holding(rows, dtype, HOST.provider)


def as_floats(value: Any) -> Floats:
    """A copy of a host `OrtValue`."""
    if value.data_type() != "tensor(bfloat16)":
        return np.array(value.numpy(), np.float32)
    raw = ctypes.string_at(value.data_ptr(), 2 * math.prod(value.shape()))
    return from_words(np.frombuffer(raw, np.uint16)).reshape(value.shape())


def from_words(words: Array) -> Floats:
    """The bf16 numbers that 16-bit words hold."""
    return (words.astype(np.uint32) << 16).view(np.float32)
