"""One function for each command. These are the public API."""
