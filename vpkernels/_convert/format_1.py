"""Names that pickles of format 1 hold. Loading one rebuilds all that was made of them."""

import sys


class _Discarded:
    """Takes whatever the pickle gives it."""

    def __new__(cls, *arguments: object) -> "_Discarded":
        return super().__new__(cls)


Flag = Scope = Uncertain = UncertainParameter = View = _Discarded
for _module in ("scope", "training_flags", "value"):
    sys.modules[f"{__package__}.{_module}"] = sys.modules[__name__]
