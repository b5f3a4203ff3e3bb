"""From a saved model and features to predictions and their heatmaps."""
