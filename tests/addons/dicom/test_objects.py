import json
import shutil

import highdicom
import numpy as np
import openslide
import pydicom
import pytest
import shapely

import patchlight
from patchlight import InputError
from patchlight.addons.dicom.names import short
from patchlight.addons.dicom.objects import _one_ring
from patchlight.cohort.slide_files import find_slides
from tests.addons.dicom.conftest import AWKWARD, lopsided
from tests.addons.dicom.objects import (
    PATIENT,
    lying_on,
    outlines,
    planes,
    results,
    said,
    to_pixels,
    verified,
    write_series,
)
from tests.cohorts import by_slide, read_csv, snapshot, train, write_bags, write_csv
from tests.slides import MARKER, mean_error, scene, write_svs
from tests.store.test_stored_studies import STORED, unpacked

PATCH_PX = 64
LESION = (576, 128, 832, 320)


def image_of(out, slide):
    converted = out / "dicom" / slide / "slide" / "level-0.dcm"
    return pydicom.dcmread(
        converted if converted.exists() else out.parent / "slides" / slide / "1.dcm"
    )


def uids(out):
    objects = map(pydicom.dcmread, sorted(out.glob("dicom/**/*.dcm")))
    return {
        o.filename.removeprefix(f"{out}/dicom/"): (o.SeriesInstanceUID, o.SOPInstanceUID)
        for o in objects
    }


def predict(model, slides, out, **settings):
    return patchlight.predict(model, slides, out=out, workers=1, device="cpu", **settings)


@pytest.mark.parametrize("slide", ["turned", "aperio", "leica"])
def test_the_hot_region_and_its_outline_lie_on_the_lesions_pixels(exported, slide):
    image = image_of(exported, slide)
    made = results(exported, slide)
    dark = np.argwhere(planes(image)[0][..., 0] < 170)[:, ::-1]
    lesion = np.quantile(dark, (0.002, 0.998), axis=0).ravel()
    np.testing.assert_allclose(lesion, LESION, atol=4)

    hot = lying_on(planes(made["heatmap-1"])[0] > 127, made["heatmap-1"], image)
    (ring,) = outlines(made["findings"].AnnotationGroupSequence[0])
    for points in (hot, to_pixels(ring, image)):
        # The lesion's edges are those of patches, so a fraction of one is allowed.
        np.testing.assert_allclose([*points.min(0), *points.max(0)], lesion, atol=PATCH_PX / 4)
    assert not shapely.LinearRing(ring).is_ccw


def test_the_map_and_the_measurements_are_the_stored_ones(exported):
    made = results(exported, "turned")
    scores = patchlight.read_scores(exported, "turned")
    x, y = ((scores[axis] + PATCH_PX // 2) // 8 for axis in "xy")
    inside = (x > 8) & (x < 115) & (y > 8) & (y < 65)  # Glass is left at 0.
    found = planes(made["heatmap-1"])[0][y[inside], x[inside]] / 255
    np.testing.assert_allclose(found, scores["p_tumor"][inside], atol=0.003)
    (row,) = (row for row in read_csv(exported / "lesions.csv") if row["slide"] == "turned")
    annotations = highdicom.ann.annread(made["findings"].filename)
    names, values, _ = annotations.get_annotation_group(number=1).get_measurements()
    measured = dict(zip((name.meaning for name in names), values[0], strict=True))
    for name, column in {"Area": "area_mm2", "Peak probability": "peak_probability"}.items():
        assert measured[name] == pytest.approx(float(row[column]), rel=1e-4)


def test_results_join_the_slides_study_and_name_the_model_and_their_purpose(exported):
    record = json.loads((exported / "results" / "turned.json").read_text())
    image = image_of(exported, "turned")
    made = results(exported, "turned")
    assert [o.Modality for o in made.values()] == ["ANN", "SEG", "SR"]
    assert not (exported / "dicom" / "turned" / "slide").exists()
    for name, result in made.items():
        assert (result.PatientName, result.PatientID) == (PATIENT, MARKER)
        assert result.StudyInstanceUID == image.StudyInstanceUID
        assert result.AccessionNumber == image.AccessionNumber
        assert name == "report" or result.FrameOfReferenceUID == image.FrameOfReferenceUID
        assert record["model_id"] in result.SeriesDescription
        assert "Research only" in result.SeriesDescription
    assert made["findings"].SpecimenDescriptionSequence[0].SpecimenShortDescription == "Côlon"
    words = list(said(made["report"]))
    assert made["report"].ContentTemplateSequence[0].TemplateIdentifier == "1500"
    assert ("Prediction", "tumor") in words
    assert [text for name, text in words if name == "Caution"] == record["cautions"] != []
    assert dict(words)["Probability of tumor"] == pytest.approx(
        record["probabilities"]["tumor"], 1e-5
    )


def test_no_other_output_has_the_patient_and_a_conversion_has_no_label(exported):
    for path in (path for path in exported.rglob("*") if path.is_file()):
        if path.parent != exported / "dicom" / "turned" / "results":
            for secret in (MARKER.encode(), PATIENT.encode(), PATIENT.encode("latin-1")):
                assert secret not in path.read_bytes(), path
    levels = [pydicom.dcmread(path) for path in (exported / "dicom" / "aperio" / "slide").iterdir()]
    assert {(o.ImageType[2], o.PatientID, o.ContainerIdentifier) for o in levels} == {
        ("VOLUME", "patchlight-aperio", "aperio")
    }


def test_a_conversion_keeps_the_scanners_pixels_and_openslide_reads_it(exported):
    whole = ((0, 0), 0, (1000, 600))
    original = openslide.OpenSlide(exported.parent / "slides" / "aperio.svs")
    converted = openslide.OpenSlide(exported / "dicom" / "aperio" / "slide" / "level-0.dcm")
    assert np.array_equal(converted.read_region(*whole), original.read_region(*whole))
    assert float(converted.properties["openslide.mpp-x"]) == 0.5
    small = (np.asarray(s.read_region((0, 0), 1, (250, 150))) for s in (converted, original))
    assert mean_error(*small) < 2


def test_each_level_of_a_larger_slide_shows_the_same_picture(large_result, tmp_path):
    out = shutil.copytree(large_result, tmp_path / "out")
    patchlight.export(out, to="dicom")
    converted = openslide.OpenSlide(out / "dicom" / "large" / "slide" / "level-0.dcm")
    original = openslide.OpenSlide(large_result.parent / "large.tiff")
    assert converted.level_dimensions == original.level_dimensions
    for level in (1, 2):
        whole = ((0, 0), level, original.level_dimensions[level])
        assert mean_error(*(np.asarray(s.read_region(*whole)) for s in (converted, original))) < 3


def test_dciodvfy_finds_no_error(exported, task_folders):
    paths = [p for out in (exported, *task_folders.values()) for p in out.glob("dicom/**/*.dcm")]
    verdicts = {path: verified(path) for path in paths}
    assert {path: errors for path, (_, errors) in verdicts.items() if errors} == {}
    assert {kind for kind, _ in verdicts.values()} == {
        "VLWholeSlideMicroscopyImage",
        "Segmentation",
        "ParametricMap",
        "MicroscopyBulkSimpleAnnotations",
        "Comprehensive3DSR",
    }


def test_the_same_result_gives_the_same_objects_and_only_damage_is_written_again(
    exported, exported_copy
):
    before = snapshot(exported_copy)
    patchlight.export(exported_copy, to=["dicom", "json"])
    assert snapshot(exported_copy) == before
    shutil.rmtree(exported_copy / "dicom" / "aperio")
    (exported_copy / "dicom" / "turned" / "results" / "report.dcm").write_bytes(b"cut")
    patchlight.export(exported_copy, to="dicom")
    assert uids(exported_copy) == uids(exported)
    for path in exported.glob("dicom/*/results/*"):
        assert (exported_copy / path.relative_to(exported)).read_bytes() == path.read_bytes()
    everything = [uid for _, uid in uids(exported).values()]
    assert len(set(everything)) == len(everything)


def test_a_new_caution_changes_the_report_alone_even_if_the_original_is_gone(
    exported, exported_copy
):
    path = exported_copy / "outcomes" / "aperio.json"
    changes = {"caution_codes": ["red_stroke"], "path": "/gone/aperio.svs"}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert not patchlight.export(exported_copy, to="dicom").failed
    changed = uids(exported_copy).items() - uids(exported).items()
    assert [name for name, _ in changed] == ["aperio/results/report.dcm"]


def test_another_model_clears_the_old_results_and_its_own_join_the_same_study(
    exported, exported_copy, trained, cohort, tmp_path
):
    settings = {"folds": 2, "seed": 1, "epochs": 2, "model": "attention", "workers": 1}
    patchlight.train(trained, labels=cohort / "labels.csv", out=tmp_path / "other", **settings)
    predict(tmp_path / "other", exported.parent / "slides", exported_copy, overwrite=True)
    assert not [*exported_copy.glob("dicom/*/results"), *exported_copy.glob("results/aperio.json")]
    assert not patchlight.export(exported_copy, to="dicom").failed
    old, new = (uids(out) for out in (exported, exported_copy))
    for name in old.keys() & new.keys():
        assert set(old[name]).isdisjoint(new[name]) == ("/results/" in name)
    made = results(exported_copy, "aperio")
    assert made["report"].StudyInstanceUID == image_of(exported, "aperio").StudyInstanceUID
    assert "Attention" in made["heatmap-1"].ContentDescription


@pytest.mark.parametrize(
    ("task", "number", "maps"),
    [
        ("survival", "risk", 1),
        ("regression", "value", 1),
        ("ordinal", "Probability of G2", 1),
        ("multilabel", "Threshold for TP53", 2),
    ],
)
def test_each_task_has_a_report_and_signed_maps(task_folders, task, number, maps):
    out = task_folders[task]
    made = results(out, "s100")
    record = json.loads((out / "results" / "s100.json").read_text())
    words = dict(said(made.pop("report")))
    assert (words["Prediction"], len(made)) == (record["prediction"], maps)
    assert isinstance(words[number], float)
    scores = patchlight.read_scores(out, "s100")
    evidence = [values for name, values in scores.items() if name.startswith("evidence_")]
    for image, expected in zip(made.values(), evidence, strict=True):
        (mapping,) = image.SharedFunctionalGroupsSequence[0].RealWorldValueMappingSequence
        values = planes(image)[0] * mapping.RealWorldValueSlope + mapping.RealWorldValueIntercept
        found = values[(scores["y"] + 16) // 4, (scores["x"] + 16) // 4]
        assert found.min() < 0 < found.max()
        assert np.corrcoef(found, expected)[0, 1] > 0.9
        if task == "survival":  # Its neutral value is 0, and its unit 1.
            np.testing.assert_allclose(found, 36 * expected, atol=2e-3)
        assert values[-1, -1] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("release", ["v1", "v2", "v2-subtypes"])
def test_an_earlier_releases_folder_gets_records_and_asks_for_its_slides(release, tmp_path):
    out = unpacked(release, tmp_path) / "predicted"
    failed = patchlight.export(out, to=["dicom", "json"]).failed
    assert ["--slide-folder" in reason for reason in failed.values()] == [True, True]
    # The slide is drawn again, and another library may compress it to other bytes.
    slide = write_svs(tmp_path / "slides" / "s21.svs", scene(tumour=True, seed=21))
    path = out / "outcomes" / "s21.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"path": str(slide), "inputs": None}))
    assert not patchlight.export(out, to="dicom", slides="s21").failed
    prediction = by_slide(out / "predictions.csv")["s21"]["prediction"]
    assert dict(said(results(out, "s21")["report"]))["Prediction"] == prediction
    assert planes(results(out, "s21")["heatmap-1"]).std() > 0


def test_features_with_no_slide_get_a_report_alone(tmp_path, caplog):
    shutil.unpack_archive(STORED / "v2-tasks.tar.xz", tmp_path, filter="data")
    out = tmp_path / "survival" / "predicted"
    assert not patchlight.export(out, to="dicom").failed
    (made,) = results(out, "s100").values()
    assert (made.PatientID, verified(made.filename)) == (
        "patchlight-s100",
        ("Comprehensive3DSR", []),
    )
    assert "a report alone" in caplog.text


def test_a_header_that_is_flawed_is_exported_with_a_note(trained, tmp_path, caplog):
    lacking = dict.fromkeys(
        ("PatientID", "ImageOrientationSlide", "TotalPixelMatrixOriginSequence")
    )
    _, coarse = write_series(tmp_path / "bare", lopsided(), **lacking, PatientSex="U")
    predict(trained, coarse, tmp_path / "out")
    assert not patchlight.export(tmp_path / "out", to="dicom").failed
    assert "states no orientation or origin" in caplog.text
    assert results(tmp_path / "out", "4")["heatmap-1"].TotalPixelMatrixColumns == 1000 // 8


def test_real_slides_give_valid_objects(trained, data, tmp_path):
    names = ("CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs", "lymph-node-29um.dcm")
    rows = [{"slide": name, "path": data / "slides" / name, "mpp": 0.25} for name in names]
    table = write_csv(tmp_path / "slides.csv", rows)
    predict(trained, table, tmp_path / "out", labels=table)
    assert patchlight.export(tmp_path / "out", to="dicom").counts["done"] == 3
    assert not any(verified(path)[1] for path in tmp_path.glob("out/dicom/**/*.dcm"))
    converted = tmp_path / "out" / "dicom" / "CMU-1-Small-Region" / "slide" / "level-0.dcm"
    slides = map(openslide.OpenSlide, (converted, rows[0]["path"]))
    assert np.array_equal(*(slide.read_region((0, 0), 0, slide.dimensions) for slide in slides))


def test_a_finer_level_that_arrives_later_is_the_same_slide(trained, tmp_path):
    write_series(tmp_path / "inbox" / "a", lopsided(), steps=(2, 4))
    predict(trained, tmp_path / "inbox", tmp_path / "out")
    finest, _ = write_series(tmp_path / "inbox" / "a", lopsided())
    whole = finest.read_bytes()
    finest.write_bytes(whole[: len(whole) // 2])
    assert predict(trained, tmp_path / "inbox", tmp_path / "out").counts["pending"] == 1
    finest.write_bytes(whole)
    assert predict(trained, tmp_path / "inbox", tmp_path / "out").counts["done"] == 1
    assert by_slide(tmp_path / "out" / "slides.csv")["a"]["mpp"] == "0.5"


def test_a_users_own_files_are_never_replaced_and_ours_are_no_new_slides(exported_copy):
    shutil.rmtree(exported_copy / "dicom" / "aperio")
    (exported_copy / "dicom" / ".contents" / "aperio.json").unlink()
    write_series(exported_copy / "dicom" / "aperio", lopsided())
    (exported_copy / "results" / "leica.json").write_text('{"mine": 1}')
    before = snapshot(exported_copy)
    assert set(patchlight.export(exported_copy, to=["dicom", "json"]).failed) == {"aperio", "leica"}
    assert snapshot(exported_copy) == before
    assert list(find_slides(exported_copy)) == ["aperio"]


def test_the_extra_is_named_if_it_is_missing(tmp_path, monkeypatch):
    write_bags(tmp_path)
    train(tmp_path, epochs=1)
    monkeypatch.setattr("patchlight.addons.dicom.export.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"\[dicom\]"):
        patchlight.export(tmp_path / "out", to="dicom")
    assert patchlight.export(tmp_path / "out", to="json").counts["done"] == 24


def test_importing_the_converter_leaves_pydicom_lenient(exported):
    assert pydicom.config.settings.reading_validation_mode == pydicom.config.WARN


def test_long_and_odd_names_stay_apart(exported):
    names = [short(name) for name in (AWKWARD, AWKWARD + "2", "a\\b", "a_b", "a\nb")]
    assert len(set(names)) == 5
    assert all(len(name.encode()) <= 64 and "\\" not in name for name in names)
    assert results(exported, AWKWARD)["report"].PatientID == short(f"patchlight-{AWKWARD}")


def test_a_lesion_in_parts_and_with_a_hole_is_one_polygon():
    holed = shapely.box(0, 0, 100, 100) - shapely.box(40, 40, 60, 60)
    parts = [holed, shapely.box(100, 100, 150, 150), shapely.box(170, 100, 200, 150)]
    polygon = shapely.Polygon(_one_ring(shapely.MultiPolygon(parts)))
    assert polygon.is_valid
    assert polygon.area == pytest.approx(10_000 + 2_500 + 1_500, rel=0.01)
