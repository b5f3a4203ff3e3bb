"""What the pipeline sees of an encoder, whichever back end runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from patchlight.errors import SlideError
from patchlight.models.encoders.catalog import EncoderIdentity
from patchlight.models.encoders.stain import Restain

Patches = NDArray[np.uint8]
Features = NDArray[np.float32]
Stains = Sequence[Restain | None]
"""How each copy of a patch is restained. None leaves it as it is."""


class Encoder(ABC):
    identity: EncoderIdentity
    backend: str

    def encode(self, batches: Iterable[Patches], stains: Stains = (None,)) -> Iterator[Features]:
        """Yield the features of all patches in order, in batches of the back end's own size.

        With several `stains`, a patch's row has the features of each, one after the other.
        """
        for features in self._encode(batches, stains):
            if not np.isfinite(features).all():
                raise SlideError(
                    "The encoder gave non-finite features for a patch, even in full precision. "
                    "Check its weights, or use another --encoder."
                )
            yield features

    @abstractmethod
    def _encode(self, batches: Iterable[Patches], stains: Stains) -> Iterator[Features]: ...
