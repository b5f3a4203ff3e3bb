"""What `calibrate` buys with 10 and 20 slides of another lab, judged on that lab's other slides."""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import patchlight
from benchmarks.accuracy import ocelot
from benchmarks.accuracy.data import large_bags
from benchmarks.accuracy.large_bags import GEOMETRY
from benchmarks.common import WORK, column, print_table, remembered

DRAWS = 2
# How many background slides, and how many others.
GIVEN = {"none": (0, 0), "10 normal": (10, 0), "5 and 5": (5, 5), "10 and 10": (10, 10)}


def lab(name: str) -> tuple[Path, Path, pd.DataFrame, dict[str, Any]]:
    """The model, and the new lab's features, labels and settings."""
    if name == "OCELOT":
        (ours, theirs), model = ocelot.hospitals_apart(0), WORK / "runs" / "ocelot two thirds"
        patchlight.train(ocelot.extracted(), labels=ours, out=model, heatmaps="none", workers=1)
        return model, ocelot.extracted(), theirs, {"workers": 1}
    cohort, model = large_bags("train", 100, 64, 256), WORK / "runs" / "large 256 features 0"
    patchlight.train(
        cohort / "features", labels=cohort / "labels.csv", out=model, heatmaps="none", **GEOMETRY
    )
    other = large_bags("other-lab", 60, 64, 256)
    return model, other / "features", pd.read_csv(other / "labels.csv"), GEOMETRY


def measure(name: str, given: str, draw: int) -> dict[str, float]:
    (model, features, table, settings), out = (
        lab(name),
        WORK / "runs" / f"lab {name} {given} {draw}",
    )
    table = table.sample(frac=1, random_state=draw)
    sides = table[table.label == "normal"], table[table.label != "normal"]
    if any(GIVEN[given]):
        chosen = pd.concat(side[:count] for side, count in zip(sides, GIVEN[given], strict=True))
        patchlight.calibrate(model, features, labels=chosen, out=out, overwrite=True, **settings)
        model = out
    tested, predicted = pd.concat(side[10:40] for side in sides), Path(f"{out} predicted")
    patchlight.predict(
        model, features, labels=tested, only_listed=True, out=predicted, heatmaps="none", **settings
    )
    rows = pd.read_csv(predicted / "predictions.csv").set_index("slide").loc[tested.slide]
    is_normal = (tested.label == "normal").to_numpy()
    findings = pd.read_csv(predicted / "lesions.csv")
    has_alarm = rows.index.isin(findings.slide[findings.false_alarm_rate <= 0.1])
    return {
        "Normal slides": float(is_normal.sum()),
        "Predicted as tumour": (rows.prediction[is_normal] != "normal").mean(),
        "With an alarm": has_alarm[is_normal].mean(),
        "Tumours missed": (rows.prediction[~is_normal] == "normal").mean(),
        "With no alarm": (~has_alarm[~is_normal]).mean(),
        "Novelty over 1": (rows.novelty > 1).mean(),
    }


def main() -> None:
    rows = []
    for name in ("large bags", "OCELOT"):
        for given in GIVEN:
            job = partial(measure, name, given)
            runs = [
                remembered(f"new lab/{name} {given} {d}", partial(job, d)) for d in range(DRAWS)
            ]
            rows.append([name, given, *(column(runs, figure) for figure in runs[0])])
    print_table(["Data", "Slides given", *runs[0]], rows)


if __name__ == "__main__":
    main()
