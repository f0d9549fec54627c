"""How values look in a notebook: a small table of facts. Everything in it is escaped."""

import html
import math
from collections.abc import Mapping, Sequence

from fhejax.errors import Error

Rows = Mapping[str, str | Sequence[str] | None]

# No colour is set, so that a card suits light and dark themes. The classes keep MathJax off any dollar signs.
_CARD = (
    '<div class="fhejax tex2jax_ignore mathjax_ignore" style="display:inline-block;padding:6px 10px;'
    'border:1px solid #8886;border-radius:6px"><b>{}</b>'
    '<table style="margin:4px 0 0;table-layout:auto">{}</table></div>'
)
_CELL = "text-align:left;vertical-align:top;padding:1px 12px 1px 0"
_ROW = (
    f'<tr style="background:none"><td style="{_CELL};opacity:0.7">{{}}</td><td style="{_CELL}">{{}}</td></tr>'
)


def card(title: str, rows: Rows) -> str:
    """HTML for labelled facts, each a line or several. Empty ones are left out."""
    lines = {label: [fact] if isinstance(fact, str) else fact for label, fact in rows.items() if fact}
    body = (_ROW.format(html.escape(k), "<br>".join(map(html.escape, v))) for k, v in lines.items())
    return _CARD.format(html.escape(title), "".join(body))


class Displayed:
    """Shows as a card of its `_facts`, which are public metadata and never the contents of an array."""

    def _facts(self) -> Rows:
        raise NotImplementedError

    def _repr_html_(self) -> str | None:
        try:
            return card(type(self).__name__, self._facts())
        except (Error, AttributeError, IndexError):  # jax.tree.map can put anything in place of an array
            return None


def show_bytes(size: float) -> str:
    """Such as "1.5 MiB"."""
    power = min(int(math.log2(max(size, 1))) // 10, 3)
    return f"{size / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"


def show_seconds(seconds: float) -> str:
    """Such as "1.5 ms"."""
    factor, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{seconds * factor:.3g} {unit}"


def show_level(level: int, depth: int) -> str:
    """A level as a gauge, with what it means."""
    gauge = "●" * level + "○" * (depth - level) + " " if 0 < depth <= 32 else ""
    return (
        f"{gauge}{level} of {depth}: "
        + {0: "no product", 1: "1 product"}.get(level, f"{level} products in a row")
        + " can follow"
    )
