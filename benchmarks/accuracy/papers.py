"""The two studies of docs/tasks.md on TCGA: made at some hospitals, and tested at the others."""

from functools import partial
from typing import Any

import pandas as pd

import patchlight
from benchmarks.accuracy.tcga import bag_files
from benchmarks.common import WORK, data_folder, print_table, remembered

SEEDS = 3
SURVIVAL = {"task": "survival", "target": "os_days", "event": "os_event", "horizon": "3y"}


def tested_elsewhere(organ: str, seed: int, **settings: Any) -> list[dict[str, Any]]:
    """The metrics out of fold at two thirds of the hospital codes, and then at the rest."""
    table = pd.read_csv(data_folder() / "tcga" / f"{organ}-targets.csv", dtype=str)
    apart = table.site.isin(table.site.drop_duplicates().sample(frac=1 / 3, random_state=seed))
    model, out = (WORK / "runs" / f"papers {organ} {seed}" / name for name in ("model", "new"))
    bags, others = bag_files(organ), table[apart]
    trained = patchlight.train(
        bags, labels=table[~apart], out=model, site="site", workers=1, **settings
    )
    patchlight.predict(model, bags, labels=others, only_listed=True, out=out, workers=1)
    return [trained.metrics, patchlight.evaluate(out, labels=others, site="site").metrics]


def shown(figures: dict[str, Any], key: str) -> str:
    return "{:.3f} ({:.3f} to {:.3f})".format(figures[key], *figures["intervals"][key])


def screening(seed: int) -> list[object]:
    study = partial(tested_elsewhere, "breast", seed, target="ER", sensitivity=0.95)
    own, new = (metrics["patient"] for metrics in remembered(f"papers/breast {seed}", study))
    figures = (shown(new, key) for key in ("sensitivity", "specificity", "auroc"))
    return [own["n"], f"{own['sensitivity']:.3f}", new["n"], *figures]


def prognosis(seed: int) -> list[object]:
    study = partial(tested_elsewhere, "kidney", seed, covariate=["age", "stage"], **SURVIVAL)
    own, new = remembered(f"papers/kidney {seed}", study)
    added, at = new["added_value"]["c_index"], new["patient"]["horizons"]["3y"]
    return [
        f"{own['patient']['n']}, {new['patient']['n']}",
        *(f"{new[model]['c_index']:.3f}" for model in ("clinical_model", "image_model", "patient")),
        "{:+.3f} ({:.3f} to {:.3f})".format(added["difference"], *added["interval"]),
        f"{at['expected']:.3f}",
        shown(at, "observed"),
    ]


def main() -> None:
    header = ["Patients", "Sensitivity out of fold", "Patients elsewhere"]
    print_table([*header, "Sensitivity", "Specificity", "AUROC"], map(screening, range(SEEDS)))
    header = ["Patients here, elsewhere", "Clinical", "Image", "Combined", "Added value"]
    print_table([*header, "Expected by 3y", "Observed"], map(prognosis, range(SEEDS)))


if __name__ == "__main__":
    main()
