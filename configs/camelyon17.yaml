# patchlight run CAMELYON17/images --labels CAMELYON17/stages.csv --out camelyon17/ --config configs/camelyon17.yaml
#
# Metastases in lymph nodes, five nodes to a patient. docs/cohorts.md has the steps.

slide_column: patient  # Despite its name, this column holds the slides' files.
patient_pattern: (patient_[0-9]+)
where: patient=*_node_*  # The other rows give each patient's pN stage.
target: stage
classes:
  - negative=normal
  - micro=tumor
  - macro=tumor
  - itc=               # Isolated tumour cells are left out: they are not all outlined.
positive: tumor
background: normal
only_listed: true      # Slides that the table does not list are not encoded.
