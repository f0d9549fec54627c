"""What the parties send, and the checks that a set of those messages must pass."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fhejax._display import Displayed, Rows, show_bytes
from fhejax.errors import FormatError, InputError, MismatchError
from fhejax.multiparty.group import name_parties
from fhejax.multiparty.hashing import digest

INTRODUCTION, DEALING = "introduction", "dealing"
KEY_SHARE, RELINEARIZATION_REQUEST = "key share", "relinearization request"
RELINEARIZATION_SHARE = "relinearization share"
DECRYPTION, REENCRYPTION, REFRESH = "decryption share", "re-encryption share", "refresh share"
RELEASES = (DECRYPTION, REENCRYPTION, REFRESH)
_STEPS = (INTRODUCTION, DEALING, KEY_SHARE, RELINEARIZATION_REQUEST, RELINEARIZATION_SHARE, *RELEASES)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Message(Displayed):
    """One party's part in one `step` of a protocol. It holds no secret, and travels with `fhe.dumps`.

    `sender` is a party's index, or None for the server. `recipient` is None unless only one party can read it.
    `key_id` names the joint key, `topic` what is being answered, and `receiver` the key that a result goes to.
    """

    sender: int | None
    step: str
    key_id: str
    topic: str
    arrays: tuple[np.ndarray, ...]
    recipient: int | None = None
    quorum: tuple[int, ...] = ()
    receiver: str = ""
    checksum: str = ""

    def __post_init__(self) -> None:
        named = (x for x in (self.sender, self.recipient) if x is not None)
        fits = (
            type(self.quorum) is type(self.arrays) is tuple
            and all(type(index) is int and index >= 0 for index in (*named, *self.quorum))
            and all(
                type(x) is str for x in (self.step, self.key_id, self.topic, self.receiver, self.checksum)
            )
            and all(isinstance(x, np.ndarray) for x in self.arrays)
        )
        if not fits or self.step not in _STEPS:
            raise FormatError("this message has a field of the wrong kind. Have its party send it again.")

    @property
    def nbytes(self) -> int:
        """The size of the arrays."""
        return sum(x.nbytes for x in self.arrays)

    def _content(self) -> str:
        head = self.sender, self.step, self.key_id, self.topic, self.recipient, self.quorum, self.receiver
        return digest("message", head, *self.arrays)

    def _facts(self) -> Rows:
        return {
            "step": self.step,
            "from": _author(self),
            "to": None if self.recipient is None else f"party {self.recipient}",
            "quorum": name_parties(self.quorum) if self.quorum else None,
            "size": show_bytes(self.nbytes),
        }

    def __repr__(self) -> str:
        return f"Message({self.step} of {_author(self)}, {show_bytes(self.nbytes)})"


def message(
    sender: int | None, step: str, key_id: str, topic: str, arrays: Iterable[Any], **rest: Any
) -> Message:
    """A new message, with its checksum."""
    draft = Message(sender, step, key_id, topic, tuple(map(np.asarray, arrays)), **rest)
    return dataclasses.replace(draft, checksum=draft._content())


def intact(messages: Any, *steps: str) -> list[Message]:
    """The messages in a list, if none is damaged, repeated or from another step."""
    if isinstance(messages, Mapping):
        messages = messages.values()
    if not isinstance(messages, Iterable) or isinstance(messages, str | bytes):
        raise InputError(f"expected a list with each party's {steps[0]}, not {type(messages).__name__}.")
    found: dict[int | None, Message] = {}
    for x in messages:
        if not isinstance(x, Message):
            cure = " Read bytes with fhe.loads first." * isinstance(x, bytes | bytearray)
            raise InputError(f"expected a party's {steps[0]}, not {type(x).__name__}.{cure}")
        if x.checksum != x._content():
            raise FormatError(f"{describe(x)} is damaged: its checksum does not match. Have it sent again.")
        if x.step not in steps:
            raise MismatchError(f"{describe(x)} is from another step: this one takes its {steps[0]}.")
        if x.sender in found:
            raise MismatchError(f"{describe(x)} is here twice. Pass one from each party.")
        found[x.sender] = x
    return sorted(found.values(), key=lambda x: x.sender or 0)


def require_about(messages: Sequence[Message], key_id: str | None, topic: str, other: str) -> None:
    """Refuse a message for another key, or one that answers something else, which `other` words."""
    for x in messages:
        if key_id is not None and x.key_id != key_id:
            raise MismatchError(
                f"{describe(x)} is foreign: it belongs to the key {x.key_id[:16]!r}, and not to {key_id!r}. Use the "
                "messages of one group's setup."
            )
        if x.topic != topic:
            raise MismatchError(f"{describe(x)} {other}")


def require_agreement(messages: Sequence[Message], field: str, subject: str, cure: str) -> None:
    """Refuse messages that differ in this field, and say who is on which side."""
    sides: dict[Any, list[Any]] = {}
    for x in messages:
        sides.setdefault(getattr(x, field), []).append(x.sender)
    if len(sides) > 1:
        told = "; ".join(
            f"{str(value)[:60]!r} from {name_parties(who)}" for value, who in list(sides.items())[:4]
        )
        raise MismatchError(f"these messages differ in their {subject}: {told}. {cure}")


def require_senders(messages: Sequence[Message], step: str, senders: Iterable[int], cure: str) -> None:
    """Refuse messages unless they are from exactly these parties."""
    wanted = set(senders)
    if stranger := next((x for x in messages if x.sender not in wanted), None):
        raise MismatchError(
            f"{describe(stranger)} does not belong here: this takes {name_parties(sorted(wanted))}."
        )
    if missing := sorted(wanted - {x.sender for x in messages}):
        raise InputError(f"the {step} of {name_parties(missing)} is missing. {cure}")


def describe(x: Message) -> str:
    """Such as "the dealing of party 2"."""
    return f"the {x.step} of {_author(x)}"


def _author(x: Message) -> str:
    return "the server" if x.sender is None else f"party {x.sender}"
