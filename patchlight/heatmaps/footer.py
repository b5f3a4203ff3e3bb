"""The strip under a picture of a slide: a caption, a key and a scale bar."""

import math
import textwrap
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

from anyascii import anyascii
from PIL import Image, ImageDraw, ImageFont

from patchlight.tiling.reader import Colour

NARROWEST_PX = 700
_TEXT = (25, 25, 25)
_CAUTION = (170, 30, 0)
# The layout of the footer, in lines. The key and the scale bar lie in a band under the caption.
_SPACING = 1.4
_BAR_ROW = 1.4
_TICK_ROW = 2.6
_BAND_ROWS = 4.2


@cache
def usual_font_path() -> str:
    import matplotlib  # A command that draws nothing should not wait for this import.

    return str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))


@cache
def font(size_px: int, path: str | None = None) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path or usual_font_path(), size_px)


def legible(text: str, size_px: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """The text in a font that has all its letters or, if the machine has none, in Latin letters."""
    usual_letters = _letters(usual_font_path())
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
    from matplotlib.ft2font import FT2Font

    return frozenset(map(chr, FT2Font(path).get_charmap()))


# Most of a footer's lines are the same for every slide.
@lru_cache(256)
def _length_px(text: str, size_px: int) -> float:
    spelt, font = legible(text, size_px)
    return font.getlength(spelt)


@lru_cache(256)
def _lettering(text: str, size_px: int, anchor: str) -> tuple[Image.Image, int, int]:
    """A line of text as a mask, and the x and y of its top-left corner from the anchor."""
    spelt, font = legible(text, size_px)
    left, top, right, bottom = map(round, font.getbbox(spelt, anchor=anchor))
    mask = Image.new("L", (right - left, bottom - top))
    ImageDraw.Draw(mask).text((-left, -top), spelt, 255, font, anchor)
    return mask, left, top


class Footer:
    """A white canvas to go below a picture, which is unscaled and at the left.

    The canvas is at least as wide as the picture. It grows with the text, which is wrapped and
    never cut.
    """

    def __init__(
        self,
        picture_width_px: int,
        mpp: float,
        caption: str,
        notes: Sequence[str] = (),
        cautions: Sequence[str] = (),
    ) -> None:
        width = max(picture_width_px, NARROWEST_PX)
        self._line = width // 60 + 3
        self._room_px = width - 2 * self._line
        captions = self._wrapped(caption)
        remarks = [(line, _TEXT) for text in notes for line in self._wrapped(text)]
        remarks += [(line, _CAUTION) for text in cautions for line in self._wrapped(text)]
        # Rows count from the top of the band.
        self._top = round((0.5 + _SPACING * len(captions)) * self._line)
        height = self._y(_BAND_ROWS + _SPACING * len(remarks) + 0.2)
        self.canvas = Image.new("RGB", (width, height), "white")
        self._draw = ImageDraw.Draw(self.canvas)
        for index, line in enumerate(captions, -len(captions)):
            self._text(self._line, _SPACING * index, line)
        for index, (line, colour) in enumerate(remarks):
            self._text(self._line, _BAND_ROWS + _SPACING * index, line, fill=colour)
        if not math.isnan(mpp):
            self._scale_bar(mpp)

    def colour_bar(self, title: str, strip: Image.Image, ticks: tuple[str, ...]) -> None:
        length = self._bar_px
        self._text(self._line, 0, title, most_px=self._room_px)
        self.canvas.paste(strip.resize((length, self._line)), (self._line, self._y(_BAR_ROW)))
        first, *middle, last = ticks
        most_px = 0.46 * length
        self._text(self._line, _TICK_ROW, first, anchor="la", most_px=most_px)
        for index, tick in enumerate(middle, 1):
            x = self._line + length * index // (len(ticks) - 1)
            self._text(x, _TICK_ROW, tick, anchor="ma")
        self._text(self._line + length, _TICK_ROW, last, anchor="ra", most_px=most_px)

    def swatch(self, name: str, pattern: Image.Image) -> None:
        """Explain a pattern, beside the colour bar. The pattern is cropped, and not scaled."""
        left = 4 * self._line + self._bar_px
        width = 5 * self._line
        self.canvas.paste(pattern.crop((0, 0, width, self._line)), (left, self._y(_BAR_ROW)))
        self._text(left + width // 2, _TICK_ROW, name, anchor="ma")

    def key(self, entries: dict[str, Colour]) -> None:
        for index, (name, colour) in enumerate(entries.items()):
            row = 1.3 * index
            box = (self._line, self._y(row + 0.1), 2 * self._line, self._y(row + 1.1))
            self._draw.rectangle(box, outline=colour, width=max(2, self._line // 6))
            self._text(round(2.6 * self._line), row, name)

    @property
    def _bar_px(self) -> int:
        return self.canvas.width * 2 // 5

    def _scale_bar(self, mpp: float) -> None:
        longest_um = self.canvas.width / 4 * mpp
        power = 10 ** math.floor(math.log10(longest_um))
        length_um = max(step * power for step in (1, 2, 5) if step * power <= longest_um)
        right = self.canvas.width - self._line
        length = round(length_um / mpp)
        box = (right - length, self._y(_BAR_ROW + 0.5), right - 1, self._y(_BAR_ROW + 0.9))
        self._draw.rectangle(box, fill=_TEXT)
        label = f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"
        self._text(right - length // 2, _TICK_ROW, label, anchor="ma")

    def _wrapped(self, text: str) -> list[str]:
        """The text in lines that fit. A name that is longer than a line is broken."""
        if not text.strip():
            return []
        length_px = max(_length_px(text, self._line), 1)
        likely_letters = math.floor(len(text) * self._room_px / length_px)
        for letters in range(likely_letters, 1, -1):
            lines = textwrap.wrap(text, letters)
            if all(_length_px(line, self._line) <= self._room_px for line in lines):
                return lines
        return textwrap.wrap(text, 1)

    def _text(
        self,
        x: int,
        row: float,
        text: str,
        anchor: str = "la",
        fill: Colour = _TEXT,
        most_px: float = math.inf,
    ) -> None:
        """Write one line, in smaller letters if it would be longer than `most_px`."""
        text = " ".join(text.split())
        size_px = self._line
        length_px = _length_px(text, size_px)
        if length_px > most_px:
            size_px = max(1, math.floor(size_px * most_px / length_px))
        mask, left, top = _lettering(text, size_px, anchor)
        self._draw.bitmap((x + left, self._y(row) + top), mask, fill)

    def _y(self, row: float) -> int:
        return self._top + round(row * self._line)
