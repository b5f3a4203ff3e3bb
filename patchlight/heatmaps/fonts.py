"""Fonts for the words in pictures, whatever their script."""

from functools import cache, lru_cache
from pathlib import Path

import matplotlib
from anyascii import anyascii
from matplotlib.ft2font import FT2Font
from PIL import ImageFont

USUAL_FONT = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))


@cache
def font(size_px: int, path: str = USUAL_FONT) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size_px)


def legible(text: str, size_px: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """The text in a font that has all its letters or, if the machine has none, in Latin letters."""
    if _letters(USUAL_FONT).issuperset(text):
        return text, font(size_px)
    if path := _font_with(frozenset(text)):
        return text, font(size_px, path)
    return "".join(c if c in _letters(USUAL_FONT) else anyascii(c) for c in text), font(size_px)


@lru_cache(256)
def _font_with(letters: frozenset[str]) -> str | None:
    from matplotlib.font_manager import fontManager  # Its first import searches the machine.

    upright = (font for font in fontManager.ttflist if font.style == "normal")
    # Matplotlib's last resort has a box for every letter.
    fonts = sorted(upright, key=lambda font: (font.weight != 400, font.fname))
    paths = [font.fname for font in fonts if "LastResort" not in font.fname]
    return next((path for path in paths if letters <= _letters(path)), None)


@cache
def _letters(path: str) -> frozenset[str]:
    return frozenset(map(chr, FT2Font(path).get_charmap()))
