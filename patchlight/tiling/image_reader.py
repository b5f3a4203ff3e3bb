"""PNG and JPEG pictures, which have no tiles and are decoded whole."""

import threading
from pathlib import Path

from PIL import ImageFile

from patchlight.errors import SlideError
from patchlight.tiling.reader import WHITE, Box, Header, Level, Pixels, Reader, Tiles, flatten
from patchlight.tiling.scale import tiff_scale

LARGEST_WHOLE_IMAGE_PX = 500_000_000
_INCH = 2


def check_fits_in_memory(width_px: int, height_px: int) -> None:
    if width_px * height_px > LARGEST_WHOLE_IMAGE_PX:
        raise SlideError(
            f"The image stores {width_px} by {height_px} pixels in one piece; the limit is "
            f"{LARGEST_WHOLE_IMAGE_PX // 10**6} megapixels. Convert it to a tiled TIFF, such as "
            "with 'vips tiffsave IN OUT.tif --tile --pyramid --compression jpeg'."
        )


class ImageReader(Reader):
    """A picture, opened by its own decoder: `Image.open` has a size limit too low for slides."""

    def __init__(self, decoder: type[ImageFile.ImageFile], path: Path) -> None:
        self._image = decoder(path)
        self._pixels: Pixels | None = None
        self._lock = threading.Lock()
        dots_per_inch = self._image.info.get("dpi", (0, 0))
        self.header = Header(
            format=str(self._image.format).lower(),
            levels=(Level(*self._image.size, 1.0),),
            bounds=Box(0, 0, *self._image.size),
            scales=tiff_scale(float(dots_per_inch[0]), float(dots_per_inch[1]), _INCH),
            icc_profile=self._image.info.get("icc_profile"),
        )
        try:
            check_fits_in_memory(*self._image.size)
            if self._image.mode.startswith(("I", "F")):
                raise SlideError("The image is 16-bit grey. Export it as an 8-bit RGB image.")
        except SlideError:
            self.close()
            raise

    def tiles(self, level: int, reduction: int) -> Tiles:
        return Tiles(self.header.levels[0], *self._image.size, self._whole)

    def close(self) -> None:
        self._image.close()
        self._pixels = None

    def _whole(self, column: int, row: int) -> Pixels:
        with self._lock:
            if self._pixels is None:
                self._pixels = flatten(self._image, WHITE)
            return self._pixels
