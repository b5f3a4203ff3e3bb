# patchlight run panda/train_images --labels panda/train.csv --out cancer/ --config configs/panda.yaml
#
# Cancer in prostate biopsies. docs/cohorts.md has the steps, and those for the ISUP grade.

slide_column: image_id
target: isup_grade
classes: [0=benign, 1=cancer, 2=cancer, 3=cancer, 4=cancer, 5=cancer]
positive: cancer
background: benign
