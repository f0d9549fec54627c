"""Measuring and checking a machine: `fhejax bench` and `fhejax doctor`."""
