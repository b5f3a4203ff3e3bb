"""Finding slide and annotation files among other files, naming them, and identifying them."""

import hashlib
import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from patchlight.cohort.tables import TABLE_SUFFIXES, read_table
from patchlight.concurrency import map_files
from patchlight.errors import InputError
from patchlight.file_index import indexed
from patchlight.store.folder import OWN_SUBFOLDERS, OutputFolder
from patchlight.text import count, listing, read_text, word_set
from patchlight.tiling.dicom import dicom_slides, is_dicom
from patchlight.tiling.formats import NOT_READ
from patchlight.tiling.label_masks import USABLE_TISSUE_SUFFIX

log = logging.getLogger(__name__)

_OME_TIFFS = (".ome.tiff", ".ome.tif", ".ome.btf", ".ome.tf2", ".ome.tf8")
_TIFFS = (".tiff", ".tif", ".btf", ".tf2", ".tf8")
PICTURE_SUFFIXES = (".png", ".jpeg", ".jpg")
_SCANS = (
    ".svs",
    ".ndpi",
    ".mrxs",
    ".scn",
    ".bif",
    ".vms",
    ".vmu",
    ".svslide",
    ".dcm",
    ".czi",
    ".avs",
)
# Most of these cannot be read. Such files still get a row, which says how to convert them.
_RARE_SCANS = (".vsi", ".isyntax", ".i2syntax", ".kfb", ".sdpc", ".nd2", ".lif", ".qptiff", ".jp2")
SLIDE_SUFFIXES = _OME_TIFFS + _TIFFS + PICTURE_SUFFIXES + _SCANS + _RARE_SCANS
FEATURE_SUFFIXES = (".h5", ".hdf5", ".zarr", ".pt", ".npy")
PATH_COLUMNS = ("path", "slide_path", "wsi", "filename", "file", "slide")

_UNFINISHED = word_set(".partial .part .crdownload .download .tmp .filepart .aria2")
_OTHER_PICTURES = word_set(".bmp .webp .gif .jxl .avif .heic .zarr .sis .rts .tmap .dzi .mds")
# Tables, annotations, checksums, and the parts of slides that have an index file.
_NOT_SLIDES = word_set(
    ".csv .tsv .txt .xls .xlsx .json .geojson .xml .annotations .ndpa .md5 .ini .dat .ets .opt "
    ".h5 .hdf5 .zarr .pt .npy .log .md .yaml .yml"
)
_LITTER_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# A file of unknown type that is larger than this may be a slide.
_SLIDE_SIZED_BYTES = 20_000_000
_LARGEST_INDEX_BYTES = 1_000_000

# The longest suffix is taken off, as .ome.tif is in place of .tif.
_NAME_WITH_SUFFIX = re.compile(
    rf"(?P<slide>.+?)(?:{'|'.join(map(re.escape, SLIDE_SUFFIXES + FEATURE_SUFFIXES))})",
    re.IGNORECASE | re.ASCII | re.DOTALL,
)
_COMPANION_NAME = re.compile(
    r"(?P<slide>.+?)[\s._-]+(?:(?:evaluation|tissue|tumou?r|label|annotation)[_-]?)?"
    r"(?:mask|tissue|thumb(?:nail)?|preview|label|macro)",
    re.IGNORECASE,
)
# HistoQC calls each picture after its slide's file, as in a.svs_thumb.png and a.svs_mask_use.png.
_BY_PRODUCT_NAME = re.compile(
    rf"(?P<file>.+(?:{'|'.join(map(re.escape, SLIDE_SUFFIXES))}))_.+", re.IGNORECASE
)
_ANNOTATION_NAME = re.compile(
    r"(?P<slide>.+)\.(?:xml|annotations|ndpa|(?:geo)?json(?:\.gz|\.zip)?)", re.IGNORECASE
)
_MASK_NAME = re.compile(
    r"(?P<slide>.+?)(?:[_-]mask(?:_use)?)?(?:\.ome)?\.(?:png|tiff?)", re.IGNORECASE
)

_FINGERPRINT_SAMPLES = 32
_FINGERPRINT_SAMPLE_BYTES = 32_768


# Names


def slide_name(filename: str) -> str:
    """The file's name without its folder and one known extension. Other dots stay."""
    name = unicodedata.normalize("NFC", re.split(r"[/\\]", filename)[-1])
    # A name that is not UTF-8 could not be written to any table.
    name = name.encode("utf-8", "replace").decode().strip()
    match = _NAME_WITH_SUFFIX.fullmatch(name)
    return match["slide"].strip() if match else name


def slide_named(cell: str, slides: Collection[str]) -> str:
    """The slide that a table's cell names: as it is, or less an extension or pandas's ".0"."""
    without_extension = slide_name(cell)
    without_decimals = re.sub(r"^(\d+)[.,]0+$", r"\1", cell)
    for name in (cell, without_extension, without_decimals):
        if name in slides:
            return name
    return without_extension


def name_clashes(named: Iterable[tuple[str, Path]]) -> list[str]:
    """A message for each name that several files share. Case is ignored, as on some disks."""
    by_name = defaultdict(list)
    for name, path in named:
        by_name[name.casefold()].append(path)
    return [
        f"These files would all be the slide '{name}': {listing(same)}. Rename or move all but "
        "one, each with its data folder if it has one."
        for name, same in by_name.items()
        if len(same) > 1
    ]


def _refuse_clashes(named: Iterable[tuple[str, Path]]) -> None:
    clashes = name_clashes(named)
    if clashes:
        raise InputError("\n".join(clashes))


# Slides


def find_slides(source: Path) -> dict[str, Path]:
    """Slides by name, from a file, a folder or a table of paths. Two of one name are refused."""
    named, notes = named_slides(source)
    for note in notes:
        log.warning("%s", note)
    _refuse_clashes(named)
    return dict(sorted(named))


def slides_by_name(source: Path) -> dict[str, list[Path]]:
    """All files of each name, for a folder that may also hold slides of other studies."""
    named, _ = named_slides(source)
    by_name = defaultdict(list)
    for name, path in named:
        by_name[name].append(path)
    return dict(by_name)


def find_again(name: str, candidates: list[Path], known_fingerprint: str | None) -> Path:
    """Of several files with a slide's name, the one with its fingerprint, or else the first."""
    if len(candidates) == 1:
        return candidates[0]
    if known_fingerprint is None:
        _refuse_clashes((name, path) for path in candidates)
    return next((p for p in candidates if fingerprint(p) == known_fingerprint), candidates[0])


def named_slides(source: Path) -> tuple[list[tuple[str, Path]], list[str]]:
    """Each slide's name and file, and notes on the files in a folder that are passed over."""
    companions: set[Path] = set()
    unknown = []
    strays: list[Path] = []
    if source.is_dir():
        files, strays = _outside_data_folders(list(walk(source)), source)
        dicom = _dicom_files(files)
        paths = []
        for path in files:
            if _has_slide_suffix(path) or path.absolute() in dicom:
                paths.append(path.absolute())
            else:
                unknown.append(path)
        paths = _without_converted(_without_hamamatsu_parts(paths))
        companions = _companion_pictures(paths)
        paths = [path for path in paths if path not in companions]
    else:
        paths = _without_hamamatsu_parts(_listed_paths(source))
        dicom = _dicom_files(paths)

    series, other_objects = dicom_slides([path for path in paths if path in dicom])
    named = [(slide_name(path.name), path) for path in paths if path not in dicom]
    named += [(slide_name(name), path) for name, path in series]
    notes = _passed_over_notes(companions, unknown, strays, other_objects)
    if not named:
        suffixes = listing(_TIFFS + PICTURE_SUFFIXES + _SCANS + _RARE_SCANS, 14)
        raise InputError(f"{source} has no slides. Files must end in {suffixes}. {' '.join(notes)}")
    return named, notes


def holds_scans(source: Path) -> bool:
    """Whether this file or folder has slides other than plain pictures."""
    paths = _files_in(source)
    for path in paths:
        if _has_slide_suffix(path) and not path.name.lower().endswith(PICTURE_SUFFIXES):
            return True
    return bool(_dicom_files(paths))


def _listed_paths(source: Path) -> list[Path]:
    """The absolute paths in a table of paths, or the path of a single slide."""
    if not source.exists():
        raise InputError(f"{source} does not exist. Give a slide, a folder or a table of paths.")
    if source.suffix.lower() not in TABLE_SUFFIXES:
        return [source.absolute()]
    table = read_table(source, PATH_COLUMNS)
    cells = table.column(table.require(PATH_COLUMNS, "a header of 'path'"))
    distinct = dict.fromkeys(cell for cell in cells if cell)
    return [(source.parent / Path(cell).expanduser()).absolute() for cell in distinct]


def _has_slide_suffix(path: Path) -> bool:
    return path.name.lower().endswith(SLIDE_SUFFIXES)


def _is_no_slide(path: Path) -> bool:
    """Whether its extension says that it is something else, or an unfinished download."""
    suffix = path.suffix.lower()
    return suffix in _NOT_SLIDES or suffix in _UNFINISHED


def _dicom_files(paths: Iterable[Path]) -> set[Path]:
    """The absolute paths of the DICOM files, which may have any extension."""
    possible = [path.absolute() for path in paths if not _is_no_slide(path)]
    answers = zip(possible, map_files(is_dicom, possible), strict=True)
    return {path for path, is_one in answers if is_one}


def _outside_data_folders(files: list[Path], root: Path) -> tuple[list[Path], list[Path]]:
    """The files that are no part of a slide's data folder, and the folders that lack their slide.

    A scan that someone has put into such a folder is still a slide.
    """
    parents = {path.parent for path in files}
    owners = {}
    for folder in parents.union(*(parent.parents for parent in parents)) - {root, *root.parents}:
        owner = _owner_of(folder)
        if owner:
            owners[folder] = owner
    inside = {parent for parent in parents if owners.keys() & {parent, *parent.parents}}
    kept = [
        path
        for path in files
        if path.parent not in inside or path.name.lower().endswith(_SCANS + _RARE_SCANS)
    ]
    present = {str(name).casefold() for path in kept for name in (path, path.with_suffix(""))}
    strays = [folder for folder, owner in owners.items() if str(owner).casefold() not in present]
    return kept, strays


def _owner_of(folder: Path) -> Path | None:
    """If a scanner keeps parts of a slide in this folder, that slide's file, or its stem."""
    name = folder.name
    if (folder / "Slidedat.ini").exists():
        return folder.with_name(f"{name}.mrxs")
    if re.fullmatch(r"_.+_", name):
        olympus = folder.with_name(f"{name[1:-1]}.vsi")
        return olympus if olympus.exists() or any(folder.glob("stack[0-9]*")) else None
    if name.endswith(".dsmeta"):  # Motic's label and preview.
        return folder.with_suffix("")
    deep_zoom = folder.with_name(f"{name.removesuffix('_files')}.dzi")
    return deep_zoom if name.endswith("_files") and deep_zoom.exists() else None


def _without_hamamatsu_parts(paths: list[Path]) -> list[Path]:
    """The paths without the JPEG files in which Hamamatsu's VMS and VMU slides keep pixels."""
    parts: set[Path] = set()
    for path in paths:
        if path.suffix.lower() in (".vms", ".vmu"):
            with suppress(InputError):
                index = read_text(path, _LARGEST_INDEX_BYTES)
                names = re.findall(r"=\s*(.+\.jpg)", index, re.IGNORECASE)
                parts.update(path.with_name(Path(name).name) for name in names)
    return [path for path in paths if path not in parts]


def _without_converted(paths: list[Path]) -> list[Path]:
    """The paths without the files that cannot be read and have a TIFF or SVS of the same name."""
    converted = {
        slide_name(path.name) for path in paths if path.suffix.lower() in (*_TIFFS, ".svs")
    }
    return [
        path
        for path in paths
        if path.suffix.lower() not in NOT_READ or slide_name(path.name) not in converted
    ]


def _companion_pictures(paths: list[Path]) -> set[Path]:
    """The masks and thumbnails among these files, which are named after another of the files."""
    names = {path: slide_name(path.name) for path in paths}
    pictures = {path for path in paths if path.suffix.lower() in PICTURE_SUFFIXES}
    all_names = {name.casefold() for name in names.values()}
    scan_names = {name.casefold() for path, name in names.items() if path not in pictures}
    companions = set()
    for path, name in names.items():
        match = _COMPANION_NAME.fullmatch(name)
        extends_a_name = match is not None and match["slide"].casefold() in all_names
        by_product = _BY_PRODUCT_NAME.fullmatch(path.name)
        scan = slide_name(by_product["file"]) if by_product else name
        has_name_of_scan = path in pictures and scan.casefold() in scan_names
        if extends_a_name or has_name_of_scan:
            companions.add(path)
    return companions


def _passed_over_notes(
    companions: Collection[Path],
    unknown: Collection[Path],
    strays: Collection[Path],
    other_objects: Collection[Path],
) -> list[str]:
    """Notes on skipped files that may matter. The `unknown` files have no slide's extension."""
    unfinished = [path for path in unknown if path.suffix.lower() in _UNFINISHED]
    possible_slides = [path for path in unknown if _may_be_a_slide(path)]
    notes = []

    def note(paths: Collection[Path], why: str, noun: str = "file") -> None:
        if paths:
            names = listing(sorted(path.name for path in paths))
            notes.append(f"Passed over: {count(len(paths), noun)} ({names}), {why}.")

    note(companions, "taken for masks or thumbnails. If one is a slide, list the slides in a table")
    note(strays, "with a scanner's data, but no slide file of that name beside it", "folder")
    note(other_objects, "in DICOM but no slide, as a CT slice or a segmentation is")
    note(unfinished, "not fully downloaded. Finish that, and run the command again")
    note(
        possible_slides,
        "perhaps a slide, under an extension that is not read. Rename or convert it",
    )
    return notes


def _may_be_a_slide(path: Path) -> bool:
    if path.suffix.lower() in _OTHER_PICTURES:
        return True
    with suppress(OSError):
        if not _is_no_slide(path) and path.is_file():
            with path.open("rb") as file:
                return file.read(4) in _TIFF_STARTS or path.stat().st_size > _SLIDE_SIZED_BYTES
    return False


# Annotations


def annotated_slide(path: Path) -> str:
    """The slide after which an annotation file is named, or an empty string for another file."""
    match = _ANNOTATION_NAME.fullmatch(path.name)
    return slide_name(match["slide"]) if match else ""


def find_annotations(source: Path, with_masks: bool = False) -> dict[str, Path]:
    """Annotation files by the name of their slide, which may keep its extension.

    Pictures are taken for label masks if `with_masks` is set, or if there are no outlines.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist. Give a folder of annotation files.")
    paths = _without_by_products(_files_in(source))
    named = [(annotated_slide(path), path) for path in paths if annotated_slide(path)]
    outlined = {slide for slide, _ in named}
    masks = []
    for path in paths:
        match = _MASK_NAME.fullmatch(path.name)
        if match and slide_name(match["slide"]) not in outlined:
            masks.append((slide_name(match["slide"]), path))
    if with_masks or not named:
        named += masks
    elif masks:
        log.warning(
            "Only the outlines in %s are read, and not %s. If those are label masks, say what "
            "their values mean with --annotation-value.",
            source,
            listing(path.name for _, path in masks),
        )
    if not named:
        raise InputError(
            f"{source} has no annotations. Files must end in .geojson, .json, .xml, .annotations "
            "or .ndpa, or be masks that end in .png or .tif."
        )
    _refuse_clashes(named)
    return dict(named)


def _without_by_products(paths: list[Path]) -> list[Path]:
    """Of the many files that HistoQC writes for a slide, keep only its mask of usable tissue."""
    masks = {path for path in paths if path.name.lower().endswith(USABLE_TISSUE_SUFFIX)}
    folders = {path.parent for path in masks}
    return [
        path
        for path in paths
        if path in masks or not (path.parent in folders and _BY_PRODUCT_NAME.fullmatch(path.name))
    ]


# Searching folders


def _files_in(source: Path) -> list[Path]:
    return list(walk(source)) if source.is_dir() else [source]


def walk(root: Path) -> Iterator[Path]:
    """The files under a folder, without litter or patchlight's own output.

    A link is followed once. A .zarr folder counts as a file.
    """

    def refuse(error: OSError) -> None:
        raise InputError(
            f"{error.filename} cannot be searched: {error.strerror}. Make it readable, or list "
            "the slides in a table."
        )

    seen = set()
    for parent, folders, files in os.walk(root, followlinks=True, onerror=refuse):
        here = Path(parent)
        is_shared_copy = "index.html" in files and (here / "slides" / "1" / "page.js").exists()
        if here.resolve() in seen or is_shared_copy:
            folders.clear()
            continue
        seen.add(here.resolve())
        wanted = _wanted_subfolders(here, folders, is_root=here == root)
        stores = [name for name in wanted if name.endswith(".zarr")]
        # os.walk descends into the folders that are left in its list.
        folders[:] = [name for name in wanted if not name.endswith(".zarr")]
        for name in sorted(files + stores):
            if not name.startswith((".", "~$")):
                yield here / name


def _wanted_subfolders(here: Path, names: list[str], is_root: bool) -> list[str]:
    skipped = set(_LITTER_FOLDERS)
    if OutputFolder(here).is_ours():
        skipped.update(OWN_SUBFOLDERS)
    if here.name == "dicom" and not is_root:
        output = OutputFolder(here.parent)
        skipped.update(name for name in names if output.dicom_contents(name).exists())
    return sorted(name for name in names if not name.startswith(".") and name not in skipped)


# A slide's size and identity


def files_of(path: Path) -> list[Path]:
    """A slide's file and, for MIRAX, the data files in the folder beside it."""
    if path.suffix.lower() == ".mrxs":
        return [path, *sorted(path.with_suffix("").glob("*.dat"))]
    return [path]


def size_bytes(path: Path) -> int:
    """The size of a slide's files, or 0 if they cannot be read. That is reported later."""
    try:
        return sum(part.stat().st_size for part in files_of(path))
    except OSError:
        return 0


@indexed(files_of)
def fingerprint(path: Path) -> str:
    """A hash of a slide's size and of a megabyte sampled across it, and not of its path or time."""
    digest = hashlib.sha256()
    for part in files_of(path):
        size = part.stat().st_size
        digest.update(str(size).encode())
        last_start = max(0, size - _FINGERPRINT_SAMPLE_BYTES)
        with part.open("rb") as file:
            for index in range(_FINGERPRINT_SAMPLES):
                file.seek(last_start * index // (_FINGERPRINT_SAMPLES - 1))
                digest.update(file.read(_FINGERPRINT_SAMPLE_BYTES))
    return digest.hexdigest()
