"""The output folder: its paths, records, settings and format versions."""
