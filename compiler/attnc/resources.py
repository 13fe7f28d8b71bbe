"""Where the grammar, the stdlib and the ready specs are, in a wheel or in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parents[1]

GRAMMAR = _ROOT / "grammar"
STDLIB = _ROOT / "stdlib"
SPECS = _ROOT / "specs"


def is_ready_spec(path: Path) -> bool:
    """Whether the path is the bare name of one."""
    return str(path) in (spec.name for spec in SPECS.glob("*.kv"))
