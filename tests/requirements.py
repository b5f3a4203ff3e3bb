import os

import pytest


def require(is_there, reason):
    """Skip on a user's machine. CI sets PATCHLIGHT_NO_SKIPS, and there it is a failure."""
    if not is_there:
        (pytest.fail if os.environ.get("PATCHLIGHT_NO_SKIPS") else pytest.skip)(reason)
