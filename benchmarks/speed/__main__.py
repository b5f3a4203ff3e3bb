"""Every part, or those named."""

import sys
from importlib import import_module

PARTS = (
    "reader",
    "feeding",
    "extraction",
    "precisions",
    "epoch",
    "training",
    "stacking",
    "threads",
    "routine",
    "sharing",
    "commands",
    "heatmap",
    "viewer",
    "memory",
    "dicom",
    "exploring",
)

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        import_module(f"benchmarks.speed.{part}").main()
