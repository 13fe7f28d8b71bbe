"""Where attnc keeps what is slow to work out. Deleting it changes no result."""

import os
from pathlib import Path


def user_cache() -> Path:
    """Raises `RuntimeError` if there is no home folder, and may not exist or be writable."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "attnc")
