"""`explore` and `similar` on real tissue: OCELOT against its masks, and the kidney's hospitals."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import patchlight
from benchmarks.accuracy import ocelot
from benchmarks.common import WORK, data_folder, print_table
from patchlight.addons.explore.collection import SlideCollection
from patchlight.addons.explore.survey import sample_cohort
from patchlight.concurrency import silent
from patchlight.features.geometry import features_behind

RUNS = WORK / "runs" / "exploring"
SHUFFLES, QUERIES, COPIES = 40, 20, 8
CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "saved again": lambda image: image,
    "shifted by half a patch": lambda image: image.crop((72, 72, *image.size)),
    "turned half round": lambda image: image.rotate(180),
}


def types() -> None:
    """Each type's evidence, beside its share of patches that are cancer by the masks."""
    trained, table = WORK / "runs" / "ocelot by hospital 0", ocelot.fields()
    if not trained.exists():
        patchlight.train(
            ocelot.extracted(), labels=table, out=trained, heatmaps="none", **ocelot.BY_HOSPITAL
        )
    found = patchlight.explore(trained, labels=table, by=["site", "organ"], out=RUNS / "ocelot")
    # No file has each patch's type, so the same types are fitted again.
    features, patients = (
        features_behind(trained),
        dict(zip(table.slide, table.patient, strict=True)),
    )
    fitted = sample_cohort(SlideCollection(features, patients, 1, silent), None, 0)[1].types
    patches = pd.concat(
        pd.DataFrame({"slide": s, "type": fitted.of(file) + 1, "share": ocelot.cancer_shares(s)})
        for s, file in features.files.items()
    )
    shares = pd.crosstab(patches.slide, patches.type, normalize="index")
    assert np.allclose(shares, pd.read_csv(RUNS / "ocelot" / "clusters.csv", index_col="slide"))
    known = patches.dropna()
    is_cancer = known.share >= 0.5
    cancer, driver = is_cancer.groupby(known.type).mean(), found.metrics["drivers"]["outputs"][0]
    print_table(
        ["Type", "Mean evidence", "95% interval", "Cancer by the masks"],
        [
            [
                t["type"],
                f"{t['evidence']:+.2f}",
                "{:+.2f} to {:+.2f}".format(*t["interval"]),
                f"{cancer[t['type']]:.0%}",
            ]
            for t in driver["types"]
        ],
    )
    evidence = pd.Series({one["type"]: one["evidence"] for one in driver["types"]})
    print(f"All patches: {is_cancer.mean():.0%}. Spearman: {evidence.corr(cancer, 'spearman'):.2f}")
    for side in ("strongest_for", "strongest_against"):
        print(
            side,
            "cancer:",
            sum(_is_cancer(**patch) for patch in driver[side]),
            "of",
            len(driver[side]),
        )
    parts = pd.read_csv(RUNS / "ocelot" / "cluster-evidence.csv")
    print(
        "Largest error of a sum:",
        (parts.filter(like="type_").sum(axis=1) - parts.total).abs().max(),
    )


def _is_cancer(slide: str, x: int, y: int) -> bool:
    row = (ocelot.features(slide).coords == (x, y)).all(axis=1).argmax()
    return bool(ocelot.cancer_shares(slide)[row] >= 0.5)


def search() -> None:
    """How often a patch's hits are cancer if it is, and a field's hits are of its organ."""
    table, rng, rows = ocelot.fields().set_index("slide", drop=False), np.random.default_rng(0), []
    named = {"labels": ocelot.fields(), "out": RUNS / "similar", "top": 5, "by": "organ"}
    for slide in table.slide.sample(QUERIES, random_state=0):
        bag, shares = ocelot.features(slide), ocelot.cancer_shares(slide)
        row = rng.choice(np.flatnonzero(~np.isnan(shares)))
        at, others = (
            bag.coords[row] + bag.footprint_px // 2,
            table[table.patient != table.patient[slide]],
        )
        patches = patchlight.similar(ocelot.extracted(), slide=slide, at=at, **named).metrics[
            "hits"
        ]
        fields = patchlight.similar(ocelot.extracted(), slide=slide, **named).metrics["hits"]
        rows.append(
            {
                "query is cancer": shares[row] >= 0.5,
                "hits are cancer": np.mean(
                    [_is_cancer(h["slide"], h["x"], h["y"]) for h in patches]
                ),
                "same organ": np.mean([hit["organ"] == table.organ[slide] for hit in fields]),
                "by chance": np.mean(others.organ == table.organ[slide]),
            }
        )
    frame = pd.DataFrame(rows)
    print(frame.groupby("query is cancer")["hits are cancer"].agg(["mean", "size"]).round(2))
    print(frame[["same organ", "by chance"]].mean().round(2))


def duplicates() -> None:
    """Changed copies of some fields are encoded, and hidden among the 270."""
    folder, slides = RUNS / "copies", iter(ocelot.fields().slide.sample(frac=1, random_state=0))
    (folder / "images").mkdir(parents=True, exist_ok=True)
    copies = {change: [next(slides) for _ in range(COPIES)] for change in CHANGES}
    for change, names in copies.items():
        for name in names:
            image = Image.open(next((data_folder() / "ocelot" / "images").glob(f"{name}.*")))
            CHANGES[change](image).save(folder / "images" / f"{name}-copy.jpg", quality=90)
    patchlight.extract(
        folder / "images", out=folder / "out", slide_mpp=float(ocelot.fields().mpp[0])
    )
    for source in (ocelot.extracted(), folder / "out"):
        shutil.copytree(source / "features", folder / "all", dirs_exist_ok=True)
    found = patchlight.explore(folder / "all", out=folder / "explored").metrics["duplicates"]
    pairs = {tuple(pair["slides"]) for pair in found}
    rows = [
        [c, sum((n, f"{n}-copy") in pairs for n in names), COPIES] for c, names in copies.items()
    ]
    print_table(["Copy", "Found", "Of"], rows)
    print("Other pairs:", [pair for pair in pairs if pair[1] != f"{pair[0]}-copy"])


def kidney_bags() -> Path:
    folder, tcga = RUNS / "kidney bags", data_folder() / "tcga"
    if not folder.exists():
        folder.mkdir(parents=True)
        arrays = dict(np.load(tcga / "kidney.npz"))
        for row, slide in enumerate(pd.read_csv(tcga / "kidney.csv").slide_id):
            np.save(folder / f"{slide}.npy", arrays["X"][arrays["bag"] == row])
    return folder


def kidney() -> None:
    """All hospitals, and the three largest of clear-cell cancer, beside their shuffled codes."""
    table = pd.read_csv(data_folder() / "tcga" / "kidney.csv", dtype=str)
    largest = table[table.label == "CCRCC"].site.value_counts().index[:3]
    rows = []
    for name, part in (("all", table), ("three", table[table.site.isin(largest)])):
        sites, rng = part.groupby("case_id").site.first(), np.random.default_rng(0)
        shuffled = {
            f"shuffled {n}": part.case_id.map(
                dict(zip(sites.index, rng.permutation(sites), strict=True))
            )
            for n in range(SHUFFLES if name == "three" else 1)
        }
        labels, named = (
            part.assign(**shuffled),
            {"only_listed": True, "out": RUNS / f"kidney {name}"},
        )
        found = patchlight.explore(
            kidney_bags(), labels=labels, by=["site", *shuffled], **named
        ).metrics
        site, *others = found["predictable"].values()
        accuracy = np.mean([one["balanced_accuracy"] for one in others])
        called = sum(one["interval"][0] > one["chance"] for one in others)
        figures = (
            f"{value:.3f}" for value in (site["balanced_accuracy"], site["chance"], accuracy)
        )
        rows.append([len(site["values"]), site["patients"], *figures, f"{called} of {len(others)}"])
        print(*found["cautions"], sep="\n")
    print_table(["Sites", "Patients", "Site", "Chance", "Shuffled", "Called above chance"], rows)


STUDIES = {study.__name__: study for study in (types, search, duplicates, kidney)}

if __name__ == "__main__":
    for study in sys.argv[1:] or STUDIES:
        STUDIES[study]()
