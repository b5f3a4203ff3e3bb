"""Looking at a cohort's features, with or without labels and a model."""
