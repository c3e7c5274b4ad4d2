"""The calibration text."""
