"""One slide's patch scores, and the file that every heatmap is made from."""

import json
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from patchlight.errors import InputError
from patchlight.tiling.overview import Overview

FORMAT_VERSION = 1
_OPTIONAL = ("logits", "weight", "evidence")


@dataclass(frozen=True)
class PatchScores:
    """`logits` and `evidence` are (N, classes) and `weight` is (N,), as far as a model has them.

    `basis` identifies the features and choices behind the scores. `summary` is what a page says of
    the slide, as headings and their text.
    """

    slide: str
    model_id: str
    basis: str
    classes: tuple[str, ...]
    drawn_class: str
    slide_logits: NDArray[np.float32]
    summary: dict[str, str]
    coords: NDArray[np.int64]
    footprint_px: int
    overview: Overview
    logits: NDArray[np.float32] | None = None
    weight: NDArray[np.float32] | None = None
    evidence: NDArray[np.float32] | None = None

    def probabilities(self) -> NDArray[np.float64] | None:
        """Each patch's own probability of each class."""
        return None if self.logits is None else softmax(self.logits.astype(np.float64), axis=1)

    def measurements(self) -> dict[str, NDArray]:
        """Each value that the model has for a patch, under its exported name."""
        columns: dict[str, NDArray] = {}
        if (probabilities := self.probabilities()) is not None:
            columns |= {f"p_{name}": probabilities[:, i] for i, name in enumerate(self.classes)}
        if self.weight is not None:
            columns["weight"] = self.weight
        if self.evidence is not None:
            columns |= {f"evidence_{c}": self.evidence[:, i] for i, c in enumerate(self.classes)}
        return columns

    def save(self, path: Path) -> None:
        jpeg, placement = self.overview.pack()
        with h5py.File(path, "w", locking=False) as file:
            file.attrs.update(
                format_version=FORMAT_VERSION,
                slide=self.slide,
                model_id=self.model_id,
                basis=self.basis,
                summary=json.dumps(self.summary),
                classes=list(self.classes),
                drawn_class=self.drawn_class,
                slide_logits=self.slide_logits,
                footprint_px=self.footprint_px,
            )
            file["coords"] = self.coords
            file["overview"] = jpeg
            file["overview"].attrs["placement"] = json.dumps(placement)
            for name in _OPTIONAL:
                if getattr(self, name) is not None:
                    file[name] = getattr(self, name)

    @classmethod
    def load(cls, path: Path) -> "PatchScores":
        try:
            with h5py.File(path, "r", locking=False) as file:
                attrs, overview = file.attrs, file["overview"]
                if attrs["format_version"] > FORMAT_VERSION:
                    raise InputError(f"{path} is from a newer patchlight. Upgrade patchlight.")
                return cls(
                    slide=attrs["slide"],
                    model_id=attrs["model_id"],
                    basis=attrs["basis"],
                    summary=json.loads(attrs["summary"]),
                    classes=tuple(attrs["classes"]),
                    drawn_class=attrs["drawn_class"],
                    slide_logits=attrs["slide_logits"],
                    coords=file["coords"][:],
                    footprint_px=int(attrs["footprint_px"]),
                    overview=Overview.unpack(overview[:], json.loads(overview.attrs["placement"])),
                    **{name: file[name][:] for name in _OPTIONAL if name in file},
                )
        except (OSError, KeyError) as error:
            raise InputError(
                f"{path} is missing or damaged. Run the command that made it again."
            ) from error


def stored_ids(path: Path) -> tuple[str, str] | None:
    """A scores file's `model_id` and `basis`, or None if it is missing or damaged."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            return file.attrs["model_id"], file.attrs["basis"]
    except (OSError, KeyError):
        return None
