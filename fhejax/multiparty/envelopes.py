"""Sealing a dealing for the one party that may read it, with HPKE (RFC 9180) on ML-KEM-768 and X25519."""

from typing import Any

from fhejax._extras import needing
from fhejax.multiparty.hashing import derive

_X25519_BYTES = 32


class Mailbox:
    """A party's key pair for envelopes, which follows from `seed`. Others seal for its `address`."""

    def __init__(self, seed: bytes) -> None:
        hpke, mlkem, x25519 = _library()
        lattice = mlkem.MLKEM768PrivateKey.from_seed_bytes(derive(seed, "d") + derive(seed, "z"))
        curve = x25519.X25519PrivateKey.from_private_bytes(derive(seed, "curve"))
        self._key = hpke.MLKEM768X25519PrivateKey(lattice, curve)
        self.address: bytes = lattice.public_key().public_bytes_raw() + curve.public_key().public_bytes_raw()

    def open(self, envelope: bytes, label: str) -> bytes | None:
        """The content, or None unless it was sealed for this address and label, and is unchanged."""
        from cryptography.exceptions import InvalidTag

        try:
            return _suite().decrypt(envelope, self._key, info=label.encode())
        except (InvalidTag, ValueError):
            return None


def seal(content: bytes, address: bytes, label: str) -> bytes | None:
    """An envelope that only the mailbox at `address` opens, or None if that is no address."""
    hpke, mlkem, x25519 = _library()
    try:
        key = hpke.MLKEM768X25519PublicKey(
            mlkem.MLKEM768PublicKey.from_public_bytes(address[:-_X25519_BYTES]),
            x25519.X25519PublicKey.from_public_bytes(address[-_X25519_BYTES:]),
        )
        return _suite().encrypt(content, key, info=label.encode())
    except ValueError:
        return None


def _suite() -> Any:
    hpke = _library()[0]
    return hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


def _library() -> tuple[Any, Any, Any]:
    with needing("multiparty"):
        from cryptography.hazmat.primitives import hpke
        from cryptography.hazmat.primitives.asymmetric import mlkem, x25519
    return hpke, mlkem, x25519
