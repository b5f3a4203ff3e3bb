"""The exit statuses of every command."""

DONE = 0
SOME_FAILED = 1
REFUSED = 2
STOPPED = 3
