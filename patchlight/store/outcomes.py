"""Each slide's stored outcome, and what is made from outcomes: slides.csv and quality cautions."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from statistics import median
from typing import Literal, get_args

from pydantic import model_validator

from patchlight.atomic import until_settled
from patchlight.cautions import Caution, CautionKind, grouped_by_caution, most_serious_first, named
from patchlight.concurrency import map_files
from patchlight.store.folder import OutputFolder
from patchlight.store.recipe import SlideInputs
from patchlight.store.records import Record, digest, load_record, load_records, write_table
from patchlight.store.upgrades import upgraded_outcome
from patchlight.text import count

Status = Literal["done", "no_tissue", "failed", "excluded", "pending"]
STATUSES: tuple[Status, ...] = get_args(Status)

# Slides that an earlier tissue detector has tiled keep their patches, unless --retile is given.
# Version 2 found tissue in another way, and version 3 reads more of --roi. Version 4 refuses two
# scales, and records the ways in which QuPath may show a slide. Version 5 takes a padded level's
# downsample from its spacing.
DETECTOR_VERSION = 5

# A slide gets a caution above these shares of blurred and of inked tissue, and if its pixels are
# enlarged by more than this factor.
MUCH_BLUR = 0.25
MUCH_INK = 0.1
NOTABLE_ENLARGEMENT = 1.15

# Stains are compared in their logarithms, and only among at least FEWEST_COMPARED slides. A stain
# is unusual if it is both OUTLYING_DEVIATIONS robust standard deviations and LEAST_GAP from the
# median.
FEWEST_COMPARED = 8
OUTLYING_DEVIATIONS = 3.5
LEAST_GAP = math.log(1.4)
MAD_TO_STANDARD_DEVIATION = 1.4826
# For each measure of stain, the words for a low and for a high value.
_STAIN_WORDS = {
    "stain_density": ("paler", "darker"),
    "stain_hue": ("redder", "bluer"),
}

# Of notes that differ only after a colon, this many are shown.
MOST_ALIKE = 3


class Outcome(Record):
    """One slide's status and facts.

    Attributes:
        crashes: The runs in which this slide, alone in a worker, crashed or hung it.
        is_encoder_cleared: Whether the encoder was known to work in those runs. Version 1
            counted an encoder's errors as crashes.
        precision: The number type in which the encoder computed.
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
        """Distinguishes two scans of one name. It is empty if the file was never read."""
        return self.inputs.fingerprint if self.inputs else self.features_id

    def with_status(self, status: Status, reason: str = "", **facts: object) -> "Outcome":
        return self.model_copy(update={"status": status, "reason": reason, **facts})


def slide_fingerprint(outcome: Outcome | None) -> str:
    """The digest that ties annotations to a slide's file, or "" for another tool's features."""
    return digest(outcome.inputs.fingerprint) if outcome and outcome.inputs else ""


def is_other_file(then: object, now: str) -> bool:
    """Whether two fingerprints are both known, and differ."""
    return bool(then and now and then != now)


class Manifest(Record):
    """Every slide that the folder was asked for, with its path. One with no outcome is pending.

    Shards write the same manifest, whereas a pending outcome could replace another's finished one.
    """

    format_version: int = 1
    slides: dict[str, str]


def read_manifest(folder: OutputFolder) -> dict[str, str]:
    """The path of each slide that the folder was asked for."""
    manifest = load_record(Manifest, folder.manifest)
    return manifest.slides if manifest else {}


def add_to_manifest(folder: OutputFolder, slides: Mapping[str, Path]) -> None:
    """Add slides to the manifest, and drop the earlier ones whose files are gone."""
    paths = {name: printable(path) for name, path in slides.items()}
    for name, path in read_manifest(folder).items():
        if name not in paths and Path(path).exists():
            paths[name] = path
    Manifest(slides=dict(sorted(paths.items()))).save(folder.manifest)


def forget_slides(folder: OutputFolder, slides: Collection[str]) -> None:
    """Remove every trace of slides that have neither features nor a prediction."""
    for slide in slides:
        folder.outcome(slide).unlink(missing_ok=True)
        folder.remove_records_and_dicom(slide)
    listed = read_manifest(folder)
    forgotten = set(slides)
    kept = {slide: path for slide, path in listed.items() if slide not in forgotten}
    if len(kept) < len(listed):
        Manifest(slides=kept).save(folder.manifest)


def printable(path: Path) -> str:
    """The path as valid UTF-8, even if its name is in another encoding."""
    return str(path).encode("utf-8", "replace").decode()


def read_outcomes(folder: OutputFolder) -> dict[str, Outcome]:
    """Each slide's outcome, sorted by name. A slide that is only in the manifest is pending."""
    outcomes = {outcome.slide: outcome for outcome in load_records(Outcome, folder.outcomes)}
    for slide, path in read_manifest(folder).items():
        if slide not in outcomes:
            outcomes[slide] = Outcome(slide=slide, path=path, status="pending")
    return dict(sorted(outcomes.items()))


def write_outcomes(folder: OutputFolder, outcomes: Iterable[Outcome]) -> None:
    """Store the outcomes that differ from the stored ones."""

    def write(outcome: Outcome) -> None:
        path = folder.outcome(outcome.slide)
        if load_record(Outcome, path) != outcome:
            outcome.save(path)

    map_files(write, outcomes)


def _notes_cell(outcome: Outcome) -> str:
    return " ".join([*outcome.notes, *map(str, outcome.cautions_from_tiling())])


# The columns of slides.csv in their order, each with the function that computes its cell.
SLIDE_COLUMNS: dict[str, Callable[[Outcome], object]] = {
    "slide": attrgetter("slide"),
    "path": attrgetter("path"),
    "status": attrgetter("status"),
    "reason": attrgetter("reason"),
    "mpp": attrgetter("mpp"),
    "patches": attrgetter("patches"),
    "tissue_mm2": attrgetter("tissue_mm2"),
    "ink_mm2": attrgetter("ink_mm2"),
    "blurred_share": attrgetter("blurred_share"),
    "stain_density": attrgetter("stain_density"),
    "stain_hue": attrgetter("stain_hue"),
    "notes": _notes_cell,
    "precision": attrgetter("precision"),
    "scanner": attrgetter("scanner"),
}


def write_slides_table(folder: OutputFolder) -> None:
    """Write slides.csv, and write it again if another shard changes an outcome meanwhile."""
    for outcomes in until_settled(lambda: read_outcomes(folder)):
        rows = [_slide_row(outcome) for outcome in outcomes.values()]
        write_table(folder.slides, list(SLIDE_COLUMNS), rows)


def _slide_row(outcome: Outcome) -> dict[str, object]:
    return {column: cell(outcome) for column, cell in SLIDE_COLUMNS.items()}


def tissue_cautions(outcomes: Collection[Outcome]) -> dict[str, list[Caution]]:
    """The cautions of each slide that has any. Stain is judged against the other slides'."""
    used = _used(outcomes)
    found = {outcome.slide: list(_own_cautions(outcome)) for outcome in used}
    for measure in _STAIN_WORDS:
        for slide, caution in _unusual_stains(used, measure).items():
            found[slide].append(caution)
    return {slide: cautions for slide, cautions in found.items() if cautions}


def _unusual_stains(outcomes: Iterable[Outcome], measure: str) -> dict[str, Caution]:
    """A caution for each slide that is an outlier in one measure of stain."""
    logs = {}
    for outcome in outcomes:
        value = getattr(outcome, measure)
        if value is not None:
            logs[outcome.slide] = math.log(max(value, 0.01))
    if len(logs) < FEWEST_COMPARED:
        return {}
    usual = median(logs.values())
    spread = MAD_TO_STANDARD_DEVIATION * median(abs(value - usual) for value in logs.values())
    allowed = max(OUTLYING_DEVIATIONS * spread, LEAST_GAP)
    if_low, if_high = _STAIN_WORDS[measure]
    return {
        slide: CautionKind.UNUSUAL_STAIN(how=if_high if value > usual else if_low)
        for slide, value in logs.items()
        if abs(value - usual) > allowed
    }


def quality_cautions(outcomes: Collection[Outcome]) -> list[Caution]:
    """The slides' cautions, each once with its slides, and those about the slides together."""
    return most_serious_first(
        [*grouped_by_caution(tissue_cautions(outcomes)), *_mixed_cohort_cautions(outcomes)]
    )


def file_notes(outcomes: Collection[Outcome]) -> list[str]:
    """What was done with the slides' files, each note once with its slides."""
    by_topic: dict[str, dict[str, str]] = defaultdict(dict)
    for outcome in _used(outcomes):
        for note in outcome.notes:
            topic = note.partition(": ")[0]
            by_topic[topic][outcome.slide] = note
    lines = []
    for note_of_slide in by_topic.values():
        lines.extend(_grouped_notes(note_of_slide))
    return lines


def _grouped_notes(note_of_slide: Mapping[str, str]) -> list[str]:
    """The first few notes on one topic with their slides, and a count of the other slides."""
    slides_of_note = defaultdict(list)
    for slide, note in note_of_slide.items():
        slides_of_note[note].append(slide)
    shown = list(slides_of_note.items())[:MOST_ALIKE]
    lines = [f"{named(slides)}: {note}" for note, slides in shown]
    not_shown = len(note_of_slide) - sum(len(slides) for _, slides in shown)
    if not_shown:
        lines[-1] += f" Similar notes apply to {not_shown:,} more."
    return lines


def _used(outcomes: Collection[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.status in ("done", "pending", "no_tissue")]


def _own_cautions(outcome: Outcome) -> Iterator[Caution]:
    """The cautions that follow from a slide's own outcome."""
    yield from outcome.cautions_from_tiling()
    if outcome.damaged_patches and CautionKind.DAMAGED_TILES.code not in outcome.caution_codes:
        yield CautionKind.DAMAGED_TILES()
    if outcome.roi_path and outcome.detector < 3 and outcome.status != "pending":
        yield CautionKind.OLD_TILING()
    if (outcome.blurred_share or 0) > MUCH_BLUR:
        yield CautionKind.BLURRED(share=MUCH_BLUR)
    ink = outcome.ink_mm2 or 0
    tissue = outcome.tissue_mm2 or 0
    if ink > MUCH_INK * (ink + tissue):
        yield CautionKind.MUCH_INK(share=MUCH_INK)
    if outcome.mpp and outcome.inputs and outcome.mpp > NOTABLE_ENLARGEMENT * outcome.inputs.mpp:
        yield CautionKind.ENLARGED(times=outcome.mpp / outcome.inputs.mpp)


def _mixed_cohort_cautions(outcomes: Collection[Outcome]) -> Iterator[Caution]:
    """Cautions about slides that were not all processed alike."""
    detectors = [o.detector for o in outcomes if o.status == "done" and o.inputs]
    older = sum(version < 2 for version in detectors)
    if 0 < older < len(detectors):
        yield CautionKind.MIXED_DETECTORS(older=count(older, "slide"), newer=len(detectors) - older)
    has_profile = [outcome.has_icc_profile for outcome in outcomes]
    if True in has_profile and False in has_profile:
        yield CautionKind.MIXED_PROFILES(
            with_profile=count(has_profile.count(True), "slide"), without=has_profile.count(False)
        )
