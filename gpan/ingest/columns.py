"""Which column plays which role: by the user's word, by its name, or by a layout that is known."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpan.core.errors import InputError
from gpan.ingest.names import INNER, ORDER, VISITOR, Choice, is_basket, plain, usual
from gpan.ingest.table import Table
from gpan.ingest.times import same_days, time_kind

Roles = dict[str, int]

_ITEM = {"item", "items"}
_CLICKS = ("session", "user", "item", "items", "prefix", "time", "clock", "order", "type")
_LISTS = ("user", "item", "items", "rating", "time", "clock", "order", "type")
_USED = {
    "sessions": _CLICKS,
    "queries": _CLICKS,
    "ratings": ("user", "item", "items", "rating", "time", "clock"),
    "topn": _LISTS,
    "users": ("user",),
    "histories": ("user", "item", "items", "time", "clock", "order", "type"),
    "rated histories": _LISTS,
}
"""By task, and for each of QUERY_KINDS."""
QUERY_KINDS = ("queries", "users", "histories", "rated histories")
"""What is read to recommend for: sessions, people, and the events of people whom a model does not know."""
_USER, _ITEMS = ("user",), ("item", "items")
_NEEDED: dict[str, Any] = {"ratings": (_USER, _ITEMS, ("rating",)), "users": (_USER,)}
_NEEDED |= dict.fromkeys(("topn", "histories", "rated histories"), (_USER, _ITEMS))
"""One role from each group. Clicks need a session or a user too, unless a row lists a session's items."""

_ASIN, _REVIEWER = r"B[0-9A-Z]{9}|0\d{8}[\dX]|\d{9}X", r"A[0-9A-Z]{8,27}"
_CLOCK = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)?\s*([AaPp][Mm]|Z|[+-]\d\d:?\d\d)?"
_SMALL_NUMBER, _SPREADSHEET_TIME = r"\d{1,7}([.,]\d+)?", r"4\d{4}[.,]\d+"
_SPAN_NAME = r"dura|dauer|length|dwell|spent|elapsed|timeon|(play|watch|run)time"


class MissingColumn(InputError):
    pass


def has_ratings(table: Table, choice: Choice) -> bool | None:
    """Whether the table holds ratings and not clicks; None if it holds no events."""
    if not table.first_rows:
        return None
    if "rating" in choice.named:
        return choice.named["rating"].lower() != "none"
    if not table.header:
        return not choice.places() and "rating" in _known_layout(table)
    named = {choice.role(name): n for n, name in enumerate(table.header) if not is_basket(name)}
    if named.keys().isdisjoint(["session", "user"]) or named.keys().isdisjoint(_ITEM):
        return None
    if "rating" not in named or "session" in named:  # beside sessions, it is the product's own rating
        return False
    items = table.sample(named.get("item", 0))  # beside event types too, if each item always has the same
    rated = set(zip(items, table.sample(named["rating"]), strict=False))
    return "type" not in named or len(rated) > len(set(items)) or len(set(items)) == len(items)


def find_roles(table: Table, task: str, choice: Choice, rules: int = 4) -> Roles:
    """Each role's column; a MissingColumn if one that `task` needs has none."""
    roles = _chosen(table, choice)
    settled = {*choice.named, *(_ITEM if roles.keys() & _ITEM else ())}
    free = [role for role in _USED[task] if role not in settled]
    if table.header:
        for role in sorted(free, key=lambda role: role not in _ITEM):  # other roles look at the item's column
            roles |= _by_name(table, role, roles, task, rules)
        roles = _refined(table, roles, free)
        beside = _lists_beside(table, roles["item"]) if "item" in roles and rules > 3 else []
        if beside and "items" not in choice.named:
            roles["items"] = beside[0]
    elif not choice.places():
        layout = {"user": 0} if task == "users" and len(table.first_rows) == 1 else _known_layout(table)
        if layout.get("items") and "session" not in _USED[task]:  # an id and its items are then a user's
            layout = {"user": layout["session"], "items": layout["items"]}
        roles = {role: column for role, column in layout.items() if role in free}
    groups = _NEEDED.get(task, (("item", "items"), ("session", "user", "items")))
    for group in groups:
        if roles.keys().isdisjoint(group):
            raise MissingColumn(
                f"{table.name} has no {' or '.join(role for role in group if role != 'items')} column. "
                f"{_found(table)} Name it with --columns {group[0]}={'NAME' if table.header else 'NUMBER'}."
            )
    if rules > 3 and "item" in free and "item" in roles:
        _check_item(table, roles["item"])
    if "time" in free:
        _check_time(table, roles, "clock" in free)
    return {role: roles[role] for role in _USED[task] if role in roles}


def extra_roles(table: Table, roles: Roles, choice: Choice, rules: int) -> Roles:
    """The session, type and quantity, where the task reads without them. They raise no question."""
    if roles.keys().isdisjoint(_ITEM):
        return {}
    chosen, found = _chosen(table, choice), {}
    item = table.label(roles.get("item", roles.get("items", 0)))
    other_lists = {n for n in table.lists if not item.startswith(table.label(n).rpartition(".")[0] + ".")}
    for role in ["session"] * ("user" in roles) + ["type"] + ["quantity"] * (rules > 3):
        named = [n for n in _named(table, role) if n not in {*roles.values(), *other_lists}]
        if role in choice.named:
            named = [chosen[role]] if role in chosen else []
        if named and role not in roles:
            found[role] = named[0]
    return found


def other_owners(table: Table, roles: Roles, task: str, choice: Choice) -> list[list[str]]:
    """The roles and columns that could stand in for a user's column with many gaps, the best first."""
    if "session" in roles or "user" not in roles or "user" in choice.named:
        return []
    found = [["user", table.label(n)] for n in _named(table, "user") if n != roles["user"]]
    if "session" in _USED[task] and "session" not in choice.named:
        found += [["session", table.label(n)] for n in _named(table, "session")]
    return found


def _usual(table: Table, rules: int) -> list[tuple[str, int]]:
    """The usual role and rank of each column, given what kind of table it is."""
    names = list(map(plain, table.header or ()))
    found = [usual(name, rules) for name in table.header or ()]
    if "name" in names and "lineitemsku" in names:  # Shopify's number of an order
        found[names.index("name")] = usual("session")
    has_orders = any(own[0] == "session" and is_basket(name) for own, name in zip(found, names, strict=True))
    if rules > 3 and has_orders and "deviceid" in names:  # the till
        found[names.index("deviceid")] = "", 0
    return found


def _named(table: Table, role: str) -> list[int]:
    """The filled columns with a name for `role`, the best first."""
    ranked = sorted((rank, n) for n, (own, rank) in enumerate(_usual(table, 4)) if own == role)
    return [n for _, n in ranked if table.sample(n)]


def _refined(table: Table, roles: Roles, free: Sequence[str]) -> Roles:
    """What a name means beside the other columns."""
    names = [plain(name) for name in table.header or ()]

    def is_free(role: str) -> bool:
        return role in roles and role in free

    if is_free("items") and "item" in roles:  # RecBole's item_id_list is what came before the item
        listed = roles.pop("items")
        roles |= {"prefix": listed} if names[listed] == "itemidlist" and "prefix" in free else {}
    owners = table.sample(roles.get("session", roles.get("user", 0)))
    one_row_each = len(set(owners)) == len(owners)
    item = roles.get("item", 0)
    if is_free("item") and (item in table.lists or (names[item] == "items" and one_row_each)):
        roles["items"] = roles.pop("item")
    if is_free("time") and _mostly(_CLOCK, table.sample(roles["time"])):  # `time` beside `date`
        times = [n for n, name in enumerate(table.header or ()) if usual(name)[0] == "time"]
        if days := [n for n in times if _days_only(table.sample(n))]:
            roles |= {"time": days[0], "clock": roles["time"]}
    by_day = "time" in roles and _days_only(table.sample(roles["time"]))
    timed = "time" in roles and ("clock" in roles or not by_day)
    if is_free("clock") and not by_day:
        del roles["clock"]
    if is_free("order") and (timed or not _mostly(r"[\d.,\s]+", table.sample(roles["order"]))):
        del roles["order"]
    return roles


def _lists_beside(table: Table, item: int) -> list[int]:
    """Where the events of several items have them: `properties.products.sku` for `properties.sku`."""
    parent, dot, field = table.label(item).rpartition(".")
    names = [f"{parent}{dot}{inner}.{field}" for inner in ("products", "items", "line_items")]
    return [n for n in sorted(table.lists) if table.label(n) in names and item not in table.lists]


def _chosen(table: Table, choice: Choice) -> Roles:
    roles: Roles = {}
    names = [name.strip() for name in table.header or ()]
    for role, given in choice.named.items():
        exact = [n for n, name in enumerate(names) if name == given]
        found = exact or [n for n, name in enumerate(names) if plain(name) == plain(given) != ""]
        found = found or [n for n, name in enumerate(names) if name.endswith(f".{given}")]
        if not found and given.isdigit() and 1 <= int(given) <= len(table.first_rows):
            found = [int(given) - 1]
        if not found and given.lower() == "none":
            continue
        if len(found) != 1:
            problem = "several columns" if found else "no column"
            raise MissingColumn(f"{table.name} has {problem} {given!r} for --columns {role}. {_found(table)}")
        if found[0] in roles.values():
            raise InputError(f"--columns gives {table.label(found[0])} two roles. Give it one.")
        roles[role] = found[0]
    return roles


def _by_name(table: Table, role: str, taken: Roles, task: str, rules: int) -> Roles:
    """The filled column whose name ranks best for `role`, if any; a question if several tie."""
    ranks = _ranks(table, role, taken, task, rules)
    optional = role in ("order", "type", "items") or (role == "user" and "session" in taken)
    filled = {n: rank for n, rank in ranks.items() if table.sample(n)} or ({} if optional else ranks)
    best = [column for column, rank in filled.items() if rank == min(filled.values())]
    if role == "time" and len(filled) > 1 and _days_only(table.sample(best[0])):
        best = [n for n in filled if not _days_only(table.sample(n))][:1] or best
    if role == "item" and rules > 3:
        best = [n for n in best if not any(n in _lists_beside(table, other) for other in best)]
        best.sort(key=lambda n: len(set(table.sample(n))))  # a row's own key is the last to suggest
    if role == "type" and rules > 3:  # the finer of `event_type` and `event_name`
        best = sorted(best, key=lambda n: -len(set(table.sample(n))))[:1]
    if len(best) > 1 and not all(table.first_rows[n].equals(table.first_rows[best[0]]) for n in best):
        if optional:
            return {}
        raise _question(table, best, role)
    return {role: best[0]} if best else {}


def _ranks(table: Table, role: str, taken: Roles, task: str, rules: int) -> dict[int, int]:
    """The free columns that are named for `role`, each with its rank. The lowest is the best."""
    header, item = table.header or (), taken.get("item", taken.get("items", -1))
    item_list = table.label(item).rpartition(".")[0] + "." if item in table.lists else None
    known = _usual(table, rules)
    has_user = "user" in taken or any(own == "user" for own, _ in known)
    ranks = {}
    for column, name in enumerate(header):
        usual_role, rank = known[column]
        if usual_role != role or column in taken.values():
            continue
        if column in table.lists and not item_list and role not in _ITEM:
            continue
        if role == "session" and rank % INNER >= ORDER and has_user:
            continue  # an order is a session only as a last resort
        if (role, rank) == VISITOR and "session" in _USED[task]:  # only some visitors sign in as users
            rank = -1
        elif item_list and name.startswith(item_list):  # `events.ts` goes with `events.item`
            rank -= 2 * INNER
        ranks[column] = rank
    return ranks


def _check_item(table: Table, item: int) -> None:
    """Ask where the best name for the item is on a row's own key, or on a line's number in its order."""
    own = table.sample(item)
    if len(own) < 20:
        return
    numbers = np.array([float(cell) for cell in own if re.fullmatch(r"\d+(\.0+)?", cell)])
    steps, is_unique = np.diff(numbers), len(set(own)) == len(own)
    are_numbers = len(numbers) == len(own)
    counts_rows = are_numbers and is_unique and ((steps > 0).all() or (steps < 0).all())
    values, counts = np.unique(numbers, return_counts=True)
    counts_lines = are_numbers and values[0] <= 10 and counts.argmax() == 0 and len(set(np.diff(values))) < 2
    for rival in _named(table, "item"):
        cells = table.sample(rival)
        is_key = counts_rows or (is_unique and len(set(cells)) < 0.9 * len(cells))
        if cells != own and (is_key or (counts_lines and len(set(cells)) > len(set(own)))):
            raise _question(table, [rival, item], "item", f", if {table.label(item)} only numbers the rows")


def _check_time(table: Table, roles: Roles, clock_is_free: bool) -> None:
    """Ask where a column of unknown name may be the time, or a better one. Row order is no stand-in."""
    free = [n for n in range(len(table.first_rows)) if n not in roles.values()]
    others = {n: table.sample(n) for n in free if not re.search(_SPAN_NAME, plain(table.label(n)))}
    # An event's own time has the most values; a session's start or a release date has fewer.
    timed = sorted((n for n, cells in others.items() if time_kind(cells)), key=lambda n: -len(set(others[n])))
    if "time" not in roles:
        if timed:
            raise _question(table, timed, "time", ", or use the order of the rows with time=none")
        return
    own, label = table.sample(roles["time"]), table.label(roles["time"])
    dated = [n for n in timed if time_kind(others[n]) == "date"]
    is_clock = _mostly(_CLOCK, own)
    if dated and (is_clock or (_mostly(_SMALL_NUMBER, own) and not _mostly(_SPREADSHEET_TIME, own))):
        more = f"; add {'clock' if is_clock else 'order'}={label} if that orders a day's events"
        raise _question(table, [dated[0], roles["time"]], "time", more)
    if _days_only(own) and roles.keys().isdisjoint(["clock", "order"]):
        if clock_is_free and (clocks := [n for n, cells in others.items() if _mostly(_CLOCK, cells)]):
            raise _question(table, clocks, "clock", ", or clock=none")
        if finer := [n for n in timed if not _days_only(others[n]) and same_days(own, others[n])]:
            raise _question(table, [*finer, roles["time"]], "time")


def _question(table: Table, columns: Sequence[int], role: str, more: str = "") -> InputError:
    names = [table.label(n) if table.header else str(n + 1) for n in columns]
    what = "time of day" if role == "clock" else role
    return InputError(
        f"{table.name}: {' or '.join(map(table.label, columns))} could be the {what}. "
        f"Choose with --columns {role}={names[0]}{more}."
    )


def _known_layout(table: Table) -> Roles:
    """The roles in a file with no header, where its shape or the look of its ids gives them away."""
    if table.lists == {1}:
        return {"session": 0, "items": 1}
    cells = [table.sample(column) for column in range(len(table.first_rows))]
    while cells and not cells[-1]:
        cells.pop()
    if len(cells) in (3, 4) and _mostly(r"[1-5]([.,]\d+)?", cells[2]):
        lean = [_mostly(_REVIEWER, ids) - _mostly(_ASIN, ids) for ids in cells[:2]]
        if lean[0] != lean[1]:  # Amazon's files of 2014 have the user first, those of 2018 the item
            user = int(lean[1] > lean[0])
            return {"user": user, "item": 1 - user, "rating": 2} | ({"time": 3} if cells[3:] else {})
        rest = ",rating,time" if cells[3:] else ",rating"
        raise InputError(
            f"{table.name} has no header, and either of its first two columns could be the user. "
            f"{_found(table)} Add --columns user,item{rest} or --columns item,user{rest}."
        )
    if len(cells) in (4, 5) and time_kind(cells[1]) and _mostly(r"214\d{6}", cells[2]):  # Yoochoose
        return {"session": 0, "time": 1, "item": 2}
    raise MissingColumn(
        f"{table.name} has no header that says what its columns are. {_found(table)} Give their roles in "
        "order, as in --columns session,item,_,time, where _ skips a column; or for a sequence on each line, "
        "--columns session,items (or just items)."
    )


def _found(table: Table) -> str:
    columns = range(min(len(table.first_rows), 40))
    if table.header:
        return f"Its columns are: {', '.join(table.label(n)[:40] for n in columns)}."
    return f"Its first row is: {', '.join(''.join(table.sample(n)[:1])[:40] for n in columns)}."


def _days_only(cells: Sequence[str]) -> bool:
    return time_kind(cells) == "date" and not any(re.search(r"[1-9]\d?:|:\d?[1-9]", cell) for cell in cells)


def _mostly(pattern: str, cells: Sequence[str]) -> bool:
    return 2 * sum(bool(re.fullmatch(pattern, cell)) for cell in cells) > len(cells)
