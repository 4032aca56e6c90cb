"""One pass of means and variances, with ρ for the correlations."""
