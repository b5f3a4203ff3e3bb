"""One slide's patch scores, and the file that every heatmap is made from."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp, softmax

from patchlight.errors import InputError
from patchlight.heatmaps.lesions import Findings, ScoredTissue, find_lesions
from patchlight.heatmaps.summary import FalseAlarms, Scale, Summary
from patchlight.tiling.glass import Mask
from patchlight.tiling.overview import Overview

FORMAT_VERSION = 3
_OPTIONAL = ("logits", "score", "weight", "evidence")


@dataclass(frozen=True)
class PatchScores:
    """A model's values for each patch of a slide, as far as the model has them.

    Attributes:
        inputs_digest: Identifies the features and choices behind the scores.
        logits: (N, classes), whose softmax is the patch's probability.
        weight: (N,), how much the patch counts.
        evidence: (N, classes), which adds up to `slide_logits`.
        score: (N, classes), in place of `logits` where they would be no probability.
        background: The class that holds no lesion, if it is known.
        scale: What the outputs mean, unless they are the logits of classes.
        tissue_mask: The tissue as it was found before, so that every export measures alike.
        counted_mask: The part of that which has an area, unless all of it has.
        false_alarms: What the model finds in background slides, if that was measured.
    """

    slide: str
    model_id: str
    inputs_digest: str
    classes: tuple[str, ...]
    drawn_class: str
    slide_logits: NDArray[np.float32]
    summary: Summary
    coords: NDArray[np.int64]
    footprint_px: int
    overview: Overview
    logits: NDArray[np.float32] | None = None
    weight: NDArray[np.float32] | None = None
    evidence: NDArray[np.float32] | None = None
    score: NDArray[np.float32] | None = None
    background: str | None = None
    tissue_mask: Mask | None = None
    scale: Scale | None = None
    counted_mask: Mask | None = None
    false_alarms: FalseAlarms | None = None

    @property
    def has_map(self) -> bool:
        return any(getattr(self, name) is not None for name in _OPTIONAL)

    @cached_property
    def tissue(self) -> ScoredTissue:
        if self.tissue_mask is None:
            return ScoredTissue.find(self.overview, self.coords, self.footprint_px)
        return ScoredTissue(self.tissue_mask, self.overview, self.counted_mask)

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
        return find_lesions(
            by_class, self.coords, self.footprint_px, self.tissue, self.false_alarms
        )

    def probabilities(self) -> NDArray[np.float64] | None:
        """Each patch's own probability of each class."""
        return None if self.logits is None else softmax(self.logits.astype(np.float64), axis=1)

    def slide_values(self) -> dict[str, str]:
        """What each output says of the whole slide, the drawn one and then the highest first."""
        if self.scale:
            texts, ranks = list(self.scale.slide_values), np.zeros_like(self.slide_logits)
        else:
            texts, ranks = [f"{p:.2f}" for p in softmax(self.slide_logits)], -self.slide_logits
        order = np.lexsort((ranks, np.array(self.classes) != self.drawn_class))
        return {self.classes[index]: texts[index] for index in order}

    def signed_evidence(self, index: int) -> NDArray:
        """Each patch's own evidence on an output: how far it speaks for it, times its weight.

        The stored evidence also holds shares of what is the whole slide's, such as the offset of
        its calibration. By that, a patch that looks like tumour could seem to speak against it.
        """
        assert self.evidence is not None
        weights = shares(self.weight, len(self.coords))
        if self.scale:
            return (self.evidence[:, index] - self.scale.neutral[index] * weights) / self.scale.unit
        if self.logits is not None:
            return weights * self.log_odds(index)
        return self.evidence[:, index] if self.score is None else weights * self.score[:, index]

    def log_odds(self, index: int) -> NDArray[np.float64]:
        """Of each patch's probability of a class."""
        assert self.logits is not None
        logits = self.logits.astype(np.float64)
        return logits[:, index] - logsumexp(np.delete(logits, index, axis=1), axis=1)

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

    def table(self) -> dict[str, NDArray]:
        """The measurements, after each patch's place and side."""
        x, y = self.coords.T
        return {
            "x": x,
            "y": y,
            "footprint_px": np.full(len(x), self.footprint_px),
            **self.measurements(),
        }

    def save(self, path: Path) -> None:
        jpeg, placement = self.overview.pack()
        with h5py.File(path, "w", locking=False) as file:
            file.attrs.update(
                format_version=2 if self.logits is None else FORMAT_VERSION,
                slide=self.slide,
                model_id=self.model_id,
                basis=self.inputs_digest,
                summary=self.summary.packed(),
                classes=list(self.classes),
                drawn_class=self.drawn_class,
                background=self.background or "",
                slide_logits=self.slide_logits,
                footprint_px=self.footprint_px,
            )
            for name in ("scale", "false_alarms"):
                if record := getattr(self, name):
                    file.attrs[name] = json.dumps(asdict(record))
            if self.tissue.counted is not None:
                file.create_dataset("counted", data=self.tissue.counted, compression=1)
            file["coords"] = self.coords
            file["overview"] = jpeg
            file["overview"].attrs["placement"] = json.dumps(placement)
            file.create_dataset("tissue", data=self.tissue.mask, compression=1)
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
                    summary=Summary.unpack(attrs["summary"]),
                    classes=tuple(attrs["classes"]),
                    drawn_class=attrs["drawn_class"],
                    slide_logits=attrs["slide_logits"],
                    coords=file["coords"][:],
                    footprint_px=int(attrs["footprint_px"]),
                    overview=Overview.unpack(overview[:], json.loads(overview.attrs["placement"])),
                    background=attrs.get("background") or None,
                    tissue_mask=file["tissue"][:] if "tissue" in file else None,
                    scale=Scale(**json.loads(attrs["scale"])) if "scale" in attrs else None,
                    counted_mask=file["counted"][:] if "counted" in file else None,
                    false_alarms=FalseAlarms(**json.loads(attrs["false_alarms"]))
                    if "false_alarms" in attrs
                    else None,
                    **{name: file[name][:] for name in _OPTIONAL if name in file},
                )
        except (OSError, KeyError) as error:
            raise InputError(
                f"{path} is missing or damaged. Run the command that made it again."
            ) from error


def shares(weights: NDArray | None, patches: int) -> NDArray[np.float64]:
    """Each patch's share of a value that belongs to the whole slide."""
    parts = np.ones(patches) if weights is None else weights.astype(np.float64) + 1e-30
    return parts / parts.sum()


def stored_ids(path: Path) -> tuple[str, str] | None:
    """A scores file's `model_id` and `inputs_digest`, or None if it is missing or damaged."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            return file.attrs["model_id"], file.attrs["basis"]
    except (OSError, KeyError):
        return None


def stored_overview(path: Path) -> bytes:
    """The JPEG file in a scores file."""
    with h5py.File(path, "r", locking=False) as file:
        return file["overview"][:].tobytes()
