"""--stain and --views."""

import json

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

import patchlight
from patchlight import InputError
from patchlight.encoding.stain import DYES, macenko, random_stain, robust_macenko
from patchlight.features import bag_store
from patchlight.features.feature_set import find_features
from patchlight.models import Bag, ModelSpec, Schedule, fit, score_bags
from patchlight.tiling.quality import Sample
from tests.cohorts import by_slide, stored_features
from tests.slides import GLASS, mean_error, write_tiff


def section(dyes=DYES, gains=(1, 1), glass=GLASS):
    amounts = np.random.default_rng(0).gamma(0.7, 0.6, (1, 64, 64, 2)).repeat(8, 1).repeat(8, 2)
    return (glass * np.exp(-(amounts * gains) @ dyes)).round().astype(np.uint8)


OTHER_LAB = {"dyes": DYES + np.array([[0.1, 0, -0.1], [-0.1, 0.1, -0.2]]), "gains": (0.6, 1.3)}


def test_two_labs_stains_of_one_section_become_alike_on_cpu_and_device():
    normalised = []
    for lab in ({}, OTHER_LAB | {"glass": (240, 225, 235)}):
        pixels = section(**lab)
        glass = lab.get("glass", GLASS)
        restain = macenko(Sample(pixels, glass).densities(), glass)
        normalised.append(restain.on_cpu(pixels))
        assert mean_error(restain.on_device(torch.tensor(pixels)).numpy(), normalised[-1]) < 0.01
    assert mean_error(*normalised) < 2 < 15 < mean_error(section(), section(**OTHER_LAB))
    assert macenko(Sample(section(gains=(0, 1)), GLASS).densities(), GLASS) is None
    bare = np.full((1, 2, 2, 3), GLASS, np.uint8)
    assert mean_error(random_stain(np.random.default_rng(0), GLASS).on_cpu(bare), bare) == 0


def test_the_stain_is_part_of_the_recipe_and_follows_the_model(tmp_path, tiny, cohort):
    for name, lab in (("a", {}), ("b", OTHER_LAB)):
        padded = np.pad(section(**lab)[0], ((128, 128), (128, 128), (0, 0)), constant_values=243)
        write_tiff(tmp_path / "slides" / f"{name}.tiff", padded)
    model = tmp_path / "model"
    labels = cohort / "labels.csv"
    patchlight.run(
        cohort / "slides", labels=labels, out=model, stain="macenko", folds=2, epochs=1, **tiny
    )
    patchlight.predict(model, tmp_path / "slides", out=tmp_path / "macenko", workers=1)
    patchlight.extract(tmp_path / "slides", out=tmp_path / "none", **tiny)
    gaps = [
        np.subtract(*patchlight.slide_embeddings(tmp_path / s).values())
        for s in ("macenko", "none")
    ]
    assert np.linalg.norm(gaps[0]) < np.linalg.norm(gaps[1]) / 2
    for stain in ("macenko", "none"):
        with h5py.File(tmp_path / stain / "features" / "a.h5") as file:
            assert json.loads(file.attrs["patchlight"])["format_version"] == 3
    with pytest.raises(InputError, match="stain is macenko, not none"):
        patchlight.predict(model, tmp_path / "none", out=tmp_path / "mixed")


@pytest.mark.parametrize("format", ["h5", "zarr"])
def test_views_lie_beside_unchanged_features(tmp_path, tiny, cohort, trained, format, monkeypatch):
    patchlight.extract(cohort / "slides" / "s01.tiff", out=tmp_path, views=2, format=format, **tiny)
    assert stored_features(tmp_path)["s01"] == stored_features(trained)["s01"]
    features = find_features(tmp_path)
    rows = np.array([30, 40])
    in_memory = bag_store.BagStore(features, ["s01"], False, with_views=True).bag(["s01"])
    monkeypatch.setattr(bag_store, "MEMORY_SHARE", 0)
    streamed = bag_store.BagStore(features, ["s01"], False, with_views=True).bag(["s01"])
    assert len({view[rows].tobytes() for view in (in_memory.instances, *in_memory.views)}) == 3
    for view, other in zip(in_memory.views, streamed.views, strict=True):
        np.testing.assert_array_equal(view[rows], other[rows])


def test_asking_for_views_encodes_again_and_the_model_says_that_it_had_them(
    trained_copy, cohort, tiny
):
    named = {"labels": cohort / "labels.csv", "out": trained_copy, "views": 1}
    with pytest.raises(patchlight.InputError, match=r"--views.*--overwrite"):
        patchlight.run(cohort / "slides", **named, **tiny)
    patchlight.run(cohort / "slides", overwrite=True, **named, **tiny)
    assert "1 randomly restained view" in (trained_copy / "report.html").read_text()
    assert all(
        r["label"] == r["prediction"] for r in by_slide(trained_copy / "predictions.csv").values()
    )


def test_training_on_views_unlearns_what_a_stain_changes():
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2

    def instances(label, stain):
        return rng.normal(size=(20, 4)) + np.array([0.7 * label, 3 * stain, 0, 0])

    right = []
    for views in (0, 3):
        bags = [
            Bag(instances(y, y), views=[instances(y, rng.normal(0.5)) for _ in range(views)])
            for y in labels
        ]
        model = fit(
            ModelSpec("instance-mean", (4,), 2), bags, labels, schedule=Schedule(epochs=10)
        ).model
        scores = score_bags(model, [Bag(instances(y, 0.8 - 0.6 * y)) for y in labels])
        right.append(np.mean([scored.bag_logits.argmax() for scored in scores] == labels))
    assert right[0] < 0.3 < 0.7 < right[1]


@pytest.mark.parametrize("kind", ["blood", "pigment"])
def test_a_few_squares_of_another_colour_do_not_lead_the_fit(data, kind):
    def tiles(tissue, pattern):
        paths = sorted((data / "tiles" / "train" / tissue).glob(pattern))
        return [np.asarray(Image.open(path))[:128, :128] for path in paths]

    clean = np.array(tiles("stroma", "p05_*")[:15] + tiles("tumor", "p05_*")[:15])
    blood = [tile for tile in tiles("debris", "*") if tile[..., 0].mean() > 3 * tile[..., 2].mean()]
    odd = blood[:3] if kind == "blood" else np.full_like(clean[:2], (70, 45, 25))
    soiled = np.concatenate([clean, odd])
    plain = [macenko(Sample(squares, GLASS).densities(), GLASS) for squares in (clean, soiled)]
    (of_clean, is_clean_led), (of_soiled, is_led) = (
        robust_macenko(Sample(squares, GLASS).densities_by_square(), GLASS)
        for squares in (clean, soiled)
    )
    assert (is_clean_led, is_led) == (False, True)
    assert np.array_equal(of_clean.matrix, plain[0].matrix)
    right = of_clean.on_cpu(clean)
    assert (
        mean_error(of_soiled.on_cpu(clean), right)
        < 1
        < 8
        < mean_error(plain[1].on_cpu(clean), right)
    )
