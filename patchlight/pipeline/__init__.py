"""The stages: extraction, then prediction and evaluation, then training."""
