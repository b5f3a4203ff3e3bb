"""Several scanned regions of one file, laid side by side as one slide."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from patchlight.tiling.cutter import cut_squares
from patchlight.tiling.reader import Box, Level, Pixels, Reader, Tiles

TILE_PX = 1024
# No patch can lie on two scenes.
GAP_PX = 2048


def side_by_side(scenes: Sequence[Reader]) -> Reader:
    return scenes[0] if len(scenes) == 1 else _Scenes(scenes)


class _Scenes(Reader):
    """The first scene keeps its own coordinates. Only levels that all scenes have are kept."""

    def __init__(self, scenes: Sequence[Reader]) -> None:
        first, sizes = scenes[0].header, [scene.header.levels[0][:2] for scene in scenes]
        *lefts, end = accumulate((width + GAP_PX for width, _ in sizes), initial=0)
        width, height = end - GAP_PX, max(height for _, height in sizes)
        offered = (level.downsample for level in first.levels)
        steps = [step for step in offered if all(_alike(scene, step) for scene in scenes)]
        note = (
            f"The file's {len(scenes)} scanned regions are read side by side, the largest first. "
            "Only that one has the same coordinates in other programs."
        )
        self._scenes, self._lefts = scenes, lefts
        self.header = replace(
            first,
            levels=tuple(Level(round(width / step), round(height / step), step) for step in steps),
            bounds=Box(0, 0, width, height),
            qupath_views=tuple(
                Box(left, 0, *size) for left, size in zip(lefts, sizes, strict=True)
            ),
            notes=(note, *first.notes),
        )

    def tiles(self, level: int, reduction: int) -> Tiles:
        chosen, background = self.header.levels[level], self.header.background
        parts = [
            (round(left / chosen.downsample), scene.tiles(_alike(scene, chosen.downsample)[0], 1))
            for left, scene in zip(self._lefts, self._scenes, strict=True)
        ]

        def read(column: int, row: int) -> Pixels:
            pixels = np.full((TILE_PX, TILE_PX, 3), background, np.uint8)
            for left, tiles in parts:
                x, y = column * TILE_PX - left, row * TILE_PX
                if -TILE_PX < x < tiles.level.width_px and y < tiles.level.height_px:
                    plain = {"shrink": 1, "size_px": TILE_PX, "threads": 1}
                    ((square,),) = cut_squares(
                        tiles,
                        np.array([[x, y]]),
                        TILE_PX,
                        background=background,
                        damaged=None,
                        **plain,
                    )
                    inside = slice(max(-x, 0), tiles.level.width_px - x)
                    pixels[:, inside] = square[:, inside]
            return pixels

        return Tiles(chosen, TILE_PX, TILE_PX, read)

    def close(self) -> None:
        for scene in self._scenes:
            scene.close()


def _alike(scene: Reader, downsample: float) -> list[int]:
    """The scene's levels that have about this downsample."""
    levels = enumerate(scene.header.levels)
    return [index for index, level in levels if abs(level.downsample / downsample - 1) < 0.01]
