"""Downloads the files of a hub repository that a compile needs, and no others."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from attnc.checkpoints import memo
from attnc.checkpoints.disk import require_space
from attnc.checkpoints.shards import INDEX, NO_PICKLES, PICKLES, SINGLE, shard_map
from attnc.checkpoints.tokenizer import CONFIGS, TOKENIZER_FILES
from attnc.diagnostics import AttncError, Span, error
from attnc.ir.model import Checkpoint

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SMALL_FILES = (*CONFIGS, *TOKENIZER_FILES)


class _Unreachable(AttncError):
    """The hub gave no answer, so what the cache holds is the best there is."""


def fetch(checkpoint: Checkpoint, *, weights: bool) -> Path:
    """The snapshot's folder. A revision that is already whole in the cache needs no network."""
    hub_id, revision = checkpoint.location, checkpoint.revision
    cached = snapshot_in(_repository(hub_id), revision)
    listed = memo.recall(f"files of {hub_id} at {cached.name}") if cached else None
    if cached and listed and not _absent(cached, listed, weights):
        return cached
    try:
        with _explained(hub_id, revision, checkpoint.span):
            commit, sizes = _listing(hub_id, cached.name if cached else revision)
            folder = _repository(hub_id) / "snapshots" / commit
            if weights and not any(name.endswith(".safetensors") for name in sizes):
                raise error(
                    f"`{hub_id}` has no safetensors file",
                    checkpoint.span,
                    NO_PICKLES if any(name.endswith(PICKLES) for name in sizes) else None,
                )
            for _ in ("the index", "the shards that it lists"):
                _download(hub_id, commit, _absent(folder, list(sizes), weights), sizes)
    except _Unreachable:
        if cached and not listed and (not weights or any(cached.glob("*.safetensors"))):
            return cached
        raise
    memo.remember(f"files of {hub_id} at {commit}", list(sizes))
    _write_reference(_repository(hub_id), revision or "main", commit)
    return folder


def pinned_revision(hub_id: str, revision: str | None) -> str:
    """The commit that `fetch` gives for a branch or a tag: the cache's, or else the hub's."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    if cached := snapshot_in(_repository(hub_id), revision):
        return cached.name
    with _explained(hub_id, revision, None):
        return _listing(hub_id, revision)[0]


def snapshot_in(repository: Path, revision: str | None) -> Path | None:
    commit = revision or "main"
    if (reference := _reference(repository, commit)) and reference.is_file():
        commit = reference.read_text(errors="replace").strip()
    snapshot = repository / "snapshots" / commit
    return snapshot if _COMMIT.fullmatch(commit) and snapshot.is_dir() else None


def _reference(repository: Path, revision: str) -> Path | None:
    plain = re.fullmatch(r"(\w[\w.+-]{0,99}/){0,8}\w[\w.+-]{0,99}", revision)
    return repository / "refs" / revision if plain and not _COMMIT.fullmatch(revision) else None


def _write_reference(repository: Path, revision: str, commit: str) -> None:
    """The hub's client records a branch only when asked for one, and it was asked for a commit."""
    if (reference := _reference(repository, revision)) and not snapshot_in(repository, revision):
        reference.parent.mkdir(parents=True, exist_ok=True)
        reference.write_text(commit)


def _repository(hub_id: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / "--".join(["models", *hub_id.split("/")])


def _absent(folder: Path, listed: list[str], weights: bool) -> list[str]:
    needed = [name for name in listed if name in _SMALL_FILES]
    if weights and SINGLE in listed:
        needed.append(SINGLE)
    elif weights and INDEX in listed:
        index = folder / INDEX
        needed += sorted(set(shard_map(index).values())) if index.exists() else [INDEX]
    elif weights:
        needed += [name for name in listed if re.fullmatch(r"[^/\\:]+\.safetensors", name)]
    return [name for name in needed if not (folder / name).exists()]


def _listing(hub_id: str, revision: str | None) -> tuple[str, dict[str, int | None]]:
    from huggingface_hub import HfApi

    info = HfApi().model_info(hub_id, revision=revision, files_metadata=True, timeout=30)
    if not info.sha or not _COMMIT.fullmatch(info.sha):
        raise ValueError("the hub named no commit")
    return info.sha, {file.rfilename: file.size for file in info.siblings or ()}


def _download(hub_id: str, commit: str, names: list[str], sizes: Mapping[str, int | None]) -> None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, utils

    def size(name: str) -> int:  # mirrors leave the sizes out of their listings
        url = hf_hub_url(hub_id, name, revision=commit)
        return sizes.get(name) or get_hf_file_metadata(url).size or 0

    if not names:
        return
    require_space(
        _repository(hub_id),
        sum(map(size, names)),
        f"downloading `{hub_id}`",
        "free some space, or set HF_HUB_CACHE to a folder on a larger disk",
    )
    if not sys.stderr.isatty():
        utils.disable_progress_bars()  # type: ignore[attr-defined]
    for name in names:
        hf_hub_download(hub_id, name, revision=commit)


@contextmanager
def _explained(hub_id: str, revision: str | None, span: Span | None) -> Iterator[None]:
    """Turns the client's exceptions, whose classes vary with its HTTP library, into advice."""
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    try:
        yield
    except AttncError:
        raise
    except errors.GatedRepoError:
        hint = f"accept its terms at https://huggingface.co/{hub_id}, then {log_in}"
        raise error(f"`{hub_id}` is a gated model", span, hint) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        hint = f"check the spelling; for a private model, {log_in}"
        raise error(f"`{hub_id}` is neither a folder nor a model on the hub", span, hint) from None
    except errors.RevisionNotFoundError:
        hint = "name a branch, a tag or a commit of that model"
        raise error(f"`{hub_id}` has no revision `{revision}`", span, hint) from None
    except Exception as cause:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403):
            hint = f"if it is gated or private, get access, then {log_in}"
            raise error(f"the hub refused access to `{hub_id}` ({status})", span, hint) from None
        if isinstance(cause, OSError) and cause.filename:
            raise  # about a file in the cache, not about the network
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        if isinstance(cause, errors.OfflineModeIsEnabled):
            reason = "HF_HUB_OFFLINE is set, and the cache does not hold it"
        raise _Unreachable(
            *error(
                f"cannot download `{hub_id}`: {reason}",
                span,
                "check the network, or give a local copy with "
                "`--weights DIR`; `--no-weights` compiles the graph alone",
            ).diagnostics
        ) from None
