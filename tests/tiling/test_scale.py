import numpy as np
import pytest
import tifffile
from PIL import Image

from patchlight import ScaleError, SlideError
from patchlight.tiling import Slide
from patchlight.tiling.reader import Level, choose_sampling
from tests.slides import mean_error, scene, texture, whole, write_philips, write_svs, write_tiff

PIXELS = scene()


def mpp_of(path, **options):
    with Slide(path, **options) as slide:
        return slide.mpp


def test_an_unscaled_slide_names_the_remedy_and_takes_a_given_scale(tmp_path):
    path = write_tiff(tmp_path / "a.tiff", PIXELS, mpp=None)
    with pytest.raises(ScaleError, match="--slide-mpp"):
        Slide(path)
    with Slide(path, fallback_mpp=0.25) as slide:
        assert (slide.mpp, slide.mpp_source) == (0.25, "fallback")


def test_a_fallback_yields_to_the_header_and_a_given_scale_does_not(tmp_path):
    path = write_tiff(tmp_path / "a.tiff", PIXELS)
    assert (mpp_of(path, fallback_mpp=0.25), mpp_of(path, mpp=0.25)) == (0.5, 0.25)


@pytest.mark.parametrize(("stated", "mpp"), [("0,499", 0.499), ("n/a", 0.25)])
def test_an_ome_scale_with_a_comma_or_with_no_number(tmp_path, stated, mpp):
    path = tmp_path / "a.ome.tif"
    tifffile.imwrite(path, PIXELS, metadata={"PhysicalSizeX": 0.125, "PhysicalSizeY": 0.125})
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace("0.125", stated).encode())
    assert mpp_of(path, fallback_mpp=0.25) == mpp


def test_an_unreadable_slide_is_not_called_unscaled(tmp_path):
    path = write_svs(tmp_path / "a.svs", PIXELS, header="")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(SlideError, match=r"damaged") as caught:
        Slide(path)
    assert not isinstance(caught.value, ScaleError)


@pytest.mark.parametrize(
    "header", ["|AppMag = 20.000000|MPP = 0,4990", "|User = Jos\xe9|MPP = 0.499"]
)
def test_aperio_headers_in_other_locales_read_the_same_by_either_reader(tmp_path, header):
    description = b"Aperio Image Library v12\n" + header.encode("latin-1")
    tifffile.imwrite(tmp_path / "strips.svs", PIXELS, description=description, metadata=None)
    assert mpp_of(write_svs(tmp_path / "a.svs", PIXELS, header)) == 0.499
    assert mpp_of(tmp_path / "strips.svs") == 0.499


def test_the_scale_in_philips_xml(tmp_path):
    assert mpp_of(write_philips(tmp_path / "a.tiff", PIXELS)) == 0.5


@pytest.mark.parametrize(
    ("count", "unit"), [(72, "INCH"), (96, "INCH"), (10, "CENTIMETER"), (400_000, "CENTIMETER")]
)
def test_an_absurd_scale_is_refused_with_its_tag(tmp_path, count, unit):
    path = write_tiff(tmp_path / "a.tiff", PIXELS, resolution=(count, count), resolutionunit=unit)
    with pytest.raises(ScaleError, match=f"resolution {count} pixels per.*--slide-mpp"):
        Slide(path)


def test_a_scale_that_contradicts_the_objective_is_refused(tmp_path):
    with pytest.raises(ScaleError, match="40x objective"):
        Slide(write_svs(tmp_path / "a.svs", PIXELS, "|AppMag = 40|MPP = 2.5"))


@pytest.mark.parametrize("tile", [(128, 128), None])
@pytest.mark.parametrize(
    ("rational", "unit"), [((4_000_000, 100), 3), ((101_600, 1), 2), ((4000, 1), 4)]
)
def test_rational_resolutions_in_any_unit(tmp_path, rational, unit, tile):
    path = write_tiff(tmp_path / "a.tiff", PIXELS, downsamples=(1,), resolutionunit=unit, tile=tile)
    # Set afterwards, since the writer would cancel the denominator.
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        for name in ("XResolution", "YResolution"):
            tiff.pages[0].tags[name].overwrite(rational)
    assert mpp_of(path) == 0.25


@pytest.mark.parametrize(("size", "unit"), [(0.25, "µm"), (250, "nm"), (0.00025, "mm")])
def test_ome_scales_in_any_unit(tmp_path, size, unit):
    sizes = {f"PhysicalSize{a}{end}": v for a in "XY" for end, v in (("", size), ("Unit", unit))}
    tifffile.imwrite(tmp_path / "a.ome.tif", PIXELS, metadata=sizes)
    assert mpp_of(tmp_path / "a.ome.tif") == 0.25


def test_nearly_square_pixels_pass_and_others_are_refused(tmp_path):
    def written(x, y):
        return write_tiff(tmp_path / "a.tiff", PIXELS, resolution=(1e4 / x, 1e4 / y))

    assert mpp_of(written(0.24253, 0.24265)) == pytest.approx(0.24259)
    with pytest.raises(ScaleError, match="not square"):
        Slide(written(0.25, 0.30))


@pytest.mark.parametrize(
    ("mpp", "downsamples"),
    [(0.25, (1, 4, 16)), (0.25, (1, 2, 4)), (0.226, (1, 4)), (0.265, (1, 4)), (0.33, (1, 4))],
)
def test_any_scan_of_one_scene_gives_the_same_field_of_view(tmp_path, mpp, downsamples):
    truth = texture(512, 512, grain_px=16)
    side = round(512 * 0.5 / mpp)
    scan = np.asarray(Image.fromarray(truth).resize((side, side), Image.Resampling.BICUBIC))
    with Slide(write_tiff(tmp_path / "a.tiff", scan, mpp, downsamples)) as slide:
        assert slide.grid(0.5, 256).footprint_px * mpp == pytest.approx(128, abs=0.3)
        assert mean_error(whole(slide, 0.5), truth[:256, :256]) < 1.5


def test_a_downsample_a_hair_over_the_request_is_fine_enough():
    levels = tuple(Level(1, 1, downsample) for downsample in (1, 4.0003, 16.004, 64.08))
    assert [choose_sampling(levels, asked).level for asked in (4, 64, 3.7)] == [1, 3, 0]
