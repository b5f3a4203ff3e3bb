"""A shared copy's record of its own files, by which the next export keeps those that still hold.

The record travels with the copy, so it has only digests and what the copy shows anyway. It has no
page's size, which would reveal lesions to a blind reader.
"""

import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import Field

from patchlight.errors import StoppedError
from patchlight.store.records import Record, digest, load_record

INDEX = "index.html"
PAGE = "page.js"
CONTENTS = "slides/contents.json"


def slide_folder(copy: Path, number: int) -> Path:
    return copy / "slides" / str(number)


class CopiedFile(Record):
    """A file as it was written. `source_id` identifies all that it was made from."""

    name: str = Field(pattern=r"^\w[\w.-]*$")
    source_id: str
    crc32: int

    @classmethod
    def write(cls, path: Path, data: bytes, source_id: str) -> Self:
        path.write_bytes(data)
        return cls(name=path.name, source_id=source_id, crc32=zlib.crc32(data))

    def read(self, folder: Path) -> bytes | None:
        """The file's bytes in this folder, or None if it is missing or has changed."""
        with suppress(OSError):
            data = (folder / self.name).read_bytes()
            if zlib.crc32(data) == self.crc32:
                return data
        return None


class Block(Record):
    """A JPEG file of cells. Their `places` in it count from the column `left` and the row `top`."""

    file: CopiedFile
    level: int
    left: int
    top: int
    places: list[tuple[int, int]]


class CopiedPixels(Record):
    """The cells that were copied of one slide.

    Attributes:
        choice_id: Identifies all that decided which cells those are.
        edge: The rings around the cells of full resolution, if some tissue has none.
        damaged_stamp: If cells could not be read, it identifies the slide's file as it was then.
    """

    choice_id: str
    blocks: list[Block] = Field(default_factory=list)
    edge: list[list[list[int]]] = Field(default_factory=list)
    damaged_stamp: str | None = None


class CopiedSlide(Record):
    """`pixel_bytes` is the estimated size of all the slide's tissue at full resolution."""

    page: CopiedFile
    pixel_bytes: float
    pixels: CopiedPixels

    @property
    def files(self) -> list[CopiedFile]:
        return [self.page, *(block.file for block in self.pixels.blocks)]


class Contents(Record):
    """slides/contents.json. The slides are in the order of their folders' numbers."""

    format_version: int = 1
    index: CopiedFile
    slides: list[CopiedSlide]
    checksum: str = ""

    @classmethod
    def load(cls, path: Path) -> "Contents | None":
        """The record, or None if it is missing or not as it was saved."""
        contents = load_record(cls, path)
        return contents if contents and contents.checksum == contents._checksum() else None

    def save(self, path: Path) -> None:
        # It counts towards --max-mb, so it is not indented.
        complete = self.model_copy(update={"checksum": self._checksum()})
        path.write_text(complete.model_dump_json(), "utf-8")

    def _checksum(self) -> str:
        return digest(self.model_dump_json(exclude={"checksum"}))


class EarlierCopy:
    """The intact files of the copy in a folder, if there is one, by their `source_id`.

    Attributes:
        slides: Each slide's record, by the id of its page.
        blocks: Each block's record, by the id of its file.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._contents = Contents.load(root / CONTENTS)
        self._intact: dict[str, tuple[Path, CopiedFile]] = {}
        self.slides: dict[str, CopiedSlide] = {}
        self.blocks: dict[str, Block] = {}
        self._is_complete = False
        if self._contents is None:
            return

        listed = [(root, self._contents.index)]
        for number, slide in enumerate(self._contents.slides, 1):
            listed += [(slide_folder(root, number), file) for file in slide.files]
            self.slides[slide.page.source_id] = slide
            self.blocks |= {block.file.source_id: block for block in slide.pixels.blocks}
        intact = [(folder, file) for folder, file in listed if file.read(folder) is not None]
        self._intact = {file.source_id: (folder, file) for folder, file in intact}
        # A page or picture that is not listed may be of a slide that must no longer be sent.
        present = {*root.glob("slides/*/[0-9]*.jpg"), *root.glob(f"slides/*/{PAGE}")}
        unlisted = present - {folder / file.name for folder, file in listed}
        self._is_complete = len(intact) == len(listed) and not unlisted

    def is_current(self, index_id: str, choice_ids: list[str]) -> bool:
        """Whether the copy is exactly this index, and these slides in this order."""
        contents = self._contents
        if contents is None or not self._is_complete or contents.index.source_id != index_id:
            return False
        return [slide.pixels.choice_id for slide in contents.slides] == choice_ids

    def has(self, source_id: str) -> bool:
        return source_id in self._intact

    def forget(self, page_id: str) -> None:
        """Have a slide's page rendered again, and its cells chosen again."""
        del self.slides[page_id]
        self._intact.pop(page_id, None)
        self._is_complete = False

    def read(self, source_id: str) -> bytes:
        folder, file = self._intact[source_id]
        data = file.read(folder)
        if data is None:
            raise self._changed_meanwhile()
        return data

    def keep(self, source_id: str, new_folder: Path) -> CopiedFile:
        """Put a file into the new copy. The earlier copy keeps it too, until it is replaced."""
        folder, file = self._intact[source_id]
        target = new_folder / file.name
        target.unlink(missing_ok=True)
        with suppress(FileNotFoundError):  # The check below reports it.
            try:
                target.hardlink_to(folder / file.name)
            except OSError:  # Memory sticks and many network disks have no hard links.
                shutil.copy2(folder / file.name, target)
        # Another export may have put another slide under the same number.
        if file.read(new_folder) is None:
            raise self._changed_meanwhile()
        return file

    def _changed_meanwhile(self) -> StoppedError:
        return StoppedError(
            f"{self._root} was changed meanwhile, perhaps by another export. Run the command again."
        )
