"""Finding the user's line behind an equation."""

import linecache
import os
import pathlib
import re
import sysconfig
from typing import Any

import jax

_OURS = (str(pathlib.Path(__file__).parents[2]) + os.sep, str(pathlib.Path(jax.__file__).parent) + os.sep)
_INSTALLED = (*_OURS, *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")))


def is_library(file_name: str) -> bool:
    """Whether a file is part of fhejax, JAX, Python or an installed package."""
    return file_name.startswith(_INSTALLED)


def where(source_info: Any) -> str:
    """Such as "model.py:14, in `h = h * h`": the innermost frame that the user wrote."""
    traceback = getattr(source_info, "traceback", None)
    frames = [] if traceback is None else [f for f in traceback.frames if not f.file_name.startswith(_OURS)]
    if not frames:
        return "an unknown line"
    frame = next((f for f in frames if not is_library(f.file_name)), frames[0])
    text = linecache.getline(frame.file_name, frame.line_num).strip()
    in_notebook = re.search(r"ipykernel_\d+[\\/]\d+\.py$", frame.file_name)
    return f"{'cell' if in_notebook else os.path.basename(frame.file_name)}:{frame.line_num}" + (
        f", in `{text}`" if text else ""
    )
