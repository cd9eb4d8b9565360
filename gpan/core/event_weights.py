"""The setting `data.event_weights`: how much each type of event counts."""

import re
from contextlib import suppress

from gpan.core.errors import InputError

LEAST, MOST = 0.001, 1000


def parse_event_weights(text: str) -> dict[str, float]:
    """From `purchase=5,cart=2`, or from a dict or a config file's mapping, which arrives as its text."""
    weights: dict[str, float] = {}
    for entry in filter(str.strip, text.strip(" {}").split(",")):
        kind, weight = "", 0.0
        if found := re.fullmatch(r"(.+)[=:]([^=:]+)", entry):
            with suppress(ValueError):
                kind, weight = found[1].strip(" '\"").lower(), float(found[2])
        if not kind or kind in weights or not LEAST <= weight <= MOST:
            raise InputError(
                f"data.event_weights names each type once, with a weight from {LEAST} to {MOST:,}, as in "
                f"purchase=5,cart=2; not {entry.strip()!r}. To drop a type, use data.event_types."
            )
        weights[kind] = weight
    return weights
