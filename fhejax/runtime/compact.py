"""The small forms of ciphertexts and keys: residues in their primes' width, and results without surplus limbs."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from fhejax.ckks.values import same_scale
from fhejax.compiler.analysis.depth import DRIFT
from fhejax.errors import FormatError, InputError
from fhejax.frontend.arrays import EncryptedValue
from fhejax.ring import Basis


@dataclasses.dataclass(frozen=True)
class BitPacked:
    """Residues `[..., limbs, N]` as `planes[..., sum(widths), N / 8]`, where `widths` are the bits of each limb.

    A limb has byte 0 of all its residues, then byte 1, and so on, and then each remaining bit of all of them.
    """

    planes: np.ndarray
    widths: tuple[int, ...]

    @classmethod
    def of(cls, data: np.ndarray, basis: Basis) -> "BitPacked":
        """For residues that are below their primes."""
        *batch, _, n = data.shape
        widths = tuple(q.bit_length() for q in basis.primes)
        octets = np.ascontiguousarray(data, "<u8").view(np.uint8).reshape(*data.shape, 8)
        planes = np.empty((*batch, sum(widths), n // 8), np.uint8)
        for limb, byte, row, bits in _octets(widths):
            values = np.ascontiguousarray(octets[..., limb, :, byte])
            if bits == 8:
                planes[..., row : row + 8, :] = values.reshape(*batch, 8, n // 8)
            for bit in range(bits % 8):
                planes[..., row + bit, :] = np.packbits(values & (1 << bit), axis=-1, bitorder="little")
        return cls(planes, widths)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the residues. It refuses fields that do not agree."""
        planes, widths = self.planes, self.widths
        if not (
            type(widths) is tuple
            and all(type(width) is int and 0 < width <= 64 for width in widths)
            and isinstance(planes, np.ndarray)
            and (planes.dtype, planes.shape[-2:-1]) == (np.uint8, (sum(widths),))
        ):
            raise FormatError("its packed residues do not fit their widths. Save it again.")
        return (*planes.shape[:-2], len(widths), 8 * planes.shape[-1])

    def unpack(self) -> np.ndarray:
        """The residues."""
        *batch, _, n = shape = self.shape
        octets = np.zeros((*shape, 8), np.uint8)
        for limb, byte, row, bits in _octets(self.widths):
            rows = self.planes[..., row : row + bits, :]
            if bits == 8:
                octets[..., limb, :, byte] = rows.reshape(*batch, n)
            else:
                weights = (1 << np.arange(bits, dtype=np.uint8))[:, None]
                ones = np.unpackbits(rows, axis=-1, bitorder="little")
                octets[..., limb, :, byte] = (ones * weights).sum(axis=-2, dtype=np.uint8)
        return octets.view("<u8").reshape(shape)


def _octets(widths: Sequence[int]) -> Iterator[tuple[int, int, int, int]]:
    """For each byte of a residue that is in use: its limb, its place, its first plane, and how many bits it has."""
    row = 0
    for limb, width in enumerate(widths):
        for byte in range(-(-width // 8)):
            yield limb, byte, row + 8 * byte, min(width - 8 * byte, 8)
        row += width


class TrimmedValue(EncryptedValue):
    """A result with only the limbs that its range needs. It keeps its scale and its spec, and is for decrypting."""

    def check(self) -> Self:
        x, spec = self.ciphertext.check(), self.spec
        if (x.params, x.domain) == (spec.params, "ntt") and spec.level is not None and x.level <= spec.level:
            core = (*spec.data_shape[:-2], *x.data.shape[-2:])
            if x.data.shape[-len(core) :] == core and same_scale(x.scale, x.params.scales[spec.level]):
                for guard in self.guards:
                    guard.check(x, self.batch_shape)
                return self
        raise InputError(f"this result is {spec}, and holds {x}. Ask for it again.")


def trimmed(value: EncryptedValue, headroom: float = 1) -> EncryptedValue:
    """`value` on the host, at the lowest level that holds `headroom` times its range. This adds no error.

    Without a range, or with partial sums in its spare slots, nothing bounds its slots, and it stays as it is.
    """
    x, spec = value.check().ciphertext, value.spec
    if spec.range is None or not value.layout.clean:
        return value
    largest = max(np.max(np.abs(end), initial=0) for end in spec.range) * math.sqrt(1 + spec.is_complex)
    largest = headroom * max(largest, 1)
    level = next((k for k in range(x.level) if DRIFT * largest <= x.params.capacity(k, x.scale)), x.level)
    if level == x.level:
        return value
    data = np.asarray(x.data)[..., : len(x.params.basis(level)), :]
    return TrimmedValue(x.replace(data=data, level=level), spec, value.guards)
