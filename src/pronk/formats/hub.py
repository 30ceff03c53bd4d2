"""Files from the Hugging Face hub, kept in its usual cache. Once they are there, the network is left alone."""

import glob
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pronk.errors import Error, ModelFileError
from pronk.formats.json_file import read_object

Chooser = Callable[[list[str]], list[str]]  # from a repository's files to those wanted; raises Error if none will do

_TIMEOUT_SECONDS = 20


def fetch(repo: str, choose: Chooser, *, revision: str | None = None) -> tuple[Path, list[str]]:
    """The local folder of a repository, and the chosen files, which are all in it."""
    from huggingface_hub import constants  # the rest of that package takes most of a second to import

    home = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    commit = revision or "main"
    with suppress(OSError, ValueError):
        commit = (home / "refs" / commit).read_text(encoding="utf-8")
    snapshot = home / "snapshots" / commit
    with suppress(Error, KeyError):
        chosen = choose(read_object(_listing(snapshot))["files"])
        if all((snapshot / name).is_file() for name in chosen):
            return snapshot, chosen
    return _download(repo, choose, revision, snapshot)


def _listing(snapshot: Path) -> Path:
    """Where we note all of a commit's files. Without it, an interrupted download would look like a whole one."""
    return snapshot.parent.parent / "pronk" / f"{snapshot.name}.json"


def _download(repo: str, choose: Chooser, revision: str | None, cached: Path) -> tuple[Path, list[str]]:
    from huggingface_hub import model_info, snapshot_download

    try:
        siblings = model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS).siblings or []
    except Exception as error:  # the HTTP library, and so the base of its errors, varies with the hub's version
        if not _listing(cached).exists() and cached.is_dir():  # another program downloaded it
            with suppress(Error):
                present = [path.relative_to(cached).as_posix() for path in cached.rglob("*") if path.is_file()]
                return cached, choose(sorted(present))
        raise _explain(repo, revision, error) from error
    files = sorted(sibling.rfilename for sibling in siblings)
    chosen = choose(files)
    try:
        snapshot = Path(snapshot_download(repo, revision=revision, allow_patterns=[glob.escape(n) for n in chosen]))
    except Exception as error:
        raise _explain(repo, revision, error) from error
    with suppress(OSError):  # a read-only cache costs only a request next time
        _listing(snapshot).parent.mkdir(exist_ok=True)
        _listing(snapshot).write_text(json.dumps({"files": files}), encoding="utf-8")
    return snapshot, chosen


def _explain(repo: str, revision: str | None, error: Exception) -> ModelFileError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        cause = f"gated: accept its terms at https://huggingface.co/{repo}, then set HF_TOKEN to your access token"
    elif isinstance(error, errors.RepositoryNotFoundError):
        cause = "no such file, folder or hub repository (for a private one, set HF_TOKEN)"
    elif isinstance(error, errors.RevisionNotFoundError):
        cause = f"no revision {revision!r}"
    else:
        cause = f"not on this machine, and the download failed: {' '.join(str(error).split()) or type(error).__name__}"
    return ModelFileError(f"{repo}: {cause}")
