"""This release's version, which every output folder records."""

from importlib.metadata import version

VERSION = version("patchlight")
