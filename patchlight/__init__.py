"""From H&E whole-slide images to slide predictions and patch heatmaps.

Each function mirrors the command of its name, and takes that command's options as keywords.
"""

import lazy_loader

from patchlight.release import VERSION as __version__  # noqa: F401

# The names are in __init__.pyi. Each is imported on first use, so that `--help` loads no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
