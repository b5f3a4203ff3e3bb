"""The server that shows a result over its slides."""
