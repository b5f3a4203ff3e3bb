"""From a labelled cohort of features to a saved model."""
