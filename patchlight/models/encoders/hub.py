"""Files on the Hugging Face hub. The network is used only for those not on this machine."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from patchlight.errors import InputError, first_line

log = logging.getLogger(__name__)

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def cached_file(repository: str, names: Sequence[str], revision: str | None = None) -> Path | None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = [try_to_load_from_cache(repository, name, revision=revision) for name in names]
    except (ValueError, OSError):
        return None
    return next((Path(path) for path in cached if isinstance(path, str)), None)


def hub_file(
    repository: str, names: Sequence[str], revision: str | None = None, gated: bool = False
) -> Path:
    """The first of these files that the repository has."""
    if path := cached_file(repository, names, revision):
        return path
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, LocalEntryNotFoundError

    if not names[0].endswith(".json"):
        log.info("Downloading the weights of %s; later runs reuse them.", repository)
    for name in names:
        try:
            return Path(hf_hub_download(repository, name, revision=revision))
        except Exception as error:
            is_absent = isinstance(error, EntryNotFoundError)
            if not is_absent or isinstance(error, LocalEntryNotFoundError):
                is_gated = gated or isinstance(error, GatedRepoError)
                raise InputError(_failure(repository, error, is_gated)) from error
    raise InputError(f"{repository} has no {' or '.join(names)}. Check the encoder's name.")


def hub_folder(repository: str, names: Sequence[str], revision: str) -> Path:
    """The folder with these files of a gated repository, and all of its Python modules."""
    cached = [cached_file(repository, [name], revision) for name in names]
    if all(cached) and cached[0]:
        return cached[0].parent
    from huggingface_hub import snapshot_download

    log.info("Downloading the code and weights of %s; later runs reuse them.", repository)
    try:
        wanted = [*names, "*.py"]
        return Path(snapshot_download(repository, revision=revision, allow_patterns=wanted))
    except Exception as error:
        raise InputError(_failure(repository, error, is_gated=True)) from error


def _failure(repository: str, error: Exception, is_gated: bool) -> str:
    access = (
        "The model is gated: ask for access on its page at the Hugging Face hub, then log in with "
        "'hf auth login' or set HF_TOKEN. "
    )
    return (
        f"{repository} is not on this machine and could not be downloaded ({first_line(error)}). "
        f"{access if is_gated else ''}For a node with no internet, run 'patchlight encoders "
        "--download NAME' on one that has it, with HF_HOME set to a writable folder that both see."
    )
