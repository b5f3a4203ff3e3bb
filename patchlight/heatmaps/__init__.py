"""Coordinates and scores in, pictures and QuPath objects out. Knows no model."""
