"""From slide files to stored features, in worker processes."""
