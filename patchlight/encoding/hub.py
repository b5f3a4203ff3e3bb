"""Fetching files from the Hugging Face hub, and saying why a download failed."""

import logging
import os
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

from patchlight.errors import InputError, first_line

log = logging.getLogger(__name__)

_LOG_IN = "log in with 'hf auth login' or set HF_TOKEN"
_GATED = f"The model is gated: ask for access on its page at the Hugging Face hub, then {_LOG_IN}."
_FETCH_ENCODER = "patchlight encoders --download NAME"


def cached_file(repository: str, names: Sequence[str], revision: str | None = None) -> Path | None:
    """The first of these files that is in the hub's local cache. It does not use the network."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import try_to_load_from_cache

    for name in names:
        try:
            path = try_to_load_from_cache(repository, name, revision=revision)
        except (ValueError, OSError):
            return None
        if isinstance(path, str):
            return Path(path)
    return None


def hub_file(
    repository: str, names: Sequence[str], revision: str | None = None, gated: bool = False
) -> Path:
    """The first of these files that the repository has. It is downloaded unless it is cached."""
    path = cached_file(repository, names, revision)
    if path is not None:
        return path
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if not names[0].endswith(".json"):
        log.info("Downloading the weights of %s; later runs reuse them.", repository)
    for name in names:
        try:
            return Path(hf_hub_download(repository, name, revision=revision))
        except Exception as error:
            # The hub also reports a failed connection as a kind of EntryNotFoundError.
            is_offline = isinstance(error, LocalEntryNotFoundError)
            if isinstance(error, EntryNotFoundError) and not is_offline:
                continue
            raise download_error(repository, error, _FETCH_ENCODER, gated) from error
    raise InputError(f"{repository} has no {' or '.join(names)}. Check the encoder's name.")


def hub_folder(repository: str, names: Sequence[str], revision: str) -> Path:
    """The folder with these files of a gated repository, and all of its Python modules."""
    cached = [cached_file(repository, [name], revision) for name in names]
    found = [path for path in cached if path is not None]
    if len(found) == len(names):
        return found[0].parent
    from huggingface_hub import snapshot_download

    log.info("Downloading the code and weights of %s; later runs reuse them.", repository)
    try:
        wanted = [*names, "*.py"]
        return Path(snapshot_download(repository, revision=revision, allow_patterns=wanted))
    except Exception as error:
        raise download_error(repository, error, _FETCH_ENCODER, is_gated=True) from error


def download_error(
    repository: str, error: Exception, fetch_command: str, is_gated: bool = False
) -> InputError:
    """Our error for any that `hf_hub_download` or `snapshot_download` raised.

    Args:
        repository: What was to be downloaded.
        error: The library's error.
        fetch_command: The command that downloads it ahead, for a node with no internet.
        is_gated: Whether the repository is known to be gated, even if the hub cannot be asked.
    """
    from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

    # The library reports most of the hub's refusals as a failed connection, with the true cause
    # chained to it.
    cause: BaseException = error
    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        cause = error.__cause__

    if isinstance(cause, HFValidationError):
        return InputError(f"'{repository}' is no address on the hub. Write OWNER/REPOSITORY.")
    explanation = _refusal_of_hub(cause) or _fault_of_disk(cause)
    if not explanation:
        access = f"{_GATED} " if is_gated else ""
        explanation = (
            f"The hub was not reached ({first_line(cause)}). {access}For a node with no internet, "
            f"run '{fetch_command}' on one that has it, with HF_HUB_CACHE set to a writable "
            "folder that both see."
        )
    return InputError(
        f"{repository} is not on this machine and could not be downloaded. {explanation}"
    )


def _refusal_of_hub(error: BaseException) -> str:
    """The cause and remedy if the hub answered with an error, and otherwise an empty string."""
    from huggingface_hub import errors

    if not isinstance(error, errors.HfHubHTTPError):
        return ""
    status = error.response.status_code
    answer = f"The hub answered {status}"
    if error.server_message:
        answer += f" ({error.server_message})"

    if isinstance(error, errors.GatedRepoError):
        remedy = _GATED
    elif isinstance(error, errors.RevisionNotFoundError):
        remedy = "The repository has no such branch, tag or commit. Check what follows the @."
    elif isinstance(error, errors.RepositoryNotFoundError):
        remedy = f"Check the repository's name. If it is private, {_LOG_IN}."
    elif isinstance(error, errors.DisabledRepoError):
        remedy = "The hub has disabled the repository. Ask its owner for the files."
    elif status == HTTPStatus.UNAUTHORIZED:
        remedy = f"Your token is wrong or has expired. Make a new one, then {_LOG_IN}."
    elif status == HTTPStatus.FORBIDDEN:
        remedy = (
            "Your token lacks permission. Use a token of the type 'Read', or let a fine-grained "
            "token read this repository or all public gated ones, in your settings at the hub."
        )
    elif status == HTTPStatus.TOO_MANY_REQUESTS:
        remedy = f"It limits downloads. Try again later, and for a higher limit {_LOG_IN}."
    else:
        remedy = "Try again later, and check HF_ENDPOINT if you have set it."
    return f"{answer}. {remedy}"


def _fault_of_disk(error: BaseException) -> str:
    """The cause and remedy if a local file was at fault, and otherwise an empty string."""
    from huggingface_hub import constants

    # The network's errors are OSErrors too, but the libraries raise them without a number.
    if not isinstance(error, OSError) or error.errno is None:
        return ""
    if str(error.filename) == constants.HF_TOKEN_PATH:
        return (
            f"The token in {error.filename} cannot be read ({error.strerror}). Each user needs an "
            "HF_HOME of their own, so unset it. To share weights, set HF_HUB_CACHE."
        )
    return (
        f"The cache in {constants.HF_HUB_CACHE} cannot be written ({error.strerror}). Set "
        "HF_HUB_CACHE to a writable folder that has room."
    )
