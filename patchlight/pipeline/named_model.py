"""Opening the model that a user names: a folder, or hf-hub:OWNER/REPO[@REVISION].

A stranger may have written a downloaded model's description. So besides importing no code, which
holds for every model, it must not choose which files of this machine are read.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from patchlight.encoding.catalog import HUB_PREFIX
from patchlight.encoding.hub import cached_file, download_error
from patchlight.errors import InputError
from patchlight.pipeline.arguments import AnyPath, as_path, require_named_encoder
from patchlight.settings import Settings
from patchlight.store.card_file import CARD_FILE
from patchlight.store.model_info import INFO_FILE, WEIGHTS_FILE, ModelInfo, find_model
from patchlight.store.published_names import HUB_ADDRESS, UNPUBLISHED, with_published_names


def open_model(model: AnyPath, *, with_card: bool = False) -> tuple[Path, ModelInfo]:
    """A model's folder and description. A published model is downloaded into the hub's cache."""
    name = Path(model).as_posix()  # The command line has made a path of an address too.
    path = _download(name, with_card) if name.startswith(HUB_PREFIX) else as_path(model)
    try:
        folder, info = find_model(path)
    except InputError as error:
        if path.exists():
            raise
        address = HUB_PREFIX + (name if HUB_ADDRESS.fullmatch(HUB_PREFIX + name) else "OWNER/REPO")
        raise InputError(f"{error} For a model on the hub, write {address}.") from error
    if _is_downloaded(folder):
        info = with_published_names(info)
    return folder, info


def require_usable_encoder(
    settings: Settings, given: Mapping[str, Any], config: AnyPath | None
) -> None:
    """Refuse to encode slides for a model whose encoder's code or weights the user must name."""
    require_named_encoder(settings, given, config)
    if settings.encoder == UNPUBLISHED:
        raise InputError(
            "This model's encoder was a file on its author's disk, and a downloaded model never "
            "chooses a file to read here. Get those weights from the author, and give their place "
            "with --encoder (encoder= in Python)."
        )


def _download(name: str, with_card: bool) -> Path:
    """The folder of one commit in the hub's cache. If the hub is not reached, the cache answers."""
    address = HUB_ADDRESS.fullmatch(name)
    if address is None:
        raise InputError(
            f"'{name}' is no model's address. Write {HUB_PREFIX}OWNER/REPO, or "
            f"{HUB_PREFIX}OWNER/REPO@REVISION for a branch, tag or commit."
        )
    repository = address["repository"]
    folder = _fetch(repository, INFO_FILE, address["revision"]).parent
    # The cache names a folder after its commit. The branch may have moved on since the first file.
    commit = folder.name
    _fetch(repository, WEIGHTS_FILE, commit)
    if with_card:
        with suppress(InputError):  # A model can be used without its card.
            _fetch(repository, CARD_FILE, commit)
    return folder


def _fetch(repository: str, file: str, revision: str | None) -> Path:
    cached = cached_file(repository, [file], revision)
    # A commit's files never change. For a branch or tag, the hub is asked which commit it means.
    if cached is not None and cached.parent.name == revision:
        return cached
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:
        # The library also reports a failed connection as a kind of EntryNotFoundError.
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            raise InputError(
                f"{repository} has no {file}, so it is no patchlight model. Its top folder must "
                "hold the files of a model/ folder. An encoder's address goes after --encoder."
            ) from error
        command = f"hf download {repository}"
        raise download_error(repository, error, command) from error


def _is_downloaded(folder: Path) -> bool:
    """Whether a folder is in the hub's cache, where a cluster's jobs find it by its path."""
    return any(
        parent.name == "snapshots" and parent.parent.name.startswith("models--")
        for parent in folder.absolute().parents
    )
