"""Statistics that know no task: intervals, regressions, and measures of classes and survival."""
