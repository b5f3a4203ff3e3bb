"""LazySlide's way from a slide to stored features. Runs in LazySlide's own environment."""

import sys

import lazyslide
import timm
import torch
from torchvision.transforms import v2
from wsidata import open_wsi


class ThirdStage(torch.nn.Module):
    """patchlight's default encoder. LazySlide's own "resnet50" has a stage more to compute."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = timm.create_model(
            "resnet50.a1_in1k", pretrained=True, features_only=True, out_indices=(3,)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.stages(images)[0].mean(dim=(2, 3))


if __name__ == "__main__":
    path, workers, store = sys.argv[1:]
    scaling = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    transform = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), scaling])
    slide = open_wsi(path, store=store)
    lazyslide.pp.find_tissues(slide)
    lazyslide.pp.tile_tissues(slide, 224, mpp=0.5)
    lazyslide.tl.feature_extraction(
        slide, ThirdStage().eval(), transform=transform, num_workers=int(workers), device="cpu",
        pbar=False,
    )  # fmt: skip
    slide.write()
    print(len(slide.shapes["tiles"]))
