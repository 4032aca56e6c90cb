"""Fitting sigma points: finding where a model needs them, their free parameters, and the steps."""
