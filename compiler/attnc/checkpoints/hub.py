"""Downloads the files of a hub repository that a compile needs, and no others."""

from __future__ import annotations

import glob
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from attnc.checkpoints import memo, peft
from attnc.checkpoints.disk import require_space
from attnc.checkpoints.licence import CARD, is_licence
from attnc.checkpoints.shards import INDEX, SINGLE, other_format, shard_map
from attnc.checkpoints.tokenizer import CONFIGS, TOKENIZER_FILES
from attnc.diagnostics import AttncError, Span, error
from attnc.ir.model import Checkpoint

_COMMIT = re.compile(r"[0-9a-f]{40}")
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
SMALL_FILES = (*CONFIGS, *PROCESSOR_CONFIGS, peft.CONFIG, *TOKENIZER_FILES)


def fetch(checkpoint: Checkpoint, *, weights: bool) -> Path:
    """The snapshot's folder. A revision that is already whole in the cache needs no network."""
    hub_id, revision = checkpoint.location, checkpoint.revision
    cached = _cached(hub_id, revision)
    # Asking the client would take longer, to import, than a compile with nothing to do.
    whole = memo.recall(_key(hub_id, cached, weights)) if cached else None
    if cached and whole and not _absent(cached, whole):
        return cached
    from huggingface_hub.errors import RevisionNotFoundError

    with _explained(hub_id, revision, checkpoint.span):
        if cached:
            with suppress(RevisionNotFoundError):  # the branch's history was rewritten
                return _complete(checkpoint, cached.name, weights)
            held = [path.name for path in cached.iterdir()]
            if (needed := _weight_files(cached, held)) and not _absent(cached, needed):
                return cached
        return _complete(checkpoint, revision, weights)


def pinned_revision(hub_id: str, revision: str | None) -> str:
    """The commit that `fetch` gives for a branch or a tag: the cache's, or else the hub's."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    if cached := _cached(hub_id, revision):
        return cached.name
    with _explained(hub_id, revision, None):
        return _download(hub_id, revision, SMALL_FILES).name


def tensor_types(hub_id: str, commit: str) -> dict[str, str]:
    """Each tensor's dtype. Only the files' headers are downloaded."""
    from huggingface_hub import HfApi, constants

    _quieten()
    with _explained(hub_id, commit, None):
        files = HfApi().get_safetensors_metadata(
            hub_id, revision=commit, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        )
    return {n: t.dtype for file in files.files_metadata.values() for n, t in file.tensors.items()}


def _cached(hub_id: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, try_to_load_from_cache

    with suppress(errors.HFValidationError):  # the request that follows says so
        for name in (*SMALL_FILES, SINGLE, INDEX):
            if isinstance(file := try_to_load_from_cache(hub_id, name, revision=revision), str):
                return Path(file).parent
    return None


def _key(hub_id: str, snapshot: Path, weights: bool) -> str:
    return f"files of {hub_id} at {snapshot.name}: {weights}, {SMALL_FILES}"


def _complete(checkpoint: Checkpoint, revision: str | None, weights: bool) -> Path:
    """Download what the snapshot lacks: first the small files, which say what else is needed."""
    from huggingface_hub import constants, errors, get_cached_repo_tree

    hub_id = checkpoint.location
    folder = _download(hub_id, revision, [*SMALL_FILES, *[INDEX] * weights])
    try:
        sizes = {
            file.path: file.size for file in get_cached_repo_tree(hub_id, revision=folder.name)
        }
        listed = True
    except errors.CachedRepoTreeNotFoundError:  # another tool filled the cache, and there is no hub
        sizes, listed = {path.name: 0 for path in folder.iterdir()}, False
    small = [name for name in sizes if name in SMALL_FILES]
    large = _weight_files(folder, sizes) if weights else []
    if not (large if weights else small):
        lacks = "safetensors file" if weights else "config.json"
        raise error(f"`{hub_id}` has no {lacks}", checkpoint.span, other_format(sizes))
    if absent := _absent(folder, large):
        require_space(
            Path(constants.HF_HUB_CACHE),
            sum(sizes.get(name, 0) for name in absent),
            f"downloading `{hub_id}`",
            "free some space, or set HF_HUB_CACHE to a folder on a larger disk",
        )
        if absent := _absent(_download(hub_id, folder.name, absent), absent):
            raise ConnectionError(f"neither the hub nor its cache gives {absent[0]}")
    notices = [name for name in sizes if weights and (name == CARD or is_licence(name))]
    if _absent(folder, notices):
        with suppress(OSError):  # a compile passes these on, but can do without
            _download(hub_id, folder.name, notices)
    if listed:
        memo.remember(_key(hub_id, folder, weights), [*small, *large, *notices])
    return folder


def _weight_files(folder: Path, listed: Collection[str]) -> list[str]:
    if SINGLE in listed:
        return [SINGLE]
    if INDEX in listed:
        return [INDEX, *sorted(set(shard_map(folder / INDEX).values()))]
    return [name for name in listed if re.fullmatch(r"[^/\\:]+\.safetensors", name)]


def _absent(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if not (folder / name).exists()]


def _download(hub_id: str, revision: str | None, names: Iterable[str]) -> Path:
    from huggingface_hub import snapshot_download

    _quieten()
    patterns = [glob.escape(name) for name in names]
    return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns))


def _quieten() -> None:
    from huggingface_hub import utils

    if not (sys.stderr and sys.stderr.isatty()):
        utils.disable_progress_bars()  # type: ignore[attr-defined]


def _status(cause: BaseException) -> int | None:
    status = getattr(getattr(cause, "response", None), "status_code", None)
    return status or (_status(cause.__cause__) if cause.__cause__ else None)


@contextmanager
def _explained(hub_id: str, revision: str | None, span: Span | None) -> Iterator[None]:
    """Turns the client's exceptions, whose classes vary with its HTTP library, into advice."""
    from huggingface_hub import errors, is_offline_mode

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
        if is_offline_mode():
            reason = "HF_HUB_OFFLINE is set, and the cache does not hold it"
        raise error(
            f"cannot download `{hub_id}`: {reason}",
            span,
            "check the network, or give a local copy with `--weights DIR`; "
            "`--no-weights` compiles the graph alone",
        ) from None
