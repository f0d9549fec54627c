"""Deployment: files for every public object, the store, and in `sharding` the work on a mesh."""

from fhejax.runtime import pickling  # noqa: F401 (registers programs with pickle)
from fhejax.runtime.description import describe
from fhejax.runtime.files import dumps, load, loads, save
from fhejax.runtime.store import Store

__all__ = ["Store", "describe", "dumps", "load", "loads", "save"]
