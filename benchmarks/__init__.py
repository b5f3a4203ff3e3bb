"""The commands behind every figure in docs/. Run each as `python -m benchmarks.NAME`."""
