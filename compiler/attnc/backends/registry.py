"""The backend of each provider."""

from __future__ import annotations

from collections.abc import Mapping

from attnc.backends.backend import Backend
from attnc.backends.cpu import CPU
from attnc.backends.cuda import CUDA
from attnc.options import Provider

BACKENDS: Mapping[Provider, Backend] = {backend.provider: backend for backend in (CPU, CUDA)}
HOST = CPU
