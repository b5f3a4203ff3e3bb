import numpy as np
import pytest
from hypothesis import given, strategies as st

from patchlight import InputError, ScaleError, read_features
from patchlight.tiling import Slide
from patchlight.tiling.grid import lay_grid
from patchlight.tiling.reader import Box, Header, Level


def header(bounds, downsamples=(1.0,)):
    width, height = bounds.x + bounds.width, bounds.y + bounds.height
    levels = tuple(Level(int(width / d), int(height / d), d) for d in downsamples)
    return Header("test", levels, bounds, None)


@given(
    bounds=st.builds(Box, *[st.integers(0, 50_000)] * 2, *[st.integers(1, 9000)] * 2),
    slide_mpp=st.floats(0.12, 1.0),
    mpp=st.sampled_from([0.5, 1.0, 2.0]),
    overlap=st.sampled_from([0, 0.25, 0.5]),
    downsamples=st.sampled_from([(1.0,), (1.0, 2.0005, 4.001), (1.0, 4.0003, 16.004)]),
)
def test_the_grid_covers_the_bounds_with_patches_of_the_asked_size(
    bounds, slide_mpp, mpp, overlap, downsamples
):
    grid = lay_grid(header(bounds, downsamples), slide_mpp, mpp, 224, overlap)
    slack = max(1, 1.03 * mpp / slide_mpp) + 1
    assert grid.footprint_px * slide_mpp == pytest.approx(224 * mpp, rel=0.006)
    assert np.array_equal(grid.coords, np.unique(grid.coords[:, ::-1], axis=0)[:, ::-1])
    for axis in (0, 1):
        starts, (low, length) = np.unique(grid.coords[:, axis]), bounds[axis::2]
        assert abs(starts[0] - low) <= slack
        assert starts[-1] - slack < low + length <= starts[-1] + grid.footprint_px + slack
        assert np.diff(starts) == pytest.approx(grid.footprint_px * (1 - overlap), abs=slack)


def test_an_absurd_number_of_patches_is_refused():
    with pytest.raises(ScaleError, match="limit"):
        lay_grid(header(Box(0, 0, 200_000, 200_000)), 1.0, 0.5, 16, 0.5)


def test_the_tissue_grid_is_that_of_extraction(trained, cohort):
    with Slide(cohort / "slides" / "s01.tiff") as slide:
        grid = slide.tissue_grid(mpp=1.0, size_px=32)
        assert np.array_equal(grid.coords, read_features(trained, "s01").coords)
        assert len(grid) < len(slide.grid(1.0, 32)) == len(slide.tissue_grid(1.0, 32, min_tissue=0))
        with pytest.raises(InputError, match="overlap"):
            slide.tissue_grid(overlap=50)
