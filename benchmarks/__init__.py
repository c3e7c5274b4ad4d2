"""Measurements of speed and quality. Run each from the checkout as `python -m benchmarks.NAME`."""
