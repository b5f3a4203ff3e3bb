"""LazySlide's way from a slide to stored features. Runs in LazySlide's own environment."""

import sys

import lazyslide
from wsidata import open_wsi

if __name__ == "__main__":
    path, encoder, workers, store = sys.argv[1:]
    slide = open_wsi(path, store=store)
    lazyslide.pp.find_tissues(slide)
    lazyslide.pp.tile_tissues(slide, 224, mpp=0.5)
    lazyslide.tl.feature_extraction(
        slide, encoder, num_workers=int(workers), device="cpu", pbar=False
    )
    slide.write()
    print(len(slide.shapes["tiles"]))
