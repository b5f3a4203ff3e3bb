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
NARROWEST_PX = 700
_TEXT = (25, 25, 25)
_CAUTION = (170, 30, 0)
# The layout of the footer, in lines from its top.
_TITLE_ROW = 1.6
_BAR_ROW = 3
_TICK_ROW = 4.2
_REMARK_ROW = 5.8
_REMARK_SPACING = 1.5


@cache
def font(size_px: int, path: str = USUAL_FONT) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size_px)


def legible(text: str, size_px: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """The text in a font that has all its letters or, if the machine has none, in Latin letters."""
    usual_letters = _letters(USUAL_FONT)
    if usual_letters.issuperset(text):
        return text, font(size_px)
    path = _font_with(frozenset(text))
    if path:
        return text, font(size_px, path)
    latin = "".join(letter if letter in usual_letters else anyascii(letter) for letter in text)
    return latin, font(size_px)


@lru_cache(256)
def _font_with(letters: frozenset[str]) -> str | None:
    """The path of an upright font on this machine that has these letters, regular if possible."""
    from matplotlib.font_manager import fontManager  # Its first import searches the machine.

    upright = [entry for entry in fontManager.ttflist if entry.style == "normal"]
    for entry in sorted(upright, key=lambda entry: (entry.weight != 400, entry.fname)):
        # Matplotlib's last resort has a box for every letter.
        if "LastResort" not in entry.fname and letters <= _letters(entry.fname):
            return entry.fname
    return None


@cache
def _letters(path: str) -> frozenset[str]:
    return frozenset(map(chr, FT2Font(path).get_charmap()))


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
        remarks = [(text, _TEXT) for text in notes if text]
        remarks += [(text, _CAUTION) for text in cautions]
        height = self._y(5.9 + _REMARK_SPACING * len(remarks))
        self.canvas = Image.new("RGB", (width, height), "white")
        self.canvas.paste(picture)
        self._draw = ImageDraw.Draw(self.canvas)
        room_px = width - 2 * self._line
        self._text(self._line, 0, self._shortened(caption, room_px))
        for index, (text, colour) in enumerate(remarks):
            row = _REMARK_ROW + _REMARK_SPACING * index
            self._text(self._line, row, self._shortened(text, room_px), fill=colour)
        if not math.isnan(mpp):
            self._scale_bar(mpp)

    def colour_bar(self, title: str, strip: Image.Image, ticks: tuple[str, ...]) -> None:
        length = self.canvas.width * 2 // 5
        self._text(self._line, _TITLE_ROW, self._shortened(title, length * 3 // 2))
        self.canvas.paste(strip.resize((length, self._line)), (self._line, self._y(_BAR_ROW)))
        first, *middle, last = ticks
        self._text(self._line, _TICK_ROW, first, anchor="la")
        for index, tick in enumerate(middle, 1):
            x = self._line + length * index // (len(ticks) - 1)
            self._text(x, _TICK_ROW, tick, anchor="ma")
        self._text(self._line + length, _TICK_ROW, last, anchor="ra")

    def key(self, entries: dict[str, Colour]) -> None:
        for index, (name, colour) in enumerate(entries.items()):
            row = _TITLE_ROW + 1.3 * index
            box = (self._line, self._y(row + 0.1), 2 * self._line, self._y(row + 1.1))
            self._draw.rectangle(box, outline=colour, width=max(2, self._line // 6))
            self._text(round(2.6 * self._line), row, name)

    def _scale_bar(self, mpp: float) -> None:
        longest_um = self.canvas.width / 4 * mpp
        power = 10 ** math.floor(math.log10(longest_um))
        length_um = max(step * power for step in (1, 2, 5) if step * power <= longest_um)
        right = self.canvas.width - self._line
        length = round(length_um / mpp)
        self._draw.rectangle((right - length, self._y(3.5), right - 1, self._y(3.9)), fill=_TEXT)
        label = f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"
        self._text(right - length // 2, _TICK_ROW, label, anchor="ma")

    def _shortened(self, text: str, room_px: int) -> str:
        """The text with its middle cut out until it fits. Names often differ at their ends."""
        text = " ".join(text.split())
        shown = text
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
