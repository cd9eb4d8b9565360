"""The file of named sets of rules that a server follows."""

from typing import cast

from pydantic import ValidationError

from gpan.core.errors import InputError
from gpan.items.rules import Rules
from gpan.locations import read_yaml
from gpan.recommender import Recommender
from gpan.serving.server.schemas import RuleFields, describe_invalid


def read_rule_sets(file: str, recommender: Recommender) -> dict[str, Rules]:
    """The sets by name, each of which the model can apply. Values are read as text, so that 007 stays 007."""
    found = {}
    for name, given in read_yaml(file, "rules file", "names such as home to rules", as_text=True).items():
        try:
            try:
                found[name] = cast(Rules, RuleFields.model_validate(given or {}, strict=False).model_dump())
            except ValidationError as error:
                raise InputError(describe_invalid(error, RuleFields, "Its rules")) from None
            recommender.selection(found[name])
        except InputError as error:
            raise InputError(f"{file}, set {name!r}: {error}") from None
    return found
