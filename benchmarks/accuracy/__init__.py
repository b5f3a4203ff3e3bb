"""Accuracy on slides and on the three papers' data."""

import torch

# The same figures on any number of cores, and a core left for another benchmark.
torch.set_num_threads(1)
