"""ONNX Runtime's own log, which it writes straight to the process's standard error."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from attnc.backends import kernels
from attnc.runtime.libraries import onnxruntime

VERBOSE, WARNING, FATAL = 0, 2, 4

_KERNEL_LINE = re.compile(r"Attention: using (cuDNN|Flash|Memory Efficient|\w+ unfused)")
_KERNELS = {"cuDNN": kernels.CUDNN, "Flash": kernels.FLASH, "Memory Efficient": kernels.EFFICIENT}

# GroupQueryAttention logs nothing, but prints its kernel if this variable is set.
_PRINT_KERNELS = "ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO"
_PRINTED_LINE = re.compile(r"Operator=GroupQueryAttention Node=(.*?) DataType=.*SdpaKernel=(\w+)")
_PRINTED = {
    "XQA": kernels.XQA,
    "CUDNN_FLASH_ATTENTION": kernels.CUDNN,
    "FLASH_ATTENTION": kernels.FLASH,
    "EFFICIENT_ATTENTION": kernels.EFFICIENT,
}


@dataclass
class Log:
    """`text` is filled in when the capture ends."""

    text: str = ""

    @property
    def attention_kernels(self) -> list[str]:
        """The CUDA kernel of each standard Attention node that ran, in order."""
        return [_KERNELS.get(name, kernels.UNFUSED) for name in _KERNEL_LINE.findall(self.text)]

    @property
    def printed_kernels(self) -> dict[str, str]:
        """The CUDA kernel of each GroupQueryAttention node, by the node's name."""
        found = _PRINTED_LINE.findall(self.text)
        return {node: _PRINTED.get(name, kernels.UNFUSED) for node, name in found}


@contextmanager
def captured(severity: int) -> Iterator[Log]:
    """Collect what is logged. ORT cannot report its level, so it is left at its default after.

    At `VERBOSE`, sessions that are opened meanwhile also print their kernels, which is collected.
    """
    ort, log = onnxruntime(), Log()
    with tempfile.TemporaryFile() as file, ExitStack() as undo:
        for stream, number in [(sys.stderr, 2), *[(sys.stdout, 1)] * (severity == VERBOSE)]:
            stream.flush()
            original = os.dup(number)
            undo.callback(os.close, original)
            undo.callback(os.dup2, original, number)
            os.dup2(file.fileno(), number)
        if severity == VERBOSE and _PRINT_KERNELS not in os.environ:
            os.environ[_PRINT_KERNELS] = "1"
            undo.callback(os.environ.pop, _PRINT_KERNELS)
        ort.set_default_logger_severity(severity)
        try:
            yield log
        finally:
            ort.set_default_logger_severity(WARNING)
            undo.close()
            file.seek(0)
            # On Windows the log is UTF-16.
            log.text = file.read().replace(b"\0", b"").decode(errors="replace")
