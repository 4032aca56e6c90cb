"""The ways to estimate moments. Each implements Method over a payload that only it opens."""
