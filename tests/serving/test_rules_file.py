"""Rules in requests, and the named sets in a file that the server follows."""

import json
from functools import partial

import pytest
from pydantic import ValidationError

from gpan.core.errors import InputError
from gpan.serving.server import scoring
from gpan.serving.server.schemas import RecommendRequest, SimilarRequest, describe_invalid
from gpan.serving.server.served_model import ServedModel
from gpan.serving.server.settings import ServerSettings
from gpan.serving.server.state import ServerState
from tests.items.shop import table, with_table

HOME = """
home:
  where: {category: {not: [dolls]}, price: {max: 50}}
  pin: [007]
  max_per: {category: 2}
  boost: [{column: price, factor: 1.5}]
  explore: 0.10
  exclude_seen: yes
  fields: [title]
plain:
"""
AS_KEYWORDS = {
    "where": {"category": {"not": ["dolls"]}, "price": {"max": 50}},
    "pin": ["007"],
    "max_per": {"category": 2},
    "boost": [{"column": "price", "factor": 1.5}],
    "explore": 0.1,
    "exclude_seen": True,
    "fields": ["title"],
}


@pytest.fixture(scope="module")
def model():
    return with_table("gpan")[0].with_items(table(2, 3).assign(item="007", price=5))


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "rules.yaml").write_text(HOME)
    return path


def started(model, file):
    return ServerState(ServedModel(model, 7, None), ServerSettings("toy", rules=str(file)))


def answer(state, **body):
    request = RecommendRequest.model_validate_json(json.dumps({"queries": [["i1", "i9"]], "k": 10} | body))
    return scoring.recommend(state.current, [request])[0].body


def test_a_named_set_is_its_keywords_and_a_request_cannot_lift_its_filters(model, file):
    state = started(model, file)
    ask = partial(answer, state)
    expected = model.recommend([["i1", "i9"]], 10, **AS_KEYWORDS).to_dict("records")
    assert ask(rules="home")["rows"] == ask(**AS_KEYWORDS)["rows"] == expected
    assert expected[0]["item"] == "007"
    assert ask(rules="plain") == ask()
    rows = ask(rules="home", where={"category": ["dolls", "kites"]}, fields=["category"], pin=[])["rows"]
    assert {row["category"] for row in rows} == {"Toys > Indoor > kites"}
    assert "filter contradicts" in ask(rules="home", exclude=["007"])["notes"][0]
    similar = scoring.similar(state.current, [SimilarRequest(items=["i3"], rules="home")])
    assert similar[0].body["rows"][0]["item"] == "007"
    with pytest.raises(InputError, match="Did you mean 'home'"):
        ask(rules="hoem")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("home: {pin: [i3", "not valid YAML"),
        ("", "must map names"),
        ("home: {pins: [i3]}", "set 'home': Unknown field 'pins'"),
        ("home: {max_per: {brand: 2}}", "set 'home': Unknown max_per column 'brand'"),
        ("home: {explore: lots}", "set 'home': explore"),
        ("pin: [i3]", "set 'pin': Its rules"),
    ],
)
def test_a_bad_file_leaves_the_last_good_one_and_starts_no_server(model, file, text, problem):
    state = started(model, file)

    def first_after(content):
        file.write_text(content)
        state.refresh_stock()
        state.refresh_stock()
        return answer(state, rules="home")["rows"][0]["item"]

    assert first_after(text) == "007"
    assert problem in state.problems["rules"]
    with pytest.raises(InputError, match=problem):
        started(model, file)
    assert first_after("home: {pin: [i4]}") == "i4"
    assert not state.problems


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"max_per": {"brand": "two"}}, "max_per.brand: Input should be a valid integer"),
        ({"boost": [{"column": "price", "factor": 2}] * 65}, "boost: "),
        ({"fields": "title"}, "fields: "),
    ],
)
def test_a_malformed_rule_is_named(body, message):
    with pytest.raises(ValidationError) as caught:
        RecommendRequest.model_validate_json(json.dumps({"queries": []} | body))
    assert describe_invalid(caught.value, RecommendRequest).startswith(message)
