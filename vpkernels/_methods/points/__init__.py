"""Learned sigma points: a sampler's runs of the model, with fitted numbers in place of masks."""
