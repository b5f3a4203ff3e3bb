"""Every part, or those named: reader, extraction, epoch, heatmap, viewer, memory."""

import sys
from importlib import import_module

if __name__ == "__main__":
    for part in sys.argv[1:] or ("reader", "extraction", "epoch", "heatmap", "viewer", "memory"):
        import_module(f"benchmarks.speed.{part}").main()
