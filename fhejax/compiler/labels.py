"""The names of the entries along an array's last axis, and matching named data to them."""

import collections
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fhejax.errors import InputError

Labels = tuple[str, ...]


def labels_of(value: Any) -> Labels | None:
    """The columns of a table or the index of a Series, as text. The positions 0, 1, 2 and so on are no names."""
    if not _is_pandas(value):  # Arrow has `column_names`, and Polars `columns`
        names = getattr(value, "column_names", None) or getattr(value, "columns", None)
        return tuple(names) if isinstance(names, list) and all(isinstance(x, str) for x in names) else None
    names = list(value.axes[-1])
    return None if names == list(range(len(names))) else tuple(map(str, names))


def _is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame)


def sample_labels(value: Any) -> Labels | None:
    """The same for a sample. Dates or numbers in the index of a Series tell which sample it is, and name no entry."""
    is_series = _is_pandas(value) and value.ndim == 1
    return None if is_series and not all(isinstance(x, str) for x in value.index) else labels_of(value)


def checked_labels(labels: Any, shape: tuple[int, ...]) -> Labels:
    """`labels` as text, if there is one for each entry along the last axis."""
    listed = isinstance(labels, Iterable) and not isinstance(labels, str | bytes | set | frozenset)
    names = tuple(map(str, labels)) if listed else None
    if names is None or shape[-1:] != (len(names),):
        got = type(labels).__name__ if names is None else len(names)
        raise InputError(
            f"labels are a list with a name for each entry along the last axis of {shape}, not {got}."
        )
    return names


def by_name(value: Any, labels: Labels | None) -> Any:
    """`value` with its named entries in the order of `labels`, and no others. What has no names stays as it is."""
    if labels is None:
        return value
    if isinstance(value, Mapping):
        columns = list(value.values())
        picked = [columns[i] for i in positions(list(map(str, value)), labels)]
        if len({np.shape(column) for column in picked}) > 1:
            raise InputError("these named columns differ in length. Give each the same number of rows.")
        return np.moveaxis(np.ma.array(picked), 0, -1)
    if isinstance(value, list):
        is_named = any(isinstance(row, Mapping) or labels_of(row) for row in value)
        return [by_name(row, labels) for row in value] if is_named else value
    if (names := getattr(getattr(value, "dtype", None), "names", None)) is not None:
        return by_name({name: value[name] for name in names}, labels)
    if (names := labels_of(value)) is None or names == labels:
        return value
    if _is_pandas(value):
        return value.take(positions(names, labels), axis=value.ndim - 1)
    return np.stack([np.asarray(value[names[i]]) for i in positions(names, labels)], -1)


def positions(names: Sequence[str], labels: Labels) -> list[int]:
    """Where each label is among `names`. Letter case and spaces count only where they tell names apart."""
    if tuple(names) == labels:
        return list(range(len(labels)))
    exact, loose = collections.defaultdict(list), collections.defaultdict(list)
    for i, name in enumerate(names):
        exact[name].append(i)
        loose[loosely(name)].append(i)
    found = [exact.get(label) or loose.get(loosely(label), []) for label in labels]
    if missing := [label for label, places in zip(labels, found, strict=True) if not places]:
        raise InputError(
            f"these values have no entry named {show_labels(missing)}. They have {show_labels(names)}.\n"
            "  Rename them to the spec's labels, or pass a plain array in that order, as from .to_numpy()."
        )
    uses = collections.Counter(i for places in found for i in places)
    if unclear := [
        x for x, places in zip(labels, found, strict=True) if len(places) > 1 or uses[places[0]] > 1
    ]:
        raise InputError(
            f"the name {show_labels(unclear[:1])} stands for more than one entry, so nothing can be matched to it.\n"
            "  Give each entry its own name, or pass a plain array in the order of the spec's labels."
        )
    return [places[0] for places in found]


def loosely(name: str) -> str:
    """Without letter case and outer spaces. An inner space is an underscore, as LightGBM makes it."""
    return name.strip().casefold().replace(" ", "_")


def show_labels(names: Sequence[str], most: int = 6) -> str:
    """The first few, for a message."""
    rest = len(names) - most
    return ", ".join(repr(name[:60]) for name in names[:most]) + f" and {rest} more" * (rest > 0)
