"""Every error that patchlight raises on purpose. Each message gives a cause and a remedy."""

import errno
import os
import re


class PatchlightError(Exception):
    """Base class of patchlight's errors."""


class InputError(PatchlightError):
    """The request cannot be carried out as given: a bad setting, table, model or folder."""


class SlideError(PatchlightError):
    """One slide cannot be used. In a batch, the other slides are still processed."""


class ScaleError(SlideError):
    """A slide states no scale, or one that cannot be true."""


class StoppedError(PatchlightError):
    """Work began and cannot continue. Finished work is kept."""


def first_line(error: BaseException) -> str:
    """The first line of a library's error, or else its type, to quote in one of our messages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def disk_problem(error: BaseException) -> str | None:
    """A message for the user, if the error is the file system's rather than a fault in the code."""
    # HDF5 puts the system's error in its text, and raises one of several types.
    in_text = re.search(r"errno = (\d+)", str(error))
    number = int(in_text[1]) if in_text else getattr(error, "errno", None)
    if not isinstance(number, int):
        return None
    is_full = number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    remedy = "Make room" if is_full else "Check the disk and its permissions"
    name = getattr(error, "filename", None)
    place = f" in {os.path.dirname(name) or '.'}" if isinstance(name, str) else ""  # noqa: PTH120
    return (
        f"A file{place} cannot be written or read: {os.strerror(number)}. {remedy}, then run the "
        "command again; finished work is kept."
    )
