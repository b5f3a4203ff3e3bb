# patchlight train features/ --labels clini.xlsx --out results/ --config configs/stamp-features.yaml
#
# Features and tables as STAMP keeps them. Paths are relative to this file.

slide_table: slide.csv  # PATIENT and FILENAME. --labels then has a row for each patient.
target: isMSIH
slide_folder: slides    # STAMP's coordinates are in microns; heatmaps need each slide's scale.
