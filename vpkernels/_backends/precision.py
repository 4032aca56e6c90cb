"""The switch that keeps variance products out of bfloat16."""

is_full = False


def set_full_precision(enabled: bool) -> None:
    """Compute the variances of float32 models wholly in float32, in every thread of this process.

    By default the variance products round their operands to bfloat16 where that is faster, which
    moves a layer's std by at most 0.5%. The mean is never affected.

    Args:
        enabled: True for full precision, and False for the default.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, got {enabled!r}")
    global is_full
    is_full = enabled
