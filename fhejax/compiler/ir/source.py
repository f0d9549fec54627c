"""Finding the user's line behind an equation."""

import inspect
import linecache
import os
import pathlib
import re
import sysconfig
import traceback
import warnings
from typing import Any

import jax

_OURS = (str(pathlib.Path(__file__).parents[2]) + os.sep, str(pathlib.Path(jax.__file__).parent) + os.sep)
_INSTALLED = (*_OURS, *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")))


def is_library(file_name: str) -> bool:
    """Whether a file is part of fhejax, JAX, Python or an installed package."""
    return file_name.startswith(_INSTALLED)


def where(source_info: Any) -> str:
    """Such as "model.py:14, in `h = h * h`": the innermost frame that the user wrote."""
    stack = getattr(source_info, "traceback", None)
    frames = [] if stack is None else [f for f in stack.frames if not f.file_name.startswith(_OURS)]
    if not frames:
        return "an unknown line"
    frame = next((f for f in frames if not is_library(f.file_name)), frames[0])
    return show_line(frame.file_name, frame.line_num)


def warn(message: str) -> None:
    """A RuntimeWarning at the line that called into fhejax."""
    frames = enumerate(traceback.walk_stack(inspect.currentframe()), 1)
    level = next((i for i, (frame, _) in frames if not is_library(frame.f_code.co_filename)), 1)
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def show_line(file_name: str, number: int) -> str:
    """A place in a file, with its code if that can be read. A notebook's temporary file is called "cell"."""
    text = linecache.getline(file_name, number).strip()
    name = "cell" if re.search(r"ipykernel_\d+[\\/]\d+\.py$", file_name) else os.path.basename(file_name)
    return f"{name}:{number}, in `{text}`" if text else f"{name}:{number}"
