"""The core's writers for `export`. `patchlight.export_table` says which form each one writes."""
