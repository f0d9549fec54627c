"""Files: saving and loading every public object, and the store."""

from fhejax.runtime import pickling  # noqa: F401 (registers programs with pickle)
from fhejax.runtime.files import describe, dumps, load, loads, save
from fhejax.runtime.store import Store

__all__ = ["Store", "describe", "dumps", "load", "loads", "save"]
