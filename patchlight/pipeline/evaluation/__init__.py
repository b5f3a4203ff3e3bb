"""From predictions and the truth to metrics."""
