"""From slides and tables to who is in the study, their targets and their folds."""
