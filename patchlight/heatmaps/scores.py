"""One slide's patch scores, and the file that every heatmap is made from."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import h5py
import numpy as np
import scipy.special
from isal import isal_zlib
from numpy.typing import NDArray

from patchlight.errors import InputError
from patchlight.hdf5 import open_hdf5
from patchlight.heatmaps.averaged import Cells
from patchlight.heatmaps.lesions import Findings, LesionRule, find_lesions
from patchlight.heatmaps.raster import mask_within
from patchlight.heatmaps.records import FalseAlarms, Scale, Summary
from patchlight.heatmaps.scored_tissue import ScoredTissue
from patchlight.tiling.glass import Mask
from patchlight.tiling.overview import Overview, Window

FORMAT_VERSION = 4
# The arrays with a value for each patch, of which a model may have any.
_PATCH_ARRAYS = ("logits", "score", "weight", "attention_logit", "evidence")


@dataclass(frozen=True)
class PatchScores:
    """A model's values for each patch of a slide, as far as the model has them.

    Attributes:
        inputs_digest: Identifies the features and choices behind the scores.
        logits: (N, classes), whose softmax is the patch's probability.
        weight: (N,), how much the patch counts.
        attention_logit: (N,), an attention model's weight before the softmax. Unlike the weight,
            it does not depend on the slide's other patches, so it can be ranked across slides.
        evidence: (N, classes), which adds up to `slide_logits`.
        score: (N, classes), in place of `logits` where they would be no probability.
        background: The class that holds no lesion, if it is known.
        scale: What the outputs mean, unless they are the logits of classes.
        tissue_mask: The tissue as it was found before, so that every export measures alike.
        counted_mask: The part of `tissue_mask` that counts towards areas, unless all of it does.
        false_alarms: What the model finds in background slides, if that was measured.
        ink_mask: The ink as it was found before.
        is_tiled_otherwise: Whether the slide was tiled unlike those background slides.
        is_of_format_3: Whether the scores were stored in format 3 or before, and so keep the
            findings that they had.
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
    attention_logit: NDArray[np.float32] | None = None
    ink_mask: Mask | None = None
    is_tiled_otherwise: bool = False
    is_of_format_3: bool = False

    @property
    def has_map(self) -> bool:
        return any(getattr(self, name) is not None for name in _PATCH_ARRAYS)

    @cached_property
    def tissue(self) -> ScoredTissue:
        if self.tissue_mask is None:
            return ScoredTissue.find(self.overview, self.coords, self.footprint_px)
        return ScoredTissue(self.tissue_mask, self.overview, self.counted_mask, self.ink_mask)

    @cached_property
    def unscored(self) -> Mask:
        """The tissue that no patch covers, and the ink, as a mask of the overview's shape."""
        return self.tissue.unscored(self.coords, self.footprint_px)

    def unscored_within(self, window: Window) -> Mask:
        return mask_within(self.unscored, self.overview, window)

    @cached_property
    def cells(self) -> Cells:
        """The cells of the map, over which overlapping patches are averaged."""
        if self.is_of_format_3:
            return Cells(self.coords, self.footprint_px)
        return Cells.of(self.coords, self.footprint_px)

    @cached_property
    def findings(self) -> Findings | None:
        """The findings of every class but the background. They need patch probabilities."""
        probabilities = self.probabilities()
        if probabilities is None:
            return None
        if self.background:
            names = [name for name in self.classes if name != self.background]
        else:
            names = [self.drawn_class]
        by_class = {name: probabilities[:, self.classes.index(name)] for name in names}
        return find_lesions(by_class, self.cells, self.tissue, self._lesion_rule(names))

    @property
    def predicted_class(self) -> str:
        return self.summary.prediction or self.classes[self.slide_logits.argmax()]

    def _lesion_rule(self, lesion_classes: list[str]) -> LesionRule:
        if self.is_of_format_3:  # Their folder's tables and reviews know the findings by this rule.
            return LesionRule(self.false_alarms, has_prediction=False, extrapolates=True)
        name = self.summary.prediction
        rule = LesionRule(
            self.false_alarms, has_prediction=bool(name), is_tiled_otherwise=self.is_tiled_otherwise
        )
        if name not in lesion_classes:
            return rule
        weights = shares(self.weight, len(self.coords))
        return replace(
            rule,
            predicted=name,
            evidence=weights * self.log_odds(self.classes.index(name)),
            is_map_trusted=not self.summary.has_bad_map,
            explains_little=self.summary.map_explains_little,
        )

    def probabilities(self) -> NDArray[np.float64] | None:
        """Each patch's own probability of each class."""
        return self._probabilities

    @cached_property
    def _probabilities(self) -> NDArray[np.float64] | None:
        if self.logits is None:
            return None
        # NumPy sums over a few classes far sooner if each class's values lie together.
        return scipy.special.softmax(self.logits.astype(np.float64, order="F"), axis=1)

    def slide_values(self) -> dict[str, str]:
        """Each output's value for the slide as text: the drawn one, then the likeliest classes."""
        if self.scale:
            texts = list(self.scale.slide_values)
            ranks = np.zeros_like(self.slide_logits)
        else:
            texts = [f"{p:.2f}" for p in scipy.special.softmax(self.slide_logits)]
            ranks = -self.slide_logits
        is_not_drawn = np.array(self.classes) != self.drawn_class
        return {self.classes[index]: texts[index] for index in np.lexsort((ranks, is_not_drawn))}

    def signed_evidence(self, index: int) -> NDArray:
        """Each patch's own evidence for an output: its log-odds or score, times its weight.

        The stored evidence also includes a share of slide-level terms, such as the calibration's
        offset. With those, a patch that looks like tumour could seem to count against tumour.
        """
        assert self.evidence is not None
        weights = shares(self.weight, len(self.coords))
        if self.scale:
            return (self.evidence[:, index] - self.scale.neutral[index] * weights) / self.scale.unit
        if self.logits is not None:
            return weights * self.log_odds(index)
        if self.score is not None:
            return weights * self.score[:, index]
        return self.evidence[:, index]

    def log_odds(self, index: int) -> NDArray[np.float64]:
        """The log-odds of each patch's probability of a class."""
        assert self.logits is not None
        logits = self.logits.T.astype(np.float64)
        return logits[index] - np.logaddexp.reduce(np.delete(logits, index, axis=0))

    def measurements(self) -> dict[str, NDArray]:
        """Each value that the model has for a patch, under its exported name."""

        def by_class(prefix: str, values: NDArray | None) -> dict[str, NDArray]:
            if values is None:
                return {}
            return {f"{prefix}_{name}": values[:, i] for i, name in enumerate(self.classes)}

        columns = by_class("p", self.probabilities())
        columns |= by_class("score", self.score)
        if self.weight is not None:
            columns["weight"] = self.weight
        if self.attention_logit is not None:
            columns["attention_logit"] = self.attention_logit
        columns |= by_class("evidence", self.evidence)
        return columns

    def table(self) -> dict[str, NDArray]:
        """Each patch's position and size, followed by its measurements."""
        x, y = self.coords.T
        return {
            "x": x,
            "y": y,
            "footprint_px": np.full(len(x), self.footprint_px),
            **self.measurements(),
        }

    @property
    def _format_version(self) -> int:
        """The earliest format whose readers show these scores as they are meant."""
        if self.logits is None:
            return 2
        return 3 if self.is_of_format_3 else FORMAT_VERSION

    def save(self, path: Path) -> None:
        jpeg, placement = self.overview.pack()
        with open_hdf5(path, "w") as file:
            file.attrs.update(
                format_version=self._format_version,
                slide=self.slide,
                model_id=self.model_id,
                basis=self.inputs_digest,
                summary=self.summary.packed(),
                classes=list(self.classes),
                drawn_class=self.drawn_class,
                background=self.background or "",
                slide_logits=self.slide_logits,
                footprint_px=self.footprint_px,
                is_tiled_otherwise=self.is_tiled_otherwise,
            )
            if self.scale:
                file.attrs["scale"] = json.dumps(asdict(self.scale))
            if self.false_alarms:
                file.attrs["false_alarms"] = json.dumps(asdict(self.false_alarms))
            if self.tissue.counted is not None:
                _write_mask(file, "counted", self.tissue.counted)
            if self.tissue.ink is not None:
                file.attrs["has_ink"] = self.tissue.ink.any()
                if self.tissue.ink.any():
                    _write_mask(file, "ink", self.tissue.ink)
            file["coords"] = self.coords
            file["overview"] = jpeg
            file["overview"].attrs["placement"] = json.dumps(placement)
            _write_mask(file, "tissue", self.tissue.mask)
            for name in _PATCH_ARRAYS:
                if getattr(self, name) is not None:
                    file[name] = getattr(self, name)

    @classmethod
    def load(cls, path: Path) -> "PatchScores":
        try:
            with open_hdf5(path) as file:
                if file.attrs["format_version"] > FORMAT_VERSION:
                    raise InputError(f"{path} is from a newer patchlight. Upgrade patchlight.")
                return cls._from_file(file)
        except (OSError, KeyError) as error:
            raise InputError(
                f"{path} is missing or damaged. Run the command that made it again."
            ) from error

    @classmethod
    def _from_file(cls, file: h5py.File) -> "PatchScores":
        attrs = file.attrs

        def optional_array(name: str) -> NDArray | None:
            return file[name][:] if name in file else None

        scale = None
        if "scale" in attrs:
            scale = Scale(**json.loads(attrs["scale"]))
        false_alarms = None
        if "false_alarms" in attrs:
            false_alarms = FalseAlarms(**json.loads(attrs["false_alarms"]))
        ink = optional_array("ink")
        if ink is None and "has_ink" in attrs:
            ink = np.zeros(file["tissue"].shape, bool)
        placement = json.loads(file["overview"].attrs["placement"])
        return cls(
            slide=attrs["slide"],
            model_id=attrs["model_id"],
            inputs_digest=attrs["basis"],
            classes=tuple(attrs["classes"]),
            drawn_class=attrs["drawn_class"],
            slide_logits=attrs["slide_logits"],
            summary=Summary.unpack(attrs["summary"]),
            coords=file["coords"][:],
            footprint_px=int(attrs["footprint_px"]),
            overview=Overview.unpack(file["overview"][:], placement),
            logits=optional_array("logits"),
            weight=optional_array("weight"),
            attention_logit=optional_array("attention_logit"),
            evidence=optional_array("evidence"),
            score=optional_array("score"),
            background=attrs.get("background") or None,
            tissue_mask=optional_array("tissue"),
            scale=scale,
            counted_mask=optional_array("counted"),
            false_alarms=false_alarms,
            ink_mask=ink,
            is_tiled_otherwise=bool(attrs.get("is_tiled_otherwise")),
            is_of_format_3="logits" in file and bool(attrs["format_version"] <= 3),
        )


def _write_mask(file: h5py.File, name: str, mask: Mask) -> None:
    """Store a mask with HDF5's usual compression, which ISA-L does many times as fast."""
    dataset = file.create_dataset(name, mask.shape, bool, chunks=mask.shape, compression=1)
    dataset.id.write_direct_chunk((0, 0), isal_zlib.compress(mask.tobytes(), 1))


def shares(weights: NDArray | None, patches: int) -> NDArray[np.float64]:
    """Each patch's share of a value that belongs to the whole slide."""
    parts = np.ones(patches) if weights is None else weights.astype(np.float64) + 1e-30
    return parts / parts.sum()


def stored_overview(path: Path) -> bytes:
    """The slide's overview in a scores file, as a JPEG."""
    with open_hdf5(path) as file:
        return file["overview"][:].tobytes()
