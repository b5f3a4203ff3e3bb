"""Multiple-instance models and their trainer. They work on bags, and never see slides or tables."""

import lazy_loader

# The names are in __init__.pyi. Each is imported on first use, so that `--help` loads no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
