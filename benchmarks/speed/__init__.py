"""Speed and memory, as ratios within one run. Time things only on a quiet machine."""
