"""How long a reader waits for a slide of 100,000 × 80,000 px, served and in a shared copy."""

import shutil
import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from playwright.sync_api import Page, sync_playwright

import patchlight
from benchmarks.common import WORK, print_table, remembered
from benchmarks.speed.slides import huge_slide
from patchlight.tiling import Slide
from patchlight.tiling.grid import tissue_share
from patchlight.tiling.tissue import find_tissue

SIZE_PX, SIDE_PX = (100_000, 80_000), 448
UNTIL_DRAWN = """async () => {
    do await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    while (document.querySelector(".leaflet-tile:not(.leaflet-tile-loaded)"));
}"""


def result() -> Path:
    """A prediction for the slide. Its features are noise, with lesions: only its pixels matter."""
    home, path, rng = WORK / "runs" / "viewer", huge_slide(*SIZE_PX, True), np.random.default_rng(0)
    if (home / "out" / "report.html").exists():
        return home / "out"
    with Slide(path) as slide:
        grid, overview = slide.grid(), slide.overview()
        coords = grid.coords[tissue_share(grid, find_tissue(overview).tissue, overview) > 0.25]
    for part in ("old", "new"):
        (home / part).mkdir(parents=True, exist_ok=True)
    for index in range(12):
        np.save(
            home / "old" / f"{index}.npy",
            rng.normal(size=(200, 8)) + 4 * (np.arange(200) < 20 * (index % 2))[:, None],
        )
    with h5py.File(home / "new" / f"{path.stem}.h5", "w") as file:
        is_lesion = np.sin(coords / 3000).prod(axis=1) > 0.9
        file["features"], file["coords"] = (
            rng.normal(size=(len(coords), 8)) + 4 * is_lesion[:, None],
            coords,
        )
    table = pd.DataFrame({"slide": range(12), "label": ["normal", "tumor"] * 6})
    patchlight.train(home / "old", labels=table, out=home / "model", folds=2)
    geometry = {"slide_folder": path, "footprint_px": SIDE_PX}
    return patchlight.predict(home / "model", home / "new", out=home / "out", **geometry).folder


def waits(page: Page, address: str) -> list[str]:
    """Seconds to the first view, and the median and most of every zoom in three places."""

    def seconds_since(start: float) -> float:
        page.wait_for_selector("body[data-ready]")
        page.evaluate(UNTIL_DRAWN)
        return time.perf_counter() - start

    page.goto(address)
    start = time.perf_counter()
    page.click("tbody a")
    page.wait_for_selector("#map")
    first, zooms = seconds_since(start), []
    for place in ((50_000, 40_000), (32_768, 32_768), (70_000, 55_000)):
        for zoom in range(-6, 2):
            start = time.perf_counter()
            page.evaluate(f"void map.setView(at{place}, {zoom}, {{animate: false}})")
            zooms.append(seconds_since(start))
    return [f"{seconds:.2f}" for seconds in (first, np.median(zooms), max(zooms))]


def write_copy(folder: Path) -> str:
    start = time.process_time()
    copy = patchlight.export(folder, to="share").folder
    sizes = [path.stat().st_size for path in copy.rglob("*") if path.is_file()]
    seconds = time.process_time() - start
    return (
        f"The copy has {len(sizes)} files of {sum(sizes) / 1e9:.1f} GB, and took {seconds:.0f} CPU "
        "s."
    )


def main() -> None:
    copy = (folder := result()) / "share"
    print(remembered("viewer/copy", lambda: write_copy(folder)))
    with sync_playwright() as playwright, patchlight.view(folder) as viewer:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        rows = [
            [name, *waits(browser.new_page(viewport={"width": 1920, "height": 1080}), address)]
            for name, address in (
                ("view", viewer.url),
                ("shared copy", (copy / "index.html").as_uri()),
            )
        ]
    print_table(["", "First view, s", "Median zoom, s", "Slowest zoom, s"], rows)


if __name__ == "__main__":
    main()
