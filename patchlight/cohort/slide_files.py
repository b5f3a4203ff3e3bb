"""Finding the slides that a command was pointed at, among other files, and naming them."""

import hashlib
import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import compress
from pathlib import Path

from patchlight.cohort.tables import TABLE_SUFFIXES, read_table
from patchlight.concurrency import map_files
from patchlight.errors import InputError
from patchlight.store.folder import OWN_SUBFOLDERS, OutputFolder
from patchlight.text import count, listing, read_text
from patchlight.tiling.dicom import dicom_slides, is_dicom

log = logging.getLogger(__name__)

_COMPANION = re.compile(
    r"(.+?)[\s._-]+(?:(?:evaluation|tissue|tumou?r|label|annotation)[_-]?)?"
    r"(?:mask|thumb(?:nail)?|preview|label|macro)",
    re.IGNORECASE,
)
_PICTURES = (".png", ".jpg", ".jpeg")
_UNFINISHED = (".partial", ".part", ".crdownload", ".download", ".tmp", ".filepart", ".aria2")
_OTHER_PICTURES = (
    ".bmp",
    ".webp",
    ".gif",
    ".jxl",
    ".avif",
    ".heic",
    ".zarr",
    ".sis",
    ".rts",
    ".tmap",
)
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Tables, annotations, checksums, and the parts of slides that have an index file.
_KNOWN = re.compile(
    r"\.(csv|tsv|txt|xlsx?|(geo)?json|xml|annotations|ndpa|md5|ini|dat|ets|opt|h5|hdf5|zarr|pt|npy|log|md|ya?ml)"
)


def companion_pictures(names: Mapping[Path, str]) -> set[Path]:
    """The masks and thumbnails among these files: those that are called after another of them."""
    known = {name.casefold() for name in names.values()}
    scans = {
        name.casefold() for path, name in names.items() if path.suffix.lower() not in _PICTURES
    }
    return {
        path
        for path, name in names.items()
        if ((match := _COMPANION.fullmatch(name)) and match[1].casefold() in known)
        or (path.suffix.lower() in _PICTURES and name.casefold() in scans)
    }


def passed_over_notes(companions: Collection[Path], unknown: Collection[Path]) -> list[str]:
    """`unknown` are the files that have no slide's extension."""
    unfinished = {path for path in unknown if path.suffix.lower() in _UNFINISHED}
    kinds = {
        "taken for masks or thumbnails. If one is a slide, list the slides in a table": companions,
        "not fully downloaded. Finish that, and run the command again": unfinished,
        "perhaps a slide, under an extension that is not read. Rename or convert it": [
            path for path in unknown if path not in unfinished and _may_be_a_slide(path)
        ],
    }
    return [
        f"Passed over: {count(len(paths), 'file')} ({listing(sorted(p.name for p in paths))}), "
        f"{why}."
        for why, paths in kinds.items()
        if paths
    ]


def is_no_slide(path: Path) -> bool:
    """Whether its extension says that it is something else, or not yet a whole slide."""
    return bool(_KNOWN.fullmatch(suffix := path.suffix.lower())) or suffix in _UNFINISHED


def _may_be_a_slide(path: Path) -> bool:
    if path.suffix.lower() in _OTHER_PICTURES:
        return True
    with suppress(OSError):
        if not is_no_slide(path) and path.is_file():
            with path.open("rb") as file:
                return file.read(4) in _TIFF_STARTS or path.stat().st_size > 20_000_000
    return False


_TIFFS = (
    ".ome.tiff",
    ".ome.tif",
    ".ome.btf",
    ".ome.tf2",
    ".ome.tf8",
    ".tiff",
    ".tif",
    ".btf",
    ".tf2",
    ".tf8",
)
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
SLIDE_SUFFIXES = _TIFFS + PICTURE_SUFFIXES + _SCANS + _RARE_SCANS
FEATURE_SUFFIXES = (".h5", ".hdf5", ".zarr", ".pt", ".npy")
PATH_COLUMNS = ("path", "slide_path", "wsi", "filename", "file", "slide")
_LITTER_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_ANNOTATION_NAME = re.compile(
    r"(.+)\.(?:xml|annotations|ndpa|(?:geo)?json(?:\.gz|\.zip)?)", re.IGNORECASE
)
_MASK_NAME = re.compile(r"(.+?)(?:[_-]mask)?(?:\.ome)?\.(?:png|tiff?)", re.IGNORECASE)
_SAMPLES, _SAMPLE_BYTES = 32, 32_768


def slide_name(filename: str) -> str:
    """The file's name without its folder and one known extension. Other dots stay."""
    name = unicodedata.normalize("NFC", re.split(r"[/\\]", filename)[-1])
    # A name that is not UTF-8 could not be written to any table.
    name = name.encode("utf-8", "replace").decode().strip()
    for suffix in (*SLIDE_SUFFIXES, *FEATURE_SUFFIXES):
        if name.lower().endswith(suffix) and len(name) > len(suffix):
            return name[: -len(suffix)].strip()
    return name


def slide_named(cell: str, slides: Collection[str]) -> str:
    """The slide that a table's cell names: as it is, or less an extension or pandas's ".0"."""
    names = (cell, slide_name(cell), re.sub(r"^(\d+)[.,]0+$", r"\1", cell))
    return next((name for name in names if name in slides), names[1])


def find_slides(source: Path) -> dict[str, Path]:
    """Slides by name, from a file, a folder or a table of paths. Two of one name are refused."""
    named, notes = named_slides(source)
    for note in notes:
        log.warning("%s", note)
    if clashes := name_clashes(named):
        raise InputError("\n".join(clashes))
    return dict(sorted(named))


def slides_by_name(source: Path) -> dict[str, list[Path]]:
    """All files of each name, for a folder that may also hold slides of other studies."""
    by_name = defaultdict(list)
    for name, path in named_slides(source)[0]:
        by_name[name].append(path)
    return dict(by_name)


def find_again(name: str, candidates: list[Path], known_fingerprint: str | None) -> Path:
    """The one of a name's files that is the slide, as far as its fingerprint can tell."""
    if len(candidates) == 1:
        return candidates[0]
    if known_fingerprint is None:
        raise InputError(name_clashes((name, path) for path in candidates)[0])
    return next((p for p in candidates if fingerprint(p) == known_fingerprint), candidates[0])


def named_slides(source: Path) -> tuple[list[tuple[str, Path]], list[str]]:
    """Each slide's name and file, and notes on the files in a folder that are passed over."""
    files = list(walk(source)) if source.is_dir() else []
    objects = _dicom_files(files)
    paths = _without_parts(_slide_paths(source, files, objects))
    objects = objects if files else _dicom_files(paths)
    companions = (
        companion_pictures({path: slide_name(path.name) for path in paths}) if files else set()
    )
    paths = [path for path in paths if path not in companions]
    dicom = [path for path in paths if path in objects]
    others = [(slide_name(path.name), path) for path in paths if path not in objects]
    unknown = [
        p for p in files if not (p.name.lower().endswith(SLIDE_SUFFIXES) or p.absolute() in objects)
    ]
    named = others + [(slide_name(name), path) for name, path in dicom_slides(dicom)]
    return named, passed_over_notes(companions, unknown)


def _dicom_files(paths: Iterable[Path]) -> set[Path]:
    possible = [path.absolute() for path in paths if not is_no_slide(path)]
    return set(compress(possible, map_files(is_dicom, possible)))


def holds_scans(source: Path) -> bool:
    paths = list(walk(source)) if source.is_dir() else [source]
    names = (path.name.lower() for path in paths)
    is_named = any(n.endswith(SLIDE_SUFFIXES) and not n.endswith(PICTURE_SUFFIXES) for n in names)
    return is_named or bool(_dicom_files(paths))


def annotated_slide(path: Path) -> str:
    """The slide after which an annotation file is named, or nothing if it is no such file."""
    match = _ANNOTATION_NAME.fullmatch(path.name)
    return slide_name(match[1]) if match else ""


def find_annotations(source: Path, with_masks: bool = False) -> dict[str, Path]:
    """Annotation files by the name of their slide, which may keep its extension.

    Pictures are taken for masks if that is asked, or if there are no outlines.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist. Give a folder of annotation files.")
    paths = list(walk(source)) if source.is_dir() else [source]
    named = [(slide, path) for path in paths if (slide := annotated_slide(path))]
    outlined, matches = dict(named), ((_MASK_NAME.fullmatch(path.name), path) for path in paths)
    masks = [(s, path) for m, path in matches if m and (s := slide_name(m[1])) not in outlined]
    if with_masks or not named:
        named += masks
    elif masks:
        log.warning(
            "Only the outlines in %s are read, and not %s. If those are label masks, say what "
            "their values mean with --annotation-value.",
            *(source, listing(path.name for _, path in masks)),
        )
    if not named:
        raise InputError(
            f"{source} has no annotations. Files must end in .geojson, .json, .xml, .annotations "
            "or .ndpa, or be masks that end in .png or .tif."
        )
    if clashes := name_clashes(named):
        raise InputError("\n".join(clashes))
    return dict(named)


def _without_parts(paths: list[Path]) -> list[Path]:
    """The paths without the JPEG files in which Hamamatsu's VMS and VMU slides keep pixels."""
    parts = set()
    for index in (path for path in paths if path.suffix.lower() in (".vms", ".vmu")):
        with suppress(InputError):
            names = re.findall(r"=\s*(.+\.jpg)", read_text(index, 1_000_000), re.IGNORECASE)
            parts |= {index.with_name(Path(name).name) for name in names}
    return [path for path in paths if path not in parts]


def _slide_paths(source: Path, files: list[Path], dicom: Collection[Path]) -> list[Path]:
    if source.is_dir():
        paths = [
            p for p in files if p.name.lower().endswith(SLIDE_SUFFIXES) or p.absolute() in dicom
        ]
    elif not source.exists():
        raise InputError(f"{source} does not exist. Give a slide, a folder or a table of paths.")
    elif source.suffix.lower() in TABLE_SUFFIXES:
        table = read_table(source, PATH_COLUMNS)
        column = table.require(PATH_COLUMNS, "a header of 'path'")
        cells = dict.fromkeys(cells[column] for _, cells in table.rows if cells[column])
        paths = [source.parent / Path(cell).expanduser() for cell in cells]
    else:
        paths = [source]
    if not paths:
        raise InputError(
            f"{source} has no slides. Files must end in {listing(SLIDE_SUFFIXES[5:], 14)}. "
            + " ".join(passed_over_notes([], files))
        )
    return [path.absolute() for path in paths]


def name_clashes(named: Iterable[tuple[str, Path]]) -> list[str]:
    """A message for each name that several files share, in any letter case, as on some disks."""
    by_name = defaultdict(list)
    for name, path in named:
        by_name[name.casefold()].append(path)
    return [
        f"These files would all be the slide '{name}': {listing(same)}. Rename or move all but one."
        for name, same in by_name.items()
        if len(same) > 1
    ]


def walk(root: Path) -> Iterator[Path]:
    """Files under a folder, following links once, without litter or patchlight's own output."""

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
        outputs = OWN_SUBFOLDERS if OutputFolder(here).is_ours() else ()
        if here.name == "dicom" and here != root:
            exported = OutputFolder(here.parent).dicom_contents
            folders[:] = [name for name in folders if not exported(name).exists()]
        skipped = (*outputs, *_LITTER_FOLDERS, "lost+found")
        folders[:] = sorted(f for f in folders if not f.startswith(".") and f not in skipped)
        files += [name for name in folders if name.endswith(".zarr")]
        folders[:] = [name for name in folders if not name.endswith(".zarr")]
        yield from (here / name for name in sorted(files) if not name.startswith((".", "~$")))


def size_bytes(path: Path) -> int:
    """0 for a file that cannot be read, which fails when its turn comes."""
    try:
        return sum(part.stat().st_size for part in files_of(path))
    except OSError:
        return 0


def fingerprint(path: Path) -> str:
    """Identifies a slide by its size and a megabyte sampled across it, never by path or time."""
    digest = hashlib.sha256()
    for part in files_of(path):
        size = part.stat().st_size
        digest.update(str(size).encode())
        with part.open("rb") as file:
            for index in range(_SAMPLES):
                file.seek(max(0, size - _SAMPLE_BYTES) * index // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def files_of(path: Path) -> list[Path]:
    is_mirax = path.suffix.lower() == ".mrxs"
    return [path, *(sorted(path.with_suffix("").glob("*.dat")) if is_mirax else [])]
