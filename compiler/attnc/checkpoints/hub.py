"""Downloads the files of a hub repository that a compile needs, and no others."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from attnc.checkpoints import memo, peft
from attnc.checkpoints.disk import require_space
from attnc.checkpoints.licence import CARD, is_licence
from attnc.checkpoints.shards import INDEX, SINGLE, other_format, shard_map
from attnc.checkpoints.tokenizer import CONFIGS, TOKENIZER_FILES
from attnc.diagnostics import AttncError, Span, error
from attnc.ir.model import Checkpoint

_COMMIT = re.compile(r"[0-9a-f]{40}")
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
_SMALL_FILES = (*CONFIGS, *PROCESSOR_CONFIGS, peft.CONFIG, *TOKENIZER_FILES)
_PAUSES = (0.5, 2.0)  # seconds before each further try
_Result = TypeVar("_Result")


def fetch(checkpoint: Checkpoint, *, weights: bool) -> Path:
    """The snapshot's folder. A revision that is already whole in the cache needs no network."""
    hub_id, revision = checkpoint.location, checkpoint.revision
    cached = _cached(hub_id, revision)
    listed = _listed(hub_id, cached)
    if cached and listed and not _absent(cached, listed, weights):
        usable = True
        if not (weights and _absent_notices(cached, listed)):
            return cached
    else:
        # Another tool filled the cache, and may have left files out. Only the hub can tell.
        usable = bool(cached and not listed and (not weights or _has_weights(cached)))
    try:
        with _explained(hub_id, revision, checkpoint.span):
            return _retried(lambda: _complete(checkpoint, cached, usable, weights))
    except AttncError:
        if cached and usable:
            return cached
        raise


def pinned_revision(hub_id: str, revision: str | None) -> str:
    """The commit that `fetch` gives for a branch or a tag: the cache's, or else the hub's."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    if cached := _cached(hub_id, revision):
        return cached.name
    with _explained(hub_id, revision, None):
        return _retried(lambda: _listing(hub_id, revision))[0]


def _cached(hub_id: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, try_to_load_from_cache

    with suppress(errors.HFValidationError):  # the request that follows says so
        for name in (*_SMALL_FILES, SINGLE, INDEX):
            if isinstance(file := try_to_load_from_cache(hub_id, name, revision=revision), str):
                return Path(file).parent
    return None


def _listed(hub_id: str, snapshot: Path | None) -> list[str] | None:
    return memo.recall(f"files of {hub_id} at {snapshot.name}") if snapshot else None


def _absent_notices(snapshot: Path, listed: list[str]) -> list[str]:
    """The licence and the model card, which a compile passes on but can do without."""
    return [n for n in listed if (n == CARD or is_licence(n)) and not (snapshot / n).exists()]


def _has_weights(snapshot: Path) -> bool:
    names = [path.name for path in snapshot.iterdir()]
    return any(n.endswith(".safetensors") for n in names) and not _absent(snapshot, names, True)


def _complete(checkpoint: Checkpoint, cached: Path | None, usable: bool, weights: bool) -> Path:
    """Download what the cached snapshot lacks, or else the revision as the hub has it now."""
    from huggingface_hub import errors

    hub_id, revision = checkpoint.location, cached.name if cached else checkpoint.revision
    try:
        commit, sizes = _listing(hub_id, revision)
    except errors.RevisionNotFoundError:
        if usable or revision == checkpoint.revision:
            raise
        return _complete(checkpoint, None, False, weights)  # the branch's history was rewritten
    if not any(n.endswith(".safetensors") if weights else n in _SMALL_FILES for n in sizes):
        raise error(
            f"`{hub_id}` has no {'safetensors file' if weights else 'config.json'}",
            checkpoint.span,
            other_format(sizes),
        )
    folder = cached or _cached(hub_id, commit)
    _require_room(hub_id, commit, _absent(folder, list(sizes), weights), sizes)
    if not cached:
        # The client records where a branch points when it is asked for a file of that branch.
        folder = _download(hub_id, revision, _absent(None, list(sizes), weights)[0]).parent
        if folder.name != commit:  # the branch has just moved
            return _complete(checkpoint, folder, False, weights)
    assert folder
    for name in _absent(folder, list(sizes), weights):
        _download(hub_id, commit, name)
    shards = _absent(folder, list(sizes), weights)  # known only now that the index is here
    _require_room(hub_id, commit, shards, sizes)
    for name in shards:
        _download(hub_id, commit, name)
    memo.remember(f"files of {hub_id} at {commit}", list(sizes))
    for name in _absent_notices(folder, list(sizes)) if weights else ():
        _download(hub_id, commit, name)
    return folder


def _absent(folder: Path | None, listed: list[str], weights: bool) -> list[str]:
    needed = [name for name in listed if name in _SMALL_FILES]
    if weights and SINGLE in listed:
        needed.append(SINGLE)
    elif weights and INDEX in listed:
        index = folder / INDEX if folder else None
        needed += sorted(set(shard_map(index).values())) if index and index.exists() else [INDEX]
    elif weights:
        needed += [name for name in listed if re.fullmatch(r"[^/\\:]+\.safetensors", name)]
    return [name for name in needed if not (folder and (folder / name).exists())]


def _listing(hub_id: str, revision: str | None) -> tuple[str, dict[str, int | None]]:
    from huggingface_hub import HfApi

    info = HfApi().model_info(hub_id, revision=revision, files_metadata=True, timeout=30)
    if not info.sha or not _COMMIT.fullmatch(info.sha):
        raise ValueError("the hub named no commit")
    return info.sha, {file.rfilename: file.size for file in info.siblings or ()}


def _require_room(
    hub_id: str, commit: str, names: list[str], sizes: Mapping[str, int | None]
) -> None:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    def size(name: str) -> int:  # mirrors leave the sizes out of their listings
        url = hf_hub_url(hub_id, name, revision=commit)
        return sizes.get(name) or get_hf_file_metadata(url).size or 0

    require_space(
        Path(constants.HF_HUB_CACHE),
        sum(map(size, names)),
        f"downloading `{hub_id}`",
        "free some space, or set HF_HUB_CACHE to a folder on a larger disk",
    )


def _download(hub_id: str, revision: str | None, name: str) -> Path:
    from huggingface_hub import hf_hub_download, utils

    if not (sys.stderr and sys.stderr.isatty()):
        utils.disable_progress_bars()  # type: ignore[attr-defined]
    return Path(hf_hub_download(hub_id, name, revision=revision))


def _retried(action: Callable[[], _Result]) -> _Result:
    """The client gives up on the first answer that says that the hub is busy."""
    for pause in _PAUSES:
        try:
            return action()
        except Exception as cause:
            if _status(cause) not in (429, 500, 502, 503, 504):
                raise
        time.sleep(pause)
    return action()


def _status(cause: BaseException) -> int | None:
    status = getattr(getattr(cause, "response", None), "status_code", None)
    return status or (_status(cause.__cause__) if cause.__cause__ else None)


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
        raise error(f"`{hub_id}` has no revision `{revision or 'main'}`", span, hint) from None
    except Exception as cause:
        status = _status(cause)
        if status in (401, 403):
            hint = f"if it is gated or private, get access, then {log_in}"
            raise error(f"the hub refused access to `{hub_id}` ({status})", span, hint) from None
        if isinstance(cause, OSError) and cause.filename:
            raise  # about a file in the cache, not about the network
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        if isinstance(cause, errors.OfflineModeIsEnabled):
            reason = "HF_HUB_OFFLINE is set, and the cache does not hold it"
        raise error(
            f"cannot download `{hub_id}`: {reason}",
            span,
            "check the network, or give a local copy with `--weights DIR`; "
            "`--no-weights` compiles the graph alone",
        ) from None
