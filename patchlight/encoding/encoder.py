"""The interface of a patch encoder, whichever back end runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from patchlight.encoding.catalog import EncoderIdentity
from patchlight.encoding.stain import Restain
from patchlight.errors import InputError, PatchlightError, SlideError, StoppedError

Patches = NDArray[np.uint8]
Features = NDArray[np.float32]
# How each copy of a patch is restained. None leaves that copy as it is.
Stains = Sequence[Restain | None]
Precision = Literal["auto", "float32", "float16", "bfloat16", "int8"]

# A faster way to compute features is used only if each patch keeps this cosine to the reference.
LEAST_COSINE = 0.999


class Encoder(ABC):
    """A frozen network on a device.

    Attributes:
        identity: All that decides which features it gives.
        backend: The library, precision and device, in words for messages.
        precision: The number type in which it computes.
        batch_size: How many patches it encodes at once.
        faster: The precisions that would be faster on this machine, the fastest first.
    """

    identity: EncoderIdentity
    backend: str
    precision: str
    batch_size: int
    faster: tuple[str, ...] = ()

    def try_batch(self, size_px: int) -> None:
        """Encode a trial batch, so that a faulty device fails before any slide is blamed."""
        try:
            list(self.encode([trial_patches(self.batch_size, size_px)]))
        except SlideError as error:
            raise InputError(str(error)) from error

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

    @contextmanager
    def _stopping_on_errors(self) -> Iterator[None]:
        """Stop the job on an error in the network, since no slide is at fault for that."""
        try:
            yield
        except PatchlightError:
            raise
        except Exception as error:
            raise encoder_failure(self.backend, error) from error


def encoder_failure(backend: str, error: Exception) -> StoppedError:
    cause = " ".join(str(error).split())[:600]
    return StoppedError(
        f"The encoder failed ({backend}). {type(error).__name__}: {cause}\nNo slide is at fault. "
        "Run 'patchlight doctor' on this node, or run the command again on another."
    )


def trial_patches(count: int, size_px: int) -> Patches:
    """Patches of random pixels, the same in every call."""
    return np.random.default_rng(0).integers(0, 256, (count, size_px, size_px, 3), dtype=np.uint8)


def cosines(features: Features, reference: Features) -> Features:
    """The cosine between each patch's features and its reference. It is 1 if both are all zero."""
    products = (features * reference).sum(axis=1)
    lengths = np.linalg.norm(features, axis=1) * np.linalg.norm(reference, axis=1)
    are_equal = (features == reference).all(axis=1).astype(np.float32)
    return np.divide(products, lengths, out=are_equal, where=lengths != 0)


def are_alike(features: Features, reference: Features) -> bool:
    return bool((cosines(features, reference) >= LEAST_COSINE).all())
