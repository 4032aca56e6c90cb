"""`calibrate`, `auto` and `compare`: fitting a model to its own MC dropout, and measuring it.

Other packages use only the names below.
"""

from .adapter import layer_moments
from .automatic import auto
from .calibration import calibrate
from .comparison import compare
from .examples import Example, read_examples
from .ranks import alone, from_every_rank
from .sampled_reference import monte_carlo
from .timing import seconds_of

__all__ = [
    "Example",
    "alone",
    "auto",
    "calibrate",
    "compare",
    "from_every_rank",
    "layer_moments",
    "monte_carlo",
    "read_examples",
    "seconds_of",
]
