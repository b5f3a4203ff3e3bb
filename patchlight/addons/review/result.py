"""A folder's result as readers are shown it, and the pseudonyms under which copies show it."""

import hashlib
import random
import secrets
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from patchlight.addons.review.agreement import OTHER_COLOUR, Readings, readings, region_colours
from patchlight.addons.review.log import Review
from patchlight.atomic import atomic
from patchlight.errors import InputError
from patchlight.heatmaps.records import Summary
from patchlight.heatmaps.scores import PatchScores
from patchlight.report.records import was_scored
from patchlight.report.slides import Case, list_cases, slide_summary
from patchlight.store.folder import OutputFolder, check_writable
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome, read_outcomes, slide_fingerprint
from patchlight.store.predictions import SlidePrediction
from patchlight.store.records import Record, digest, load_record
from patchlight.store.result import open_result
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of
from patchlight.tiling.drawings import MOST_CROSSINGS
from patchlight.tiling.overview import blank_overview
from patchlight.tiling.reader import Canvas
from patchlight.tiling.slide import Slide
from patchlight.tiling.tissue import find_tissue

OWNER_ONLY = 0o600


@dataclass(frozen=True)
class ShownResult:
    """A result as the viewer and shared copies need it.

    `fingerprints` has every slide of the folder, also those with no prediction.
    """

    folder: OutputFolder
    info: ModelInfo
    task: Task
    predictions: dict[str, SlidePrediction]
    cases: list[Case]
    fingerprints: dict[str, str]
    outcomes: dict[str, Outcome]

    @classmethod
    def read(cls, folder: OutputFolder) -> "ShownResult":
        result = open_result(folder).finished()
        info = result.model
        task = task_of(info).with_positive(result.metrics().positive)
        predictions = result.predictions()
        outcomes = read_outcomes(folder)
        fingerprints = {s: slide_fingerprint(outcomes.get(s)) for s in (*outcomes, *predictions)}
        cases = list_cases(folder, task, info)
        return cls(folder, info, task, predictions, cases, fingerprints, outcomes)

    @cached_property
    def calls(self) -> dict[str, str]:
        """Each slide's prediction, as text."""
        return {slide: p.of_slide.prediction for slide, p in self.predictions.items()}

    @property
    def study(self) -> str:
        """The target and its outputs. A review file with another value is from another study."""
        return f"{self.task.target} ({', '.join(sorted(self.task.outputs))})"

    def readings(self, reviews: Iterable[Review]) -> dict[str, Readings]:
        return readings(self.task, self.info.model_id, self.calls, reviews)

    def scores(self, name: str, slide: Slide | None, with_label: bool = True) -> PatchScores:
        """Load a slide's scores, and replace their stored summary and label with current ones."""
        if was_scored(self.folder, self.predictions[name]):
            scores = PatchScores.load(self.folder.scores(name))
        else:
            scores = self._without_map(name, slide)
        return replace(scores, summary=self._summary(name, with_label))

    def scores_id(self, name: str, with_label: bool) -> str:
        """An id that changes whenever `scores` would give other scores for the same slide file."""
        prediction = self.predictions[name]
        stored = None
        if was_scored(self.folder, prediction):
            stored = "unreadable"
            with suppress(OSError), self.folder.scores(name).open("rb") as file:
                stored = hashlib.file_digest(file, "sha256").hexdigest()
        # Unlike a dict's keys in a digest, the facts keep their order in a text.
        summary = repr(self._summary(name, with_label))
        return digest(self.info.model_id, stored, prediction.of_slide.logits, summary)

    def canvas(self, name: str) -> Canvas:
        """Return the slide's bounds from its stored scores, or an empty canvas if it has none."""
        with suppress(InputError):
            return PatchScores.load(self.folder.scores(name)).overview.canvas
        return Canvas()

    def site(
        self, name: str, pages: Mapping[str, str], slides: Mapping[str, str], **facts: Any
    ) -> dict[str, Any]:
        """What site.js reads. The browser keeps a reader's work under `name`.

        `slides` has the slide of each page that goes by a pseudonym.
        """
        return {
            "id": name,
            "model_id": self.info.model_id,
            "study": self.study,
            "pages": list(pages.items()),
            "fingerprints": [self.fingerprints[slides.get(page, page)] for page in pages],
            "diagnoses": list(self.task.display.diagnoses()),
            "region_colours": list(region_colours(self.task).items()),
            "other_colour": OTHER_COLOUR,
            "most_crossings": MOST_CROSSINGS,
            "background": self.task.background or "",
            "server": "",
            "pseudonyms": "",
            "is_blind": False,
        } | facts

    def _summary(self, name: str, with_label: bool) -> Summary:
        prediction = self.predictions[name]
        if not with_label:
            prediction = prediction.model_copy(update={"label": None})
        return slide_summary(self.task, self.info, prediction, self.outcomes.get(name))

    def _without_map(self, name: str, slide: Slide | None) -> PatchScores:
        """Scores of no patch, so that a slide with no heatmap can still be read and reviewed."""
        overview = slide.overview() if slide else blank_overview(1, 1, None)
        return PatchScores(
            slide=name,
            model_id=self.info.model_id,
            inputs_digest="",
            classes=self.task.outputs,
            drawn_class=self.task.outputs[-1],
            slide_logits=np.array(self.predictions[name].of_slide.logits, np.float32),
            summary=Summary(),
            coords=np.zeros((0, 2), np.int64),
            footprint_px=slide.grid().footprint_px if slide else 1,
            overview=overview,
            tissue_mask=find_tissue(overview).tissue if slide else np.zeros((1, 1), bool),
        )


class ShareKey(Record):
    """The key to the pseudonyms of shared copies, which stays in the sender's folder.

    `slides` maps each pseudonym to its slide, in random order. A key only grows, so a slide has the
    same pseudonym in every copy.

    Blind copies have a key of their own, so that no other copy shows what their cases are. A key of
    format version 1 is always a blind copy's, and names no `study`.
    """

    format_version: int = 4
    copy_id: str
    model_id: str
    study: str = ""
    is_blind: bool = True
    slides: dict[str, str]

    def including(self, slides: Collection[str]) -> Self:
        """The key with a pseudonym for each of these slides. New ones get the next numbers."""
        new = sorted(set(slides) - set(self.slides.values()))
        random.SystemRandom().shuffle(new)
        first_name = next(iter(self.slides), f"Case {len(new)}")
        digits = len(first_name.removeprefix("Case "))
        numbered = enumerate(new, len(self.slides) + 1)
        added = {f"Case {number:0{digits}}": slide for number, slide in numbered}
        return self.model_copy(update={"slides": self.slides | added})

    def write(self, folder: OutputFolder) -> None:
        """Store the key for its owner alone. A file that already holds it is not written again."""
        path = folder.share_key(self.copy_id)
        if load_record(ShareKey, path) == self:
            if path.stat().st_mode & 0o777 != OWNER_ONLY:
                path.chmod(OWNER_ONLY)
            return
        with atomic(path) as private:
            private.touch(OWNER_ONLY)
            private.write_text(self.model_dump_json(indent=1) + "\n", "utf-8")

    def is_stored(self, folder: OutputFolder) -> bool:
        """Whether the folder's key gives each of these pseudonyms the same slide."""
        stored = load_record(ShareKey, folder.share_key(self.copy_id))
        return stored is not None and self.slides.items() <= stored.slides.items()


def check_key_place(folder: OutputFolder) -> None:
    keys = folder.share_key("*").parent
    try:
        check_writable(keys)
    except InputError as error:
        raise InputError(
            f"{keys} cannot be written, and the key to the pseudonyms must be kept there. Export "
            "from a copy of the folder that you can write to, or give --with-names."
        ) from error


def key_for(result: ShownResult, slides: Collection[str], is_blind: bool) -> ShareKey:
    """Return the study's stored key, or a new one, extended to cover these slides."""
    model_id = result.info.model_id
    wanted = set(slides)
    paths = sorted(result.folder.share_key("*").parent.glob("*.json"))
    earlier = []
    for path in paths:
        stored = load_record(ShareKey, path)
        if stored is None or stored.is_blind != is_blind:
            continue
        if stored.study == result.study or stored.model_id == model_id:
            earlier.append(stored)

    def fit(key: ShareKey) -> tuple[int, int]:
        """Format version 1 had a key for each set of slides, so there may be several."""
        return len(wanted.intersection(key.slides.values())), -len(key.slides)

    empty = ShareKey(copy_id=secrets.token_hex(8), model_id=model_id, is_blind=is_blind, slides={})
    key = max(earlier, key=fit, default=empty)
    return key.including(wanted).model_copy(update={"study": result.study})
