"""The strip under a picture of a slide: a caption, a key and a scale bar."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
from anyascii import anyascii
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

from patchlight.tiling.reader import Colour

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


NARROWEST_PX = 700
_TEXT = (25, 25, 25)
_CAUTION = (170, 30, 0)


class Footer:
    """A picture, unscaled at the top left of a canvas, with room to write below it."""

    def __init__(
        self,
        picture: Image.Image,
        mpp: float,
        caption: str,
        notes: Sequence[str] = (),
        cautions: Sequence[str] = (),
    ) -> None:
        width = max(picture.width, NARROWEST_PX)
        self._line = width // 60 + 3
        self._top = picture.height + self._line // 2
        remarks = [(text, _TEXT) for text in notes if text] + [
            (text, _CAUTION) for text in cautions
        ]
        self.canvas = Image.new("RGB", (width, self._y(5.9 + 1.5 * len(remarks))), "white")
        self.canvas.paste(picture)
        self._draw = ImageDraw.Draw(self.canvas)
        self._text(self._line, 0, self._shortened(caption, width - 2 * self._line))
        for row, (text, fill) in enumerate(remarks):
            shown = self._shortened(text, width - 2 * self._line)
            self._text(self._line, 5.8 + 1.5 * row, shown, fill=fill)
        if not math.isnan(mpp):
            self._scale_bar(mpp)

    def colour_bar(self, title: str, strip: Image.Image, ticks: tuple[str, ...]) -> None:
        length = self.canvas.width * 2 // 5
        self._text(self._line, 1.6, self._shortened(title, length * 3 // 2))
        self.canvas.paste(strip.resize((length, self._line)), (self._line, self._y(3)))
        for index, tick in enumerate(ticks):
            anchor = "la" if index == 0 else "ra" if index == len(ticks) - 1 else "ma"
            self._text(self._line + length * index // (len(ticks) - 1), 4.2, tick, anchor)

    def key(self, entries: dict[str, Colour]) -> None:
        for index, (name, colour) in enumerate(entries.items()):
            row = 1.6 + 1.3 * index
            box = (self._line, self._y(row + 0.1), 2 * self._line, self._y(row + 1.1))
            self._draw.rectangle(box, outline=colour, width=max(2, self._line // 6))
            self._text(round(2.6 * self._line), row, name)

    def _scale_bar(self, mpp: float) -> None:
        longest_um = self.canvas.width / 4 * mpp
        power = 10 ** math.floor(math.log10(longest_um))
        length_um = max(step * power for step in (1, 2, 5) if step * power <= longest_um)
        right, length = self.canvas.width - self._line, round(length_um / mpp)
        self._draw.rectangle((right - length, self._y(3.5), right - 1, self._y(3.9)), fill=_TEXT)
        label = f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"
        self._text(right - length // 2, 4.2, label, "ma")

    def _shortened(self, text: str, room_px: int) -> str:
        """The text cut to fit, from the middle: names often differ at their ends."""
        text = shown = " ".join(text.split())
        for keep in range(len(text) // 2, 0, -1):
            spelt, font = legible(shown, self._line)
            if font.getlength(spelt) <= room_px:
                break
            shown = f"{text[:keep]}…{text[-keep:]}"
        return shown

    def _text(
        self, x: int, row: float, text: str, anchor: str = "la", fill: Colour = _TEXT
    ) -> None:
        spelt, font = legible(text, self._line)
        self._draw.text((x, self._y(row)), spelt, fill, font, anchor)

    def _y(self, row: float) -> int:
        return self._top + round(row * self._line)
