"""How many points `vp.auto` fits in each of its rounds."""

import math

ROUNDS = (0.15, 0.3), (0.45, 1.0), (0.3, 1.0)
"""A share of the budget, and of the steps. The first is short, and may show points hopeless."""
FIRST_POINTS, _FEWEST_POINTS, _MOST_POINTS = 8, 2, 32
_LONGER_FIT_GAIN = 0.85  # of a whole fit's error over that of a short one


def next_count(count: int, excess: float, was_brief: bool, may_go_on: bool) -> int:
    """The number of points for the next round, or 0 if even the most would not do.

    The error falls about as 1 / √points.

    Args:
        count: The points of the last round.
        excess: The tolerance at which they would pass, over the one that was asked for.
        was_brief: Whether that round was planned with only some of the steps.
        may_go_on: Whether it was short of steps, and these points have had no other round.
    """
    expected = excess * (_LONGER_FIT_GAIN if was_brief or may_go_on else 1.03)
    needed = count * expected**2
    if not needed <= 2 * _MOST_POINTS:
        return 0
    if excess > 1 and may_go_on and 0.75 * count < needed < 1.3 * count:
        return count  # more steps pay better than other points
    return min(max(math.ceil(needed), _FEWEST_POINTS), 2 * count, _MOST_POINTS)
