"""MC dropout done well: what comes before the noise runs once, and the samples run together.

`base.py` maps each call over the samples. `stacked.py` runs them all at once, and `taped.py`
replays one recorded sample on chunks of the others.
"""
