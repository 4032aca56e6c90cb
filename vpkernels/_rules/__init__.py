"""The types that the converter shares, and torch's calls translated into the verbs of a method.

`core/` has the types, and `calls/` the rules. Other packages use only the names below.
"""

from .calls.activations import class_probabilities
from .calls.affine import LINEAR, TIMES_MATRIX
from .calls.table import (
    Rule,
    is_random,
    is_write,
    module_rules,
    name_of,
    named,
    register_rule,
    rule_of,
    user_targets,
)
from .core.aliases import Overlay, Replay, assign, link, shares_memory
from .core.errors import (
    NeedsCalibration,
    NeedsOption,
    Refusal,
    Unsupported,
    UnsupportedObject,
    describe,
)
from .core.layout import channels_last, gains_from_channels_last, in_one_layout, with_torchs_strides
from .core.method import (
    Calibration,
    Call,
    Classified,
    Context,
    Layer,
    Method,
    NoRule,
    Observer,
    OnMoments,
    Request,
    Wanted,
)
from .core.options import Options, check_samples, make_options
from .core.points import Place, PointSet, PointSource, Readout
from .core.scope import Scope, active, settled
from .core.source import Distribution, Source
from .core.structure import leaves, logits_in, map_leaves, moments_in, withheld_objects
from .core.value import (
    DERIVED,
    OUT_OF_SIGHT,
    REBIND,
    Deferred,
    Role,
    Uncertain,
    UncertainTensor,
    is_plain,
    like_of,
)

__all__ = [
    "DERIVED",
    "LINEAR",
    "OUT_OF_SIGHT",
    "REBIND",
    "TIMES_MATRIX",
    "Calibration",
    "Call",
    "Classified",
    "Context",
    "Deferred",
    "Distribution",
    "Layer",
    "Method",
    "NeedsCalibration",
    "NeedsOption",
    "NoRule",
    "Observer",
    "OnMoments",
    "Options",
    "Overlay",
    "Place",
    "PointSet",
    "PointSource",
    "Readout",
    "Refusal",
    "Replay",
    "Request",
    "Role",
    "Rule",
    "Scope",
    "Source",
    "Uncertain",
    "UncertainTensor",
    "Unsupported",
    "UnsupportedObject",
    "Wanted",
    "active",
    "assign",
    "channels_last",
    "check_samples",
    "class_probabilities",
    "describe",
    "gains_from_channels_last",
    "in_one_layout",
    "is_plain",
    "is_random",
    "is_write",
    "leaves",
    "like_of",
    "link",
    "logits_in",
    "make_options",
    "map_leaves",
    "module_rules",
    "moments_in",
    "name_of",
    "named",
    "register_rule",
    "rule_of",
    "settled",
    "shares_memory",
    "user_targets",
    "with_torchs_strides",
    "withheld_objects",
]
