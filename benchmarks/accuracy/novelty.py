"""How often slides are flagged as unlike the training cohort, rightly and wrongly."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image, ImageDraw

import patchlight
from benchmarks.accuracy import ocelot
from benchmarks.accuracy.data import RESNET18, mosaic_cohort, mosaic_features
from benchmarks.accuracy.mosaic import trained
from benchmarks.common import WORK, data_folder, print_table, remembered
from patchlight.pipeline.prediction.novelty import fit_novelty

SIDE_PX, RESCALED_SLIDES = 896, 8
DRAWS = 10


def flagged(folder: Path) -> str:
    flags = pd.read_csv(folder / "predictions.csv").unlike_training
    return f"{flags.sum()} of {len(flags)}"


def predicted(model: Path, name: str, slides: Path, **options: Any) -> str:
    out = WORK / "runs" / f"novelty-{name}"
    patchlight.predict(model, slides, out=out, workers=1, **options)
    return flagged(out)


def rescaled(model: Path, factor: float) -> str:
    """The model's own training slides, so that nothing but the scale is new."""
    paths = sorted((mosaic_cohort("train") / "slides").iterdir())[:RESCALED_SLIDES]
    mpp = [factor * (0.495 if path.suffix == ".svs" else 0.2475) for path in paths]
    table = WORK / f"rescaled-{factor}.csv"
    pd.DataFrame({"path": paths, "slide": [p.stem for p in paths], "mpp": mpp}).to_csv(table)
    return predicted(model, f"scale-{factor}", table, labels=table)


def not_tissue() -> Path:
    folder, rng = WORK / "not-tissue", np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    text = Image.new("RGB", (SIDE_PX, SIDE_PX), (235, 190, 215))
    ImageDraw.Draw(text).text(
        (0, 0), "S26-1234 block A1 level 2\n" * 16, (70, 20, 90), font_size=60
    )
    digits = np.load(data_folder() / "papers" / "mnist" / "mnist_5k.npz")["X"][::78][:64]
    pictures = {
        "text": text,
        "noise": Image.fromarray(rng.integers(0, 256, (SIDE_PX, SIDE_PX, 3), np.uint8)),
        "pink-blur": Image.fromarray(rng.normal((200, 130, 180), 20, (16, 16, 3)).astype(np.uint8)),
        "glass": Image.fromarray(rng.normal(240, 2, (SIDE_PX, SIDE_PX)).astype(np.uint8)),
        "digits": Image.fromarray(
            np.block([*map(list, digits.reshape(8, 8, 28, 28))]).astype(np.uint8)
        ),
        **{p.stem: Image.open(p) for p in (data_folder() / "thumbnails").glob("*-no-tissue*")},
    }
    for name, picture in pictures.items():
        picture.convert("RGB").resize((SIDE_PX, SIDE_PX)).save(folder / f"{name}.png")
    return folder


def slide_means(name: str) -> tuple[NDArray, pd.Series]:
    """Each slide's mean feature, and its patient."""
    if name == "OCELOT":
        table = ocelot.fields()
        bags = [ocelot.features(slide).features for slide in table.slide]
        return np.array([bag.mean(axis=0, dtype=float) for bag in bags]), table.patient
    arrays = np.load(data_folder() / "tcga" / f"{name}.npz")
    means = pd.DataFrame(arrays["X"].astype(float)).groupby(arrays["bag"]).mean().to_numpy()
    return means, pd.read_csv(data_folder() / "tcga" / f"{name}.csv").case_id


def real_cohort(name: str, trained_on: int, other: str | None) -> list[object]:
    """The shares that are flagged of the cohort's other patients' slides, and of another's."""
    means, patients = slide_means(name)
    others = slide_means(other)[0] if other else None
    ordinary, foreign = [], []
    for draw in range(DRAWS):
        chosen = np.random.default_rng(draw).permutation(patients.unique())[:trained_on]
        is_seen = patients.isin(chosen).to_numpy()
        meter = fit_novelty(means[is_seen], list(patients[is_seen]), seed=0)
        assert meter
        ordinary.append(np.mean(meter.novelty(means[~is_seen]) > 1))
        if others is not None:
            foreign.append(np.mean(meter.novelty(others) > 1))
    of_other = f"{np.mean(foreign):.0%}" if foreign else ""
    return [name, trained_on, f"{np.mean(ordinary):.1%}", of_other]


def main() -> None:
    model = trained(RESNET18, {"model": "conjunctive"}, seed=0)
    cases = {
        "Held-out slides of the training cohort": partial(flagged, model),
        "Training slides, at their true scale": partial(rescaled, model, 1),
        "The same, with half their true mpp": partial(rescaled, model, 0.5),
        "The same, with twice their true mpp": partial(rescaled, model, 2),
        "Images that are not tissue": partial(
            predicted, model, "other", not_tissue(), slide_mpp=0.5, min_tissue=0
        ),
        "The external cohort": partial(
            predicted, model, "external", mosaic_features("external", RESNET18)
        ),
    }
    print_table(
        ["Slides", "Flagged"], ([n, remembered(f"novelty/{n}", f)] for n, f in cases.items())
    )
    cohorts = [
        ("OCELOT", 60, None),
        ("kidney", 60, "breast"),
        ("kidney", 400, "breast"),
        ("breast", 60, "kidney"),
        ("breast", 400, "kidney"),
    ]
    header = ["Cohort", "Training patients", "Other patients flagged", "Other organ flagged"]
    print_table(header, (real_cohort(*cohort) for cohort in cohorts))


if __name__ == "__main__":
    main()
