"""Statistics that know no task: intervals, regressions, folds and measures."""
