"""Checks for room on a disk before a long write."""

import shutil
from pathlib import Path

from attnc.diagnostics import error


def require_space(folder: Path, size: int, purpose: str, hint: str) -> None:
    """`folder` need not exist yet."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    usage = shutil.disk_usage(existing)
    if usage.total and usage.free < size:  # some network file systems report no sizes at all
        raise error(
            f"{purpose} needs {size / 1e6:,.1f} MB in {folder}, "
            f"and {usage.free / 1e6:,.1f} MB are free",
            hint=hint,
        )
