"""GlaS: real fields of colorectal tissue through `patchlight run`, from pixels to the report."""

import patchlight
from benchmarks.accuracy.figures import HEADINGS, map_figures
from benchmarks.common import WORK, column, data_folder, print_table, remembered


def measure() -> dict[str, float]:
    glas, out = data_folder() / "glas", WORK / "runs" / "glas"
    patchlight.run(glas / "images", labels=glas / "labels.csv", out=out, workers=1)
    result = patchlight.evaluate(out, labels=glas / "labels.csv", annotations=glas / "truth")
    return map_figures(result.metrics)


def main() -> None:
    figures = remembered("glas", measure)
    print_table(list(HEADINGS.values()), [[column([figures], name) for name in HEADINGS]])


if __name__ == "__main__":
    main()
