"""The feature cache, and other tools' feature files."""
