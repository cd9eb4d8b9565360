"""A caller's carts as queries."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from gpan.core.dataset import UNKNOWN, Queries, Vocabulary
from gpan.core.errors import InputError
from gpan.core.histories import Histories, is_list
from gpan.core.ids import as_ids
from gpan.core.task import EncodedQueries
from gpan.ranking.carts import as_carts

_EACH_CART = "Each cart, as in [['a', 'b'], {'user': 'u', 'items': ['c']}],"


def items_in(cart: Any) -> list[str]:
    """The ids in a cart, which is a list or a dict with the key items."""
    items: Any = cart.get("items") if isinstance(cart, Mapping) else cart
    if not is_list(items):
        raise InputError(f"{_EACH_CART} needs a list of items.")
    return [item for item in as_ids(items, _EACH_CART) if item]


def owners_of(carts: Sequence[Any]) -> list[dict[str, Any]]:
    """Each cart as a query for its user or session alone."""
    given = (cart if isinstance(cart, Mapping) else {} for cart in carts)
    return [
        {key: value for key, value in cart.items() if value is not None} | {"items": []} for cart in given
    ]


def encode_carts(
    carts: Sequence[Any], items: Vocabulary, encode: Callable[[list[Any]], EncodedQueries]
) -> Queries:
    """The carts' items that are among `items`, with each owner's history as `earlier`.

    `encode` takes queries as `recommend` does, and so refuses what the model cannot read.
    """
    lists = list(map(items_in, carts))
    numbers = items.encode(list(chain.from_iterable(lists)))
    keys = (np.arange(len(lists)).repeat(list(map(len, lists))) << 32) + numbers
    of_users = isinstance(encode([[]]).queries, Histories)
    earlier = None
    owners = owners_of(carts)
    if any(owner.keys() - {"items"} for owner in owners):
        if not of_users:  # the items tell whether a visitor's latest session is this one
            owners = [owner | {"items": ids} for owner, ids in zip(owners, lists, strict=True)]
        found = encode(owners).queries
        earlier = found if of_users else found.earlier
    earlier = earlier and earlier.known(len(items))
    return as_carts(np.unique(keys[numbers != UNKNOWN]), len(lists), earlier, of_users=of_users)
