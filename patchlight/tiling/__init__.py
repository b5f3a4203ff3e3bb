"""A slide file in; its tissue mask, patch grid and uint8 patches out."""

from typing import TYPE_CHECKING

from patchlight.lazy import lazy_exports

if TYPE_CHECKING:
    from patchlight.tiling.grid import Grid
    from patchlight.tiling.slide import Slide

__all__ = ["Grid", "Slide"]
__getattr__ = lazy_exports(__name__, {"grid": ("Grid",), "slide": ("Slide",)})
