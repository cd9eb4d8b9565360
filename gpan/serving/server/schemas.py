"""The bodies of requests and answers. They check what comes in, and make the OpenAPI page."""

from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal, Required, Self, cast

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    ValidationError,
    create_model,
    model_validator,
)
from pydantic_core import core_schema
from typing_extensions import TypedDict

from gpan.core.errors import unknown
from gpan.items.rules import RULES, Rules
from gpan.serving.server.settings import MAX_EVENTS, MAX_K, MAX_PAIRS, MAX_QUERIES, MAX_ROWS

PAIRS_PER_QUERY = 100
"""Predicting this many ratings counts as much work as one query."""
LONGEST_NAME, MAX_CONDITIONS = 50, 64


def _one_of(choices: list[Any], message: str) -> GetPydanticSchema:
    """A union that fails with one message, where pydantic would give one for each choice."""
    union = core_schema.union_schema(choices, custom_error_type="id_type", custom_error_message=message)
    return GetPydanticSchema(lambda *_: dict(union))


_ID = [
    core_schema.str_schema(strict=True),
    core_schema.int_schema(strict=True),
    core_schema.float_schema(strict=True, allow_inf_nan=False),
]
_ANY_ID = core_schema.union_schema(list(_ID))
_LIST_OF_IDS = core_schema.list_schema(_ANY_ID, fail_fast=True)
Id = Annotated[str | int | float, _one_of(_ID, "An id is text or a number")]
Ids = Annotated[list[Id], Field(fail_fast=True)]
_VISITOR = core_schema.typed_dict_schema(
    {
        key: core_schema.typed_dict_field(core_schema.nullable_schema(kind), required=False)
        for key, kind in {"user": _ANY_ID, "session": _ANY_ID, "items": _LIST_OF_IDS}.items()
    },
    extra_behavior="forbid",
)
Query = Annotated[
    Any,
    _one_of(
        [_LIST_OF_IDS, *_ID, _VISITOR],
        "A query is an id, a list of ids, or an object of user, session and items. An id is text or a number",
    ),
]


class Accepted(BaseModel):
    accepted: int
    clamped: int = Field(description="Those that were dated in the future, and now have the server's time.")


class Recommendation(BaseModel):
    """It also has the columns that `fields` names."""

    model_config = ConfigDict(extra="allow")

    query: int = Field(description="The query's position in the request, from 0.")
    rank: int = Field(description="From 1.")
    item: str
    score: float
    fallback: bool = Field(description="True where the model knows nothing in the query.")
    rating: float | None = Field(None, description="The predicted rating, from a rating model that ranks.")
    reason: str | None = Field(None, description="With `explain`: the strongest part of the score.")
    because: str | None = Field(
        None, description="With `explain`: the query's item behind the reason, or empty."
    )
    version: int | str | None = Field(None, description="Where both arms of an A/B test answer one request.")


class Prediction(BaseModel):
    user: str
    item: str
    rating: float
    fallback: bool = Field(description="True where the model does not know the user or the item.")


Version = Annotated[
    int | str, Field(description="The registered version's number; for another REF, its training run's id.")
]


class Recommendations(BaseModel):
    version: Version
    rows: list[Recommendation]
    unknown: dict[str, list[str] | dict[str, list[str]]] | None = Field(
        None,
        description="Only if there are any: by the request's field, the ids that the model does not know, "
        "and under `where`, by column, the values that no item has.",
    )
    notes: list[str] | None = Field(
        None, description="Only if there are any: what in the rules had no effect."
    )


class Predictions(BaseModel):
    version: Version
    rows: list[Prediction]


class ArmFigures(BaseModel):
    version: Version
    visitors: int
    lists: int
    events: dict[str, int] = Field(description="By type, those on items that it had shown to the visitor.")


class Difference(BaseModel):
    champion: float
    challenger: float
    difference: float = Field(description="The challenger's less the champion's.")
    low: float | None = Field(default=None, description="Of a 95% interval, which holds at every look.")
    high: float | None = None
    winner: str | None = Field(default=None, description="An arm, once the interval leaves out 0.")


class Comparison(BaseModel):
    share: float
    champion: ArmFigures
    challenger: ArmFigures
    events_a_visitor: dict[str, Difference] = Field(description="By type.")


class Health(BaseModel):
    """Where a token is required, a caller without it gets only `status`."""

    status: Literal["ok", "degraded"]
    version: Version | None = None
    stock: dict[str, int] | None = Field(default=None, description="How many ids `allow` and `exclude` have.")
    problems: dict[str, str] | None = Field(default=None, description="What is wrong, by kind.")


class Refusal(BaseModel):
    detail: str = Field(description="The cause.")


class RequestBody(BaseModel):
    """A request that has no unknown field, and no value that needs converting."""

    model_config = ConfigDict(extra="forbid", strict=True)
    answer: ClassVar[type[BaseModel]]

    @property
    def cost(self) -> int:
        """The work that it asks for, in queries."""
        raise NotImplementedError

    def batch_key(self) -> object:
        """Requests of one class with equal keys can be scored in one call."""
        return None


def _rule_field(kind: Any, description: str) -> Any:
    """A rule as JSON has it. Each condition costs a pass over the catalogue, so their number is limited."""
    if kind is RULES["allow"][0]:
        return Ids | None, Field(None, description=description)
    limit = None if kind in (bool | None, float | None) else MAX_CONDITIONS
    return kind, Field(None, description=description, max_length=limit)


RuleFields: Any = create_model(
    "RuleFields", __base__=RequestBody, **{name: _rule_field(*rule) for name, rule in RULES.items()}
)
"""The `Rules`, as a request or the rules file gives them."""


class ListRequest(RuleFields):  # type: ignore[misc]
    """A request for a list of items for each entry of the field that `subject` names."""

    answer = Recommendations
    subject: ClassVar[str]

    k: int = Field(20, ge=1, le=MAX_K, description="How many items in each list.")
    rules: str | None = Field(
        None,
        description="The name of a set in the server's rules file. The request's filters apply as well as "
        "the set's, and its other rules instead.",
    )

    @model_validator(mode="after")
    def _within_limit(self) -> Self:
        if len(self.asked) * self.k > MAX_ROWS:
            raise ValueError(f"{self.subject} times k must be at most {MAX_ROWS:,}. Send several requests")
        return self

    @property
    def asked(self) -> list[Any]:
        return cast(list[Any], getattr(self, self.subject))

    @property
    def cost(self) -> int:
        return max(1, len(self.asked))

    def own_rules(self) -> Rules:
        return cast(Rules, {name: getattr(self, name) for name in RULES})

    def keywords(self) -> dict[str, Any]:
        """The fields that are neither the `subject` nor rules. Each reaches the model under its own name."""
        return dict(self.model_dump(exclude={self.subject, "rules", *RULES}))

    def batch_key(self) -> str:
        return str(self.model_dump_json(exclude={self.subject}))


class RecommendRequest(ListRequest):
    """`queries`, and the keywords of a model's `recommend`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"queries": [["00731", "00268"]], "k": 5}]})
    subject = "queries"

    queries: list[Query] = Field(
        max_length=MAX_QUERIES,
        description="Each is a list of items, oldest first; a user; or any of `user`, `session` and `items`.",
    )
    explain: bool = Field(
        False, description="Give each row its `reason`, and the item that it is `because` of."
    )


class SimilarRequest(ListRequest):
    """`items`, and the keywords of a model's `similar`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"items": ["00731"], "k": 5}]})
    subject = "items"

    items: Ids = Field(
        max_length=MAX_QUERIES, description="Each gets a list, which never holds the item itself."
    )


class TogetherRequest(ListRequest):
    """Carts as `queries`, and the keywords of a model's `together`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"queries": [["00731", "00268"]], "k": 5}]})
    subject = "queries"

    queries: list[Query] = Field(
        max_length=MAX_QUERIES, description="Each is a cart: a list of items, or `items` and whose they are."
    )


class PredictRequest(RequestBody):
    """Pairs of a user and an item, as two lists of the same length."""

    answer = Predictions

    users: Ids = Field(max_length=MAX_PAIRS)
    items: Ids = Field(max_length=MAX_PAIRS)

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if len(self.users) != len(self.items):
            raise ValueError(f"Give one item for each user, not {len(self.items)} for {len(self.users)}")
        return self

    @property
    def cost(self) -> int:
        return 1 + len(self.users) // PAIRS_PER_QUERY


class Event(TypedDict, total=False):
    """It needs a session or a user. `time` is ISO 8601, or Unix seconds or milliseconds."""

    item: Required[Id]
    session: Id | None
    user: Id | None
    type: str | None
    time: Annotated[datetime, Field(strict=False)] | None
    id: Id | None


class EventsRequest(RequestBody):
    """What visitors did, oldest first. An event that is sent twice with its `time` or `id` counts once."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"events": [{"session": "s1", "item": "00731", "type": "view"}]}]}
    )
    answer = Accepted

    events: list[Event] = Field(max_length=MAX_EVENTS, fail_fast=True)


def describe_invalid(error: ValidationError, schema: type[RequestBody], whole: str = "The body") -> str:
    """One thing that is wrong with a body. An unknown field comes first, since it may be a misspelt one."""
    errors = error.errors(include_url=False, include_context=False, include_input=False)
    first = min(errors, key=lambda each: each["type"] != "extra_forbidden")
    if first["type"] == "extra_forbidden":
        fields = Event.__annotations__ if first["loc"][:-2] == ("events",) else schema.model_fields
        return str(unknown("field", str(first["loc"][-1])[:LONGEST_NAME], fields))
    place = "".join(
        f"[{part}]" if isinstance(part, int) else f".{part[:LONGEST_NAME]}" for part in first["loc"]
    )
    return f"{place[1:] or whole}: {first['msg'].removeprefix('Value error, ')}."
