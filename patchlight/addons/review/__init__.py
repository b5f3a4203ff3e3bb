"""Readers' reviews: the viewer's server, shared copies, and collecting the results."""
