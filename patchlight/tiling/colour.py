"""Converting a scanner's colours to sRGB by its ICC profile."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageCms

from patchlight.errors import SlideError
from patchlight.tiling.reader import Pixels


def srgb_converter(profile: bytes | None) -> Callable[[Pixels], Pixels] | None:
    if profile is None:
        return None
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(source))
        # Without its one-pixel cache, a transform can be shared between threads.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent, ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError) as error:
        raise SlideError(
            f"The slide's colour profile cannot be used ({error}). Use --colour as-scanned."
        ) from error
    return lambda pixels: np.asarray(transform.apply(Image.fromarray(pixels)))
