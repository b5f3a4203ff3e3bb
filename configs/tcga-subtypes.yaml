# patchlight run gdc/ --labels gdc_sample_sheet.tsv --out subtypes/ --config configs/tcga-subtypes.yaml
#
# The subtypes of one organ's cancer, such as TCGA-LUAD and TCGA-LUSC. docs/cohorts.md has the steps.

target: Project ID
where: File Name=*-DX*  # Diagnostic slides only. Frozen sections look very different.
background: none        # Every slide shows a cancer.
folds_by_site: true     # A hospital code belongs to one project, so a model could learn the hospital.
