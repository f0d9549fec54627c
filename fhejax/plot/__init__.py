"""Pictures of parameters, layouts and programs. They need matplotlib, which the `plot` extra installs.

Each function draws on `ax`, or on a new pyplot figure, and returns the axes. None needs a key.
"""

from fhejax.plot.ciphertexts import chain, layout
from fhejax.plot.programs import fit, precision, schedule

__all__ = ["chain", "fit", "layout", "precision", "schedule"]
