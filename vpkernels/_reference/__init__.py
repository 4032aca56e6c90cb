"""What the user's model does: copies of it, its MC dropout as a plain loop, and finding its noise.

It knows no method. Other packages use only the names below.
"""

from .copying.gaussians import gaussian_parameters
from .copying.guard import WriteGuard
from .copying.model import (
    ModelCopy,
    check_modules,
    hollow,
    is_scripted,
    module_and_entry,
    with_own_scripts,
)
from .copying.objects import cloned, deep_copy, is_flat, reachable
from .copying.snapshot import Snapshot
from .loop import Inputs, Recipe, Reference, drawn
from .noise.cache import NEEDS_A_CALL, PlanCache, all_tensors_in, form_of, tensors_in
from .noise.channels import ChannelTracker
from .noise.plan import NOTHING_IS_RANDOM, Plan
from .noise.recorded import check_recorded_parts
from .noise.selection import muted_paths
from .padding import real_positions

__all__ = [
    "NEEDS_A_CALL",
    "NOTHING_IS_RANDOM",
    "ChannelTracker",
    "Inputs",
    "ModelCopy",
    "Plan",
    "PlanCache",
    "Recipe",
    "Reference",
    "Snapshot",
    "WriteGuard",
    "all_tensors_in",
    "check_modules",
    "check_recorded_parts",
    "cloned",
    "deep_copy",
    "drawn",
    "form_of",
    "gaussian_parameters",
    "hollow",
    "is_flat",
    "is_scripted",
    "module_and_entry",
    "muted_paths",
    "reachable",
    "real_positions",
    "tensors_in",
    "with_own_scripts",
]
