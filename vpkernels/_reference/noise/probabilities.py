"""Whether a model's last step made probabilities, which `classify` must not take for logits."""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..._rules import leaves

_SQUASHES = {"softmax": "probability", "sigmoid": "probability", "expit": "probability"}
_SQUASHES |= {"log_softmax": "logarithm", "logsigmoid": "logarithm", "log_sigmoid": "logarithm"}
_STEPS = {("exp", "logarithm"): "probability", ("exp", None): "exponential"}
_STEPS |= {(name, "exponential"): "probability" for name in ("div", "truediv")}
_KEEPING = """
    getitem view reshape flatten unflatten squeeze unsqueeze transpose permute movedim get t flip
    contiguous clone detach to float double half type cat stack mean clamp clip interpolate
""".split()  # noqa: SIM905


class ProbabilityTracker:
    """Follows the results of softmax and sigmoid through calls that move or average them."""

    def __init__(self) -> None:
        self.kinds = WeakTensorKeyDictionary()

    def note(self, name: str, args: tuple, result: Any) -> None:
        if not isinstance(result, Tensor):
            return
        given = {self.kinds.get(x) for x in leaves(args[:1]) if isinstance(x, Tensor)}
        kind = given.pop() if len(given) == 1 else None
        kind = kind if name in _KEEPING else _SQUASHES.get(name) or _STEPS.get((name, kind))
        if kind is not None or result in self.kinds:
            self.kinds[result] = kind

    def includes(self, outputs: list[Any]) -> bool:
        return any(isinstance(y, Tensor) and self.kinds.get(y) == "probability" for y in outputs)
