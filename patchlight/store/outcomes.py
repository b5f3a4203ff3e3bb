"""What became of each slide. slides.csv and the cautions about its tissue are made from that."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import Literal, get_args

from pydantic import model_validator

from patchlight.atomic import until_settled
from patchlight.cautions import Caution, CautionKind, grouped_by_caution, most_serious_first, named
from patchlight.concurrency import map_files
from patchlight.store.folder import OutputFolder
from patchlight.store.recipe import SlideInputs
from patchlight.store.records import Record, load_record, write_table
from patchlight.store.upgrades import upgraded_outcome
from patchlight.text import count

Status = Literal["done", "no_tissue", "failed", "excluded", "pending"]
STATUSES: tuple[Status, ...] = get_args(Status)

# Slides that an earlier tissue detector has tiled keep their patches, unless --retile is given.
# Version 2 found tissue in another way, and version 3 reads more of --roi. Version 4 refuses two
# scales, and records the ways in which QuPath may show a slide.
DETECTOR_VERSION = 4


class Outcome(Record):
    """One slide's status and facts.

    Attributes:
        crashes: The runs in which this slide, alone in a worker, crashed or hung it.
        is_encoder_cleared: Whether the encoder was known to work then. Version 1 counted an
            encoder's errors as crashes.
        precision: What the encoder computed in.
        features_from: Where its features are, if not in this folder.
        features_id: Identifies the features that `predict` was given, if `inputs` does not.
        scanner: Its maker, model and serial number, as far as the header states them.
        detector: The version of the detector that found its tissue.
        notes: What was done with its file.
        caution_codes: The cautions that tiling found, which no other field shows.
    """

    format_version: int = 1
    slide: str
    path: str
    status: Status
    reason: str = ""
    mpp: float | None = None
    patches: int | None = None
    damaged_patches: int = 0
    tissue_mm2: float | None = None
    ink_mm2: float | None = None
    blurred_share: float | None = None
    stain_density: float | None = None
    stain_hue: float | None = None
    scanner: str = ""
    detector: int = 1
    notes: tuple[str, ...] = ()
    caution_codes: tuple[str, ...] = ()
    has_icc_profile: bool | None = None
    crashes: int = 0
    is_encoder_cleared: bool = False
    precision: str = ""
    roi_path: str = ""
    mask_path: str = ""
    features_from: str = ""
    features_id: str = ""
    inputs: SlideInputs | None = None

    _upgraded = model_validator(mode="before")(upgraded_outcome)

    def cautions_from_tiling(self) -> list[Caution]:
        return [CautionKind[code.upper()]() for code in self.caution_codes]

    @property
    def scan_id(self) -> str:
        """Tells two scans of one name apart. It is empty if the file was never read."""
        return self.inputs.fingerprint if self.inputs else self.features_id

    def with_status(self, status: Status, reason: str = "", **facts: object) -> "Outcome":
        return self.model_copy(update={"status": status, "reason": reason, **facts})


class Manifest(Record):
    """Every slide that the folder was asked for, with its path. One with no outcome is pending.

    Shards write the same manifest, whereas a pending outcome could replace another's finished one.
    """

    format_version: int = 1
    slides: dict[str, str]


def read_manifest(folder: OutputFolder) -> dict[str, str]:
    return (load_record(Manifest, folder.manifest) or Manifest(slides={})).slides


def add_to_manifest(folder: OutputFolder, slides: Mapping[str, Path]) -> None:
    earlier = read_manifest(folder).items()
    kept = {name: path for name, path in earlier if name not in slides and Path(path).exists()}
    asked = {name: printable(path) for name, path in slides.items()}
    Manifest(slides=dict(sorted((kept | asked).items()))).save(folder.manifest)


def forget_slides(folder: OutputFolder, slides: Collection[str]) -> None:
    """Remove every trace of slides that have neither features nor a prediction."""
    for slide in slides:
        folder.outcome(slide).unlink(missing_ok=True)
        folder.remove_exports(slide)
    if (asked := read_manifest(folder)).keys() & slides:
        Manifest(slides={s: path for s, path in asked.items() if s not in slides}).save(
            folder.manifest
        )


def printable(path: Path) -> str:
    return str(path).encode("utf-8", "replace").decode()


def read_outcomes(folder: OutputFolder) -> dict[str, Outcome]:
    stored = map_files(partial(load_record, Outcome), folder.outcomes.glob("[!.]*.json"))
    asked = read_manifest(folder).items()
    outcomes = {slide: Outcome(slide=slide, path=path, status="pending") for slide, path in asked}
    return dict(
        sorted((outcomes | {outcome.slide: outcome for outcome in stored if outcome}).items())
    )


def write_outcomes(folder: OutputFolder, outcomes: Iterable[Outcome]) -> None:
    def write(outcome: Outcome) -> None:
        if load_record(Outcome, folder.outcome(outcome.slide)) != outcome:
            outcome.save(folder.outcome(outcome.slide))

    map_files(write, outcomes)


def _notes_cell(outcome: Outcome) -> str:
    return " ".join([*outcome.notes, *map(str, outcome.cautions_from_tiling())])


def write_slides_table(folder: OutputFolder) -> None:
    columns = ("slide", "path", "status", "reason", "mpp", "patches")
    quality = ("tissue_mm2", "ink_mm2", "blurred_share", "stain_density", "stain_hue", "notes")
    for outcomes in until_settled(lambda: read_outcomes(folder)):
        rows = (dict(outcome) | {"notes": _notes_cell(outcome)} for outcome in outcomes.values())
        write_table(folder.slides, (*columns, *quality, "precision", "scanner"), rows)


MUCH_BLUR, MUCH_INK = 0.25, 0.1
NOTABLE_ENLARGEMENT = 1.15
FEWEST_COMPARED = 8
# Of notes that differ only after a colon, so many are said.
MOST_ALIKE = 3
# An outlier is so many robust standard deviations from the median, and this far in its logarithm.
OUTLYING_DEVIATIONS, LEAST_GAP = 3.5, math.log(1.4)
_STAIN_WORDS = {
    "stain_density": ("paler", "darker"),
    "stain_hue": ("redder", "bluer"),
}


def tissue_cautions(outcomes: Collection[Outcome]) -> dict[str, list[Caution]]:
    """The cautions of each slide that has any. Stain is judged against the other slides'."""
    used = _used(outcomes)
    found = {outcome.slide: list(_own_cautions(outcome)) for outcome in used}
    for name, words in _STAIN_WORDS.items():
        values = {
            o.slide: math.log(max(v, 0.01)) for o in used if (v := getattr(o, name)) is not None
        }
        if len(values) >= FEWEST_COMPARED:
            usual = median(values.values())
            spread = 1.4826 * median(abs(value - usual) for value in values.values())
            for slide, value in values.items():
                if abs(value - usual) > max(OUTLYING_DEVIATIONS * spread, LEAST_GAP):
                    found[slide].append(CautionKind.UNUSUAL_STAIN(how=words[value > usual]))
    return {slide: cautions for slide, cautions in found.items() if cautions}


def quality_cautions(outcomes: Collection[Outcome]) -> list[Caution]:
    """The slides' cautions, each once with its slides, and those about the slides together."""
    return most_serious_first(
        [*grouped_by_caution(tissue_cautions(outcomes)), *_of_mixtures(outcomes)]
    )


def file_notes(outcomes: Collection[Outcome]) -> list[str]:
    """What was done with the slides' files, each note once with its slides."""
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for outcome in _used(outcomes):
        for note in outcome.notes:
            alike[note.partition(": ")[0]][outcome.slide] = note
    notes = []
    for said in alike.values():
        texts = list(dict.fromkeys(said.values()))
        shown = {text: [s for s in said if said[s] == text] for text in texts[:MOST_ALIKE]}
        notes += [f"{named(slides)}: {text}" for text, slides in shown.items()]
        if more := len(said) - sum(map(len, shown.values())):
            notes[-1] += f" The like holds for {more:,} more."
    return notes


def _used(outcomes: Collection[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.status in ("done", "pending", "no_tissue")]


def _own_cautions(outcome: Outcome) -> Iterator[Caution]:
    yield from outcome.cautions_from_tiling()
    if outcome.damaged_patches and CautionKind.DAMAGED_TILES.code not in outcome.caution_codes:
        yield CautionKind.DAMAGED_TILES()
    if outcome.roi_path and outcome.detector < 3 and outcome.status != "pending":
        yield CautionKind.OLD_TILING()
    if (outcome.blurred_share or 0) > MUCH_BLUR:
        yield CautionKind.BLURRED(share=MUCH_BLUR)
    ink, tissue = outcome.ink_mm2 or 0, outcome.tissue_mm2 or 0
    if ink > MUCH_INK * (ink + tissue):
        yield CautionKind.MUCH_INK(share=MUCH_INK)
    if outcome.mpp and outcome.inputs and outcome.mpp > NOTABLE_ENLARGEMENT * outcome.inputs.mpp:
        yield CautionKind.ENLARGED(times=outcome.mpp / outcome.inputs.mpp)


def _of_mixtures(outcomes: Collection[Outcome]) -> Iterator[Caution]:
    detectors = [o.detector for o in outcomes if o.status == "done" and o.inputs]
    older = sum(version < 2 for version in detectors)
    if 0 < older < len(detectors):
        yield CautionKind.MIXED_DETECTORS(older=count(older, "slide"), newer=len(detectors) - older)
    has_profile = [outcome.has_icc_profile for outcome in outcomes]
    if True in has_profile and False in has_profile:
        yield CautionKind.MIXED_PROFILES(
            with_profile=count(has_profile.count(True), "slide"), without=has_profile.count(False)
        )
