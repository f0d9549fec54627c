"""Answers for attributes that newcomers look for in the wrong place."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from fhejax.errors import InputError


class MissingAttributeError(InputError, AttributeError):
    """An attribute that does not exist, and what to use instead."""


class Advised:
    """`_advice` maps names, separated by spaces, to their cure. They stay out of `dir` and of completion."""

    _advice: ClassVar[Mapping[str, str]] = {}

    if not TYPE_CHECKING:  # a type checker would take every attribute to exist

        def __getattr__(self, name: str) -> Any:
            for names, cure in self._advice.items():
                if name in names.split():
                    raise MissingAttributeError(f"this {type(self).__name__} has no `{name}`. {cure}")
            return object.__getattribute__(self, name)  # for its error, which may come from within a property
