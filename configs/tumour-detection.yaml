# patchlight run slides/ --labels labels.csv --out results/ --config configs/tumour-detection.yaml
#
# Any option of any command can be set here, without its dashes. A flag beats this file.

encoder: h-optimus-0  # Gated: ask for access first. `patchlight encoders` lists the others.
mpp: 0.5              # Microns per pixel of the patches: 20x.
patch_size: 224
overlap: 0.5          # Finer heatmaps, for four times the patches.

target: label
positive: tumor
background: normal    # Its slides hold no tumour, so patches get a probability and lesions are listed.
site: hospital        # The report shows whether the model could have learned this column.
