"""Keeping launches on a mesh of CPU devices from queueing.

XLA gives such devices as few as one thread each, and a collective needs them all at once. A launch that finds 32 others
in a device's queue waits on one of those threads. The collective then never starts, and XLA aborts the process.
"""

from typing import Any, TypeVar

import jax

T = TypeVar("T")


def paced(results: T, mesh: Any) -> T:
    """The results of a launch on `mesh`, once the next launch may follow."""
    return jax.block_until_ready(results) if mesh.devices.flat[0].platform == "cpu" else results
