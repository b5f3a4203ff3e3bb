# patchlight run CAMELYON16/images --labels CAMELYON16/evaluation/reference.csv --out camelyon16/ --config configs/camelyon16.yaml
#
# Metastases in lymph nodes, learned from the slides' labels alone. docs/cohorts.md has the steps.

slide_column: image
target: type
positive: tumor
background: normal
where:                # The official training set. The slides called test_* are kept for `predict`.
  - image=normal_*
  - image=tumor_*
patient_column: none  # Every slide is of another patient.
