"""Reviewing, exploring, DICOM and drift. They use the core, and the core does not know them."""
