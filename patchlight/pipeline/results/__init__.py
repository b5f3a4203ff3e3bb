"""What a model says of slides: tables, figures of merit and heatmaps."""
