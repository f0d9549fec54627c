"""The stored configurations, measured on an H100, and the kernel variants that they select.

No choice here changes a bit of any result. None depends on the number of limbs, except which launches join.
"""

import dataclasses
import math
import re
from typing import Any, NamedTuple

from fhejax.kernels.launcher import Kernel
from fhejax.kernels.triton import conversion_kernels, key_kernels, product_kernels, transform_kernels
from fhejax.kernels.triton.plans import Arithmetic

RING_DEGREES = tuple(2**log for log in range(12, 18))
KEY_SLOTS = 16  # the key arguments of a kernel
KEY_TARGETS = 8  # results of one launch, all but one of which take the place of a key
MATRICES_TOGETHER = 8  # that share their baby steps. A bootstrap has at most four
GIANTS_TOGETHER = 4  # in a batch, whose raised digits would otherwise take most of its memory

# Data-centre chips run FP64 at half their FP32 rate; all others at 1/32 or less.
_FAST_FLOAT = frozenset({70, 80, 90, 100})
_CUT_FLOAT = re.compile(r"\b(H20|H800)\b")  # capability 9.0, with FP64 held to about 1 TFLOPS


@dataclasses.dataclass(frozen=True)
class Config:
    """Tile sizes, caps on each thread's registers, and the work (in residues) from which launches join.

    A joined program takes its digits one after another. That saves a round trip through memory, but is
    slower until the device is full, and in integers it runs out of registers.
    """

    column_width: int
    targets: int = 1  # of a base conversion, which share their loads
    row_threads: int = 32
    row_registers: int | None = 96  # five warps for each scheduler
    key_registers: int | None = 168  # three
    join_key_product: float = 2**19
    join_division: float = 2**21


def _integer(column_width: int) -> Config:
    return Config(
        column_width,
        row_registers=None,
        key_registers=None,
        join_key_product=math.inf,
        join_division=math.inf,
    )


# By log2 N, and whether the arithmetic is FP64.
STORED = {
    (12, True): Config(32),
    (13, True): Config(32),
    (14, True): Config(16),
    (15, True): Config(16, targets=2),
    (16, True): Config(8, targets=2),
    (17, True): Config(8, targets=2),
    **{(log, False): _integer(width) for log, width in enumerate((32, 32, 16, 16, 8, 8), 12)},
}


class Choice(NamedTuple):
    """A kernel, its programs along a limb, and how many jobs, groups or items one program takes."""

    kernel: Kernel
    tiles: int
    together: int = 1


def has_fast_float(capability: int, device_kind: str) -> bool:
    """Whether the FP64 kernels are the faster ones on this card."""
    return capability in _FAST_FLOAT and not _CUT_FLOAT.search(device_kind)


def _config(arithmetic: Arithmetic) -> Config:
    return STORED[arithmetic.n.bit_length() - 1, arithmetic.floating]


def joins_key_product(arithmetic: Arithmetic, limbs: int) -> bool:
    """Whether the second forward pass joins a key product of so many limbs."""
    return limbs * arithmetic.n >= _config(arithmetic).join_key_product


def joins_division(arithmetic: Arithmetic, limbs: int) -> bool:
    """Whether the division by P joins it too."""
    return limbs * arithmetic.n >= _config(arithmetic).join_division


def joins_baby_steps(keys: int, giants: int, digits: int) -> bool:
    """Whether `rotated_products` has the arguments and the registers for a linear transform."""
    return keys <= KEY_SLOTS and giants <= 8 and digits <= 6


def _kernel(
    function: Any, arithmetic: Arithmetic, threads: int, registers: int | None = None, **constants: int
) -> Kernel:
    return Kernel(function, threads, (("FLOAT", arithmetic.floating), *constants.items()), registers)


def column_kernel(function: Any, arithmetic: Arithmetic, **constants: int) -> Choice:
    stages, width = arithmetic.n.bit_length() - 9, _config(arithmetic).column_width
    kernel = _kernel(function, arithmetic, (width << stages) // 16, STAGES=stages, WIDTH=width, **constants)
    return Choice(kernel, 256 // width)


def convert_kernel(arithmetic: Arithmetic) -> Choice:
    targets = _config(arithmetic).targets
    kernel, tiles, _ = column_kernel(transform_kernels.convert_columns, arithmetic, TARGETS=targets)
    return Choice(kernel, tiles, targets)


def row_kernel(function: Any, arithmetic: Arithmetic, **constants: int) -> Choice:
    config = _config(arithmetic)
    threads, registers = config.row_threads, config.row_registers
    if function is transform_kernels.divide_rows:  # it holds a second tile
        registers = None
    kernel = _kernel(function, arithmetic, threads, registers, THREADS=threads, **constants)
    return Choice(kernel, arithmetic.n // (16 * threads))


def combine_kernel(arithmetic: Arithmetic, residues: bool) -> Choice:
    constants = {"THREADS": 128, "COUNT": 4, "RESIDUES": residues}
    return Choice(
        _kernel(conversion_kernels.combine_limbs, arithmetic, 128, **constants), arithmetic.n // 512
    )


def key_kernel(arithmetic: Arithmetic, transform: bool, tensor: bool, items: int) -> Choice:
    config = _config(arithmetic)
    alone = items == 1 and arithmetic.n >= 2**16  # smaller keys stay in the cache between calls
    together = 4 if items % 4 == 0 and not transform else 1
    threads, count, registers = (
        (config.row_threads, 16, config.key_registers) if transform else (128, 4, None)
    )
    constants = {"THREADS": threads, "COUNT": count, "TRANSFORM": transform, "TENSOR": tensor}
    constants |= {"ALONE": alone, "ITEMS": together}
    kernel = _kernel(key_kernels.key_products, arithmetic, threads, registers, **constants)
    return Choice(kernel, arithmetic.n * together // (threads * count), together)


def plain_kernel(arithmetic: Arithmetic, groups: int) -> Choice:
    together = min((t for t in (8, 4, 2, 1) if t <= groups), key=lambda t: -(-groups // t) * (t + 2))
    kernel = _kernel(product_kernels.plain_products, arithmetic, 128, THREADS=128, GROUPS=together)
    return Choice(kernel, arithmetic.n // 128, together)


def rotated_kernel(arithmetic: Arithmetic, groups: int, digits: int) -> Choice:
    constants = {"THREADS": 128, "GROUPS": 1 << (groups - 1).bit_length(), "DIGITS": digits}
    return Choice(
        _kernel(product_kernels.rotated_products, arithmetic, 128, **constants), arithmetic.n // 128
    )
