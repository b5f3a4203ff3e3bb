"""Joins slides, models and heatmaps: cohorts, features, training, results and clusters."""
