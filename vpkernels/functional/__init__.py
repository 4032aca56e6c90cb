"""Functions on moments: a tensor or Moments in, always Moments out.

Arguments are those of torch.nn.functional; ours are keyword-only.
"""

from .._docstrings import document_functions as _document
from ._activations import (
    elu,
    exp,
    gelu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    prelu,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softplus,
    tanh,
)
from ._affine import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    linear,
)
from ._arithmetic import add, flatten, matmul, mean, sum
from ._cubature import activation, cubature
from ._interpolate import interpolate
from ._marks import pass_marks_on as _pass_marks_on
from ._noise import (
    alpha_dropout,
    dropout,
    dropout1d,
    dropout2d,
    dropout3d,
    gaussian_dropout,
    gaussian_noise,
)
from ._normalization import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from ._pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from ._recurrent import gru_cell, lstm_cell, pack_padded_sequence, pad_packed_sequence
from ._softmax import log_softmax, softmax
from ._torch_calls import take_torch_calls as _take_torch_calls

__all__ = [
    "activation",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "add",
    "alpha_dropout",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cubature",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "elu",
    "exp",
    "flatten",
    "gaussian_dropout",
    "gaussian_noise",
    "gelu",
    "group_norm",
    "gru_cell",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "instance_norm",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "lstm_cell",
    "matmul",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mean",
    "pack_padded_sequence",
    "pad_packed_sequence",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "sum",
    "tanh",
]

_pass_marks_on(globals())
_document(globals())
_take_torch_calls(globals())
