"""What became of each slide: a file per slide, from which slides.csv is derived."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from pydantic import model_validator

from patchlight.atomic import until_settled
from patchlight.cautions import Caution, CautionKind
from patchlight.concurrency import map_files
from patchlight.store.folder import OutputFolder
from patchlight.store.recipe import SlideInputs
from patchlight.store.records import Record, load_record
from patchlight.store.tables import write_table
from patchlight.store.upgrades import upgraded_outcome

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
