"""What the plots share: matplotlib, imported when it is first needed, and one look."""

import textwrap
from typing import Any

from fhejax._extras import needing
from fhejax.errors import InputError

# Okabe and Ito's colours, which stay apart for colour-blind readers.
BLUE, SKY, GREEN, ORANGE, RED, PINK = "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00", "#cc79a7"
GREY = "#999999"


def axes(ax: Any, title: str, height: float) -> Any:
    """The given axes, or new ones, with a title that may hold the user's text."""
    with needing("plot"):
        from matplotlib.axes import Axes
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(8, height), layout="constrained")[1]
    elif not isinstance(ax, Axes):
        raise InputError(
            f"ax= takes one matplotlib Axes, not {type(ax).__name__}. Leave it out for a new figure."
        )
    ax.set_title(textwrap.fill(title, 90), loc="left", fontsize=10, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend(ax: Any, handles: Any = None, pad: float = 3.5) -> None:
    """A legend `pad` lines below the axes, where it hides nothing."""
    ax.legend(
        handles=handles,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=pad + 0.5,
        ncols=4,
        frameon=False,
        fontsize=9,
    )


def whole_ticks(*axis: Any) -> None:
    """Ticks at whole numbers alone."""
    for each in axis:
        each.get_major_locator().set_params(integer=True, min_n_ticks=1)
