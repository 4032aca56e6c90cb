"""What the CPU's routes depend on."""

import enum
from typing import Any, NamedTuple

from .._compat import has_amx


class Maker(enum.Enum):
    """Whose processors the crossovers between routes were measured on."""

    AMD = enum.auto()
    INTEL = enum.auto()
    UNTUNED = enum.auto()  # any other, and any without AVX2


class Bfloat16(enum.Enum):
    """The products in bfloat16 that are faster than those in float32."""

    NONE = enum.auto()
    OURS = enum.auto()  # AVX-512's instruction, which Intel issues at half the rate
    TORCHS = enum.auto()  # on Intel's AMX


class Processor(NamedTuple):
    maker: Maker
    bfloat16: Bfloat16 = Bfloat16.NONE


def this_processor(extension: Any) -> Processor:
    if "avx2" not in extension.instruction_sets or not (extension.is_amd or extension.is_intel):
        return Processor(Maker.UNTUNED)
    if extension.is_intel:
        return Processor(Maker.INTEL, Bfloat16.TORCHS if has_amx() else Bfloat16.NONE)
    has_instruction = "avx512_bfloat16" in extension.instruction_sets
    return Processor(Maker.AMD, Bfloat16.OURS if has_instruction else Bfloat16.NONE)
