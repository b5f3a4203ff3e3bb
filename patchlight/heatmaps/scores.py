"""One slide's patch scores, and the file that every heatmap is made from."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from patchlight.errors import InputError
from patchlight.heatmaps.lesions import Findings, find_lesions
from patchlight.heatmaps.scored_tissue import ScoredTissue
from patchlight.tiling.absorbance import Mask
from patchlight.tiling.overview import Overview

FORMAT_VERSION = 2
_OPTIONAL = ("logits", "score", "weight", "evidence")


@dataclass(frozen=True)
class PatchScores:
    """A model's values for each patch of a slide, as far as the model has them.

    Attributes:
        inputs_digest: Identifies the features and choices behind the scores.
        summary: What a page says of the slide, as headings and their text.
        logits: (N, classes), whose softmax is the patch's probability.
        weight: (N,), how much the patch counts.
        evidence: (N, classes), which adds up to `slide_logits`.
        score: (N, classes), in place of `logits` where they would be no probability.
        background: The class that holds no lesion, if it is known.
        tissue_mask: The tissue as it was found before, so that every export measures alike.
    """

    slide: str
    model_id: str
    inputs_digest: str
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
    score: NDArray[np.float32] | None = None
    background: str | None = None
    tissue_mask: Mask | None = None

    @cached_property
    def tissue(self) -> ScoredTissue:
        if self.tissue_mask is None:
            return ScoredTissue.find(self.overview, self.coords, self.footprint_px)
        return ScoredTissue(self.tissue_mask, self.overview)

    @cached_property
    def findings(self) -> Findings | None:
        """Lesions of every class but the background. Only probabilities can give them."""
        if (probabilities := self.probabilities()) is None:
            return None
        names = [name for name in self.classes if name != self.background]
        by_class = {
            name: probabilities[:, self.classes.index(name)]
            for name in (names if self.background else [self.drawn_class])
        }
        return find_lesions(by_class, self.coords, self.footprint_px, self.tissue)

    def probabilities(self) -> NDArray[np.float64] | None:
        """Each patch's own probability of each class."""
        return None if self.logits is None else softmax(self.logits.astype(np.float64), axis=1)

    def measurements(self) -> dict[str, NDArray]:
        """Each value that the model has for a patch, under its exported name."""
        columns: dict[str, NDArray] = {}
        if (probabilities := self.probabilities()) is not None:
            columns |= {f"p_{name}": probabilities[:, i] for i, name in enumerate(self.classes)}
        if self.score is not None:
            columns |= {f"score_{name}": self.score[:, i] for i, name in enumerate(self.classes)}
        if self.weight is not None:
            columns["weight"] = self.weight
        if self.evidence is not None:
            columns |= {f"evidence_{c}": self.evidence[:, i] for i, c in enumerate(self.classes)}
        return columns

    def save(self, path: Path) -> None:
        jpeg, placement = self.overview.pack()
        with h5py.File(path, "w", locking=False) as file:
            file.attrs.update(
                # A reader of version 1 would pass over `score`, and draw something else.
                format_version=1 if self.score is None else FORMAT_VERSION,
                slide=self.slide,
                model_id=self.model_id,
                basis=self.inputs_digest,
                summary=json.dumps(self.summary),
                classes=list(self.classes),
                drawn_class=self.drawn_class,
                background=self.background or "",
                slide_logits=self.slide_logits,
                footprint_px=self.footprint_px,
            )
            file["coords"] = self.coords
            file["overview"] = jpeg
            file["overview"].attrs["placement"] = json.dumps(placement)
            file.create_dataset("tissue", data=self.tissue.mask, compression="gzip")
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
                    inputs_digest=attrs["basis"],
                    summary=json.loads(attrs["summary"]),
                    classes=tuple(attrs["classes"]),
                    drawn_class=attrs["drawn_class"],
                    slide_logits=attrs["slide_logits"],
                    coords=file["coords"][:],
                    footprint_px=int(attrs["footprint_px"]),
                    overview=Overview.unpack(overview[:], json.loads(overview.attrs["placement"])),
                    background=attrs.get("background") or None,
                    tissue_mask=file["tissue"][:] if "tissue" in file else None,
                    **{name: file[name][:] for name in _OPTIONAL if name in file},
                )
        except (OSError, KeyError) as error:
            raise InputError(
                f"{path} is missing or damaged. Run the command that made it again."
            ) from error


def stored_ids(path: Path) -> tuple[str, str] | None:
    """A scores file's `model_id` and `inputs_digest`, or None if it is missing or damaged."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            return file.attrs["model_id"], file.attrs["basis"]
    except (OSError, KeyError):
        return None
