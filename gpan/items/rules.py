"""The rules for a list, declared once: Python's keywords, the flags and the HTTP fields are made from this.

It imports nothing heavy, since the command line reads it at every start.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypedDict, TypeVar, get_args

F = TypeVar("F", bound=Callable[..., Any])

Ids = Iterable[Any] | Path | None
Where = Mapping[str, Any]
"""By column: a value, a list of values of which any will do, or a dict of min, max, any, all and not."""
Boost = Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""One or several of {"where": ..., "factor": 2} and {"column": "margin", "factor": 2}."""


class Rules(TypedDict, total=False):
    """What a list may hold and in which order, and what its rows tell. None is the same as no rule."""

    exclude_seen: Annotated[
        bool | None, "Leave out what the query has seen. Default: for users, unless they repeat."
    ]
    only_seen: Annotated[bool | None, "Only what the query has seen, to buy again."]
    allow: Annotated[Ids, "Only these items."]
    exclude: Annotated[Ids, "Never these items."]
    where: Annotated[Where | None, "Only items whose row of the item table fits."]
    max_per: Annotated[Mapping[str, int] | None, "At most so many items that share a value of a column."]
    pin: Annotated[Ids, "These items first, unless a filter leaves them out."]
    boost: Annotated[Boost | None, "Move items up by a factor: with 2, from place 10 to place 5."]
    explore: Annotated[float | None, "The share of the places that go to new items."]
    fields: Annotated[Sequence[str] | None, "Columns of the item table to add to the rows."]


RULES: dict[str, tuple[Any, ...]] = {name: get_args(hint) for name, hint in Rules.__annotations__.items()}
"""By name: each rule's type, and its help."""


def with_rules(annotations: Mapping[str, Any] = Rules.__annotations__) -> Callable[[F], F]:
    """A decorator that shows a keyword for each rule in a function's signature, in place of its `**rules`."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        rules = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in annotations.items()
        ]
        function.__signature__ = signature.replace(parameters=own + rules)  # type: ignore[attr-defined]
        return function

    return decorate
