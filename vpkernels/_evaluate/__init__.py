"""Sampling, calibration and comparison."""
