"""How often drift is reported in simulated streams of real fields, with and without a change.

Each week draws OCELOT fields, whose stain and blur are measured on their pixels. A change scales
the pixels' optical density. Predictions, failures and novelty are drawn from steady distributions.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks.common import data_folder, print_table, remembered
from patchlight.addons.drift.measures import TESTS, Test, sustained_runs
from patchlight.report.cohort_summary import QUALITY
from patchlight.tiling.quality import SAMPLE_PX, Sample

GLASS, STREAMS, FIRST_CHANGED = 243, 200, 4
STRENGTHS = (1.0, 0.8, 0.6)
# Each week's batch of stain is a little stronger or weaker.
BATCH_DEVIATION = 0.03


def measured_fields() -> list[list[list[float]]]:
    """(fields, strengths, measures), in the order of QUALITY."""
    fields = []
    for path in sorted((data_folder() / "ocelot").glob("images/*.jpg")):
        pixels = np.asarray(Image.open(path)).reshape(
            -1, SAMPLE_PX, 1024 // SAMPLE_PX, SAMPLE_PX, 3
        )
        squares = pixels.swapaxes(1, 2)[::2, ::2].reshape(-1, SAMPLE_PX, SAMPLE_PX, 3)
        tones = (GLASS * (np.arange(256) / GLASS) ** strength for strength in STRENGTHS)
        samples = [Sample(np.rint(t).astype(np.uint8)[squares], (GLASS,) * 3) for t in tones]
        fields.append([[*sample.stain(), sample.blurred_share()] for sample in samples])
    return fields


def reported(fields: NDArray, weeks: int, each: int, strength: int, seed: int) -> tuple[bool, bool]:
    """Whether anything is reported, and whether a paler stain is, within a week of its start."""
    rng, shape = np.random.default_rng(seed), (weeks, each)
    strengths = np.where(np.arange(weeks) < FIRST_CHANGED, 0, strength)
    values = fields[rng.integers(len(fields), size=shape), strengths[:, None]]
    values[..., 0] *= rng.normal(1, BATCH_DEVIATION, (weeks, 1))
    streams = [(values[..., i], TESTS[name]) for i, name in enumerate(QUALITY)]
    streams += [
        (rng.binomial(1, 0.02, shape), TESTS["failed"]),
        (rng.binomial(1, 0.2, shape), Test(is_rate=True)),
        (rng.lognormal(-0.4, 0.3, shape), TESTS["novelty"]),
    ]
    runs = [list(sustained_runs(list(stream), test)) for stream, test in streams]
    return any(runs), any(run.sign < 0 and abs(run.first - FIRST_CHANGED) <= 1 for run in runs[0])


def main() -> None:
    fields = np.array(remembered("drift-fields", measured_fields), float)
    fields = fields[~np.isnan(fields).any(axis=(1, 2))]
    low, usual, high = np.quantile(fields[:, 0, 0], (0.25, 0.5, 0.75))
    print(f"{len(fields)} fields; stain density {usual:.2f} (quartiles {low:.2f}, {high:.2f}).\n")

    def share(weeks: int, each: int, strength: int) -> str:
        found = [reported(fields, weeks, each, strength, seed) for seed in range(STREAMS)]
        return f"{np.mean(found, axis=0)[int(strength > 0)]:.1%}"

    cases = {"Steady, 8 weeks": (8, 0), "Steady, 52 weeks": (52, 0)}
    cases |= {f"{1 - STRENGTHS[i]:.0%} paler from week 5 of 8": (8, i) for i in (1, 2)}
    rows = [[n, *(share(weeks, n, i) for weeks, i in cases.values())] for n in (5, 20, 200)]
    print_table(["Slides a week", *cases], rows)


if __name__ == "__main__":
    main()
