"""What `explore` and `similar` find, and the files that hold it. docs/explore.md has the keys."""

from pathlib import Path

from patchlight.errors import InputError
from patchlight.release import VERSION
from patchlight.store.folder import check_writable
from patchlight.store.metrics import ColumnRead, Interval
from patchlight.store.records import Record, load_record

# How each file begins, which distinguishes it from a user's file of the same name.
_PAGE = b"<title>patchlight: "
_BEGINNINGS = {
    "explore.html": _PAGE,
    "explore.json": b'"patchlight_version"',
    "clusters.csv": b"slide,type_1",
    "cluster-evidence.csv": b"slide,output,",
    "similar.html": _PAGE,
    "similar.csv": b"rank,slide,",
}


class Patch(Record):
    """A patch, by its top-left corner in level-0 pixels."""

    slide: str
    x: int
    y: int


class Predictable(Record):
    """How well a column is predicted for held-out patients. None means that data are too few."""

    balanced_accuracy: float | None = None
    chance: float | None = None
    interval: Interval | None = None
    values: tuple[str, ...] = ()
    patients: int = 0
    sentence: str = ""

    @property
    def is_above_chance(self) -> bool:
        return bool(self.interval and self.chance and self.interval[0] > self.chance)

    @property
    def skill(self) -> float:
        """The balanced accuracy, rescaled to be 0 at chance and 1 with no error."""
        return ((self.balanced_accuracy or 0) - (self.chance or 0)) / (1 - (self.chance or 0))


class Together(Predictable):
    """How well one column predicts another. `counts` are patients, by the values of both."""

    columns: tuple[str, str]
    counts: dict[str, dict[str, int]]


class TissueType(Record):
    """A cluster of patches.

    `share` is its part of the average patient's tissue. `marks` are sentences which say that it
    comes mostly from a few slides or from one value of a column.
    """

    type: int
    share: float
    patients: int
    marks: tuple[str, ...]
    gallery: tuple[Patch, ...]


class MappedSlide(Record):
    """A slide on the map. `oddness` is its distance from other patients' slides (median: 1)."""

    slide: str
    patient: str
    patches: int
    map: tuple[float, float]
    oddness: float | None


class Duplicate(Record):
    """Two slides. Their `distance` is relative to the distance to their other neighbours."""

    slides: tuple[str, str]
    distance: float
    same_patient: bool


class TypeEvidence(Record):
    """A type's part of an output, and its share of that output's variance among patients."""

    type: int
    evidence: float
    interval: Interval | None
    share_of_variance: float | None


class Driver(Record):
    """One output of a model, split by tissue type. `ends` say what low and high values mean."""

    output: str
    ends: tuple[str, str]
    baseline: float
    mean_output: float
    types: tuple[TypeEvidence, ...]
    strongest_for: tuple[Patch, ...]
    strongest_against: tuple[Patch, ...]


class Drivers(Record):
    """`unit` is that of the outputs and their evidence, in words. Earlier releases gave none."""

    model_id: str
    unit: str = ""
    slides: int
    patients: int
    outputs: tuple[Driver, ...]
    cautions: tuple[str, ...]


class Exploration(Record):
    """explore.json."""

    format_version: int = 1
    patchlight_version: str = VERSION
    seed: int
    encoder: str | None
    patients: int
    sampled_patches: int
    cautions: tuple[str, ...]
    missing: tuple[str, ...]
    predictable: dict[str, Predictable]
    together: tuple[Together, ...]
    types: tuple[TissueType, ...]
    drivers: Drivers | None
    odd_slides: tuple[str, ...]
    duplicates: tuple[Duplicate, ...]
    columns: tuple[ColumnRead, ...]
    left_out: dict[str, str]
    slides: tuple[MappedSlide, ...]


class Hit(Record):
    """A row of similar.csv. `patch` is the slide's most similar one, if a place was asked for."""

    slide: str
    patient: str
    similarity: float
    patch: Patch | None = None
    cells: dict[str, str | None]


class ExplorationFolder:
    """The paths in the folder that was given to --out. It may be any folder, also a result's."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.explore_page = root / "explore.html"
        self.exploration = root / "explore.json"
        self.clusters = root / "clusters.csv"
        self.evidence = root / "cluster-evidence.csv"
        self.explore_files = (self.explore_page, self.exploration, self.clusters, self.evidence)
        self.similar_page = root / "similar.html"
        self.hits = root / "similar.csv"
        self.similar_files = (self.similar_page, self.hits)

    def require_free(self, *paths: Path) -> None:
        """Refuse to replace somebody's own file, or one from a later release."""
        check_writable(self.root)
        for path in paths:
            if path.exists() and not _may_replace(path):
                raise InputError(
                    f"{path} is not as patchlight wrote it, and would be replaced. Move it away, "
                    "or choose another folder with --out."
                )
        if self.exploration in paths:
            load_record(Exploration, self.exploration)


def _may_replace(path: Path) -> bool:
    if path.is_dir():
        return False
    with path.open("rb") as file:
        start = file.read(1024)
    return not start or _BEGINNINGS[path.name] in start
