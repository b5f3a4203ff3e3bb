"""Spreading the per-slide work over a cluster. Scheduling belongs to Slurm or Ray."""
