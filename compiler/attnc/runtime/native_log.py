"""ONNX Runtime's own log, which it writes straight to the process's standard error."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from attnc.backends import kernels
from attnc.runtime.libraries import onnxruntime

VERBOSE, WARNING, FATAL = 0, 2, 4

_KERNEL_LINE = re.compile(r"Attention: using (cuDNN|Flash|Memory Efficient|\w+ unfused)")
_KERNELS = {"cuDNN": kernels.CUDNN, "Flash": kernels.FLASH, "Memory Efficient": kernels.EFFICIENT}


@dataclass
class Log:
    """`text` is filled in when the capture ends."""

    text: str = ""

    @property
    def attention_kernels(self) -> list[str]:
        """The CUDA kernel of each standard Attention node that ran, in order."""
        return [_KERNELS.get(name, kernels.UNFUSED) for name in _KERNEL_LINE.findall(self.text)]


@contextmanager
def captured(severity: int) -> Iterator[Log]:
    """Collect what is logged. ORT cannot report its level, so it is left at its default after."""
    ort, log = onnxruntime(), Log()
    sys.stderr.flush()
    with tempfile.TemporaryFile() as file:
        original = os.dup(2)
        os.dup2(file.fileno(), 2)
        ort.set_default_logger_severity(severity)
        try:
            yield log
        finally:
            ort.set_default_logger_severity(WARNING)
            os.dup2(original, 2)
            os.close(original)
            file.seek(0)
            # On Windows the log is UTF-16.
            log.text = file.read().replace(b"\0", b"").decode(errors="replace")
