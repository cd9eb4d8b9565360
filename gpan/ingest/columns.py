"""Which column plays which role: by the user's word, by its name, or by a layout that is known."""

import re
from collections.abc import Sequence

from gpan.core.errors import InputError
from gpan.ingest.names import INNER, ORDER, VISITOR, Choice, plain, usual
from gpan.ingest.table import Table
from gpan.ingest.times import same_days, time_kind

Roles = dict[str, int]

_CLICKS = ("session", "user", "item", "items", "prefix", "time", "clock", "order", "type")
_USED = {
    "sessions": _CLICKS,
    "queries": _CLICKS,
    "ratings": ("user", "item", "items", "rating", "time", "clock"),
    "users": ("user",),
}
"""By task. `queries` are sessions, and `users` people, to recommend for."""
_NEEDED = {"ratings": (("user",), ("item", "items"), ("rating",)), "users": (("user",),)}
"""One role from each group. Clicks need a session or a user too, unless a row lists a session's items."""

_ASIN, _REVIEWER = r"B[0-9A-Z]{9}|0\d{8}[\dX]|\d{9}X", r"A[0-9A-Z]{8,27}"
_CLOCK = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)?\s*([AaPp][Mm]|Z|[+-]\d\d:?\d\d)?"
_SPAN_NAME = r"dura|dauer|length|dwell|spent|elapsed|timeon|(play|watch|run)time"


class MissingColumn(InputError):
    pass


def has_ratings(table: Table, choice: Choice) -> bool | None:
    """None for a table that holds no events."""
    if not table.first_rows:
        return None
    if "rating" in choice.named:
        return choice.named["rating"].lower() != "none"
    if not table.header:
        return not choice.places() and "rating" in _known_layout(table)
    named = {choice.role(name): n for n, name in enumerate(table.header) if usual(name) != ORDER}
    if named.keys().isdisjoint(["session", "user"]) or named.keys().isdisjoint(["item", "items"]):
        return None
    if "rating" not in named or "session" in named:  # beside sessions, it is the product's own rating
        return False
    items = table.sample(named.get("item", 0))
    rated = set(zip(items, table.sample(named["rating"]), strict=False))
    return "type" not in named or len(rated) > len(set(items)) or len(set(items)) == len(items)


def find_roles(table: Table, task: str, choice: Choice) -> Roles:
    roles = _chosen(table, choice)
    free = [role for role in _USED[task] if role not in choice.named]
    free = [
        role for role in free if role not in ("item", "items") or roles.keys().isdisjoint(["item", "items"])
    ]
    if table.header:
        for role in sorted(free, key=lambda role: role not in ("item", "items")):
            roles |= _by_name(table, role, roles, task)
        roles = _refined(table, roles, free)
    elif not choice.places():
        layout = {"user": 0} if task == "users" and len(table.first_rows) == 1 else _known_layout(table)
        roles = {role: column for role, column in layout.items() if role in free}
    groups = _NEEDED.get(task, (("item", "items"), ("session", "user", "items")))
    for group in groups:
        if roles.keys().isdisjoint(group):
            raise MissingColumn(
                f"{table.name} has no {' or '.join(role for role in group if role != 'items')} column. "
                f"{_found(table)} Name it with --columns {group[0]}={'NAME' if table.header else 'NUMBER'}."
            )
    if "time" in free:
        _check_time(table, roles, "clock" in free)
    return {role: roles[role] for role in _USED[task] if role in roles}


def _refined(table: Table, roles: Roles, free: Sequence[str]) -> Roles:
    """What a name means beside the other columns."""
    names = [plain(name) for name in table.header or ()]

    def is_free(role: str) -> bool:
        return role in roles and role in free

    if "session" in free and "session" not in roles and {"name", "lineitemsku"} <= set(names):
        roles["session"] = names.index("name")  # Shopify's number of an order
    if is_free("items") and "item" in roles:  # RecBole's item_id_list is what came before the item
        listed = roles.pop("items")
        roles |= {"prefix": listed} if names[listed] == "itemidlist" and "prefix" in free else {}
    owners = table.sample(roles.get("session", roles.get("user", 0)))
    if is_free("item") and (
        roles["item"] in table.lists or (names[roles["item"]] == "items" and len(set(owners)) == len(owners))
    ):
        roles["items"] = roles.pop("item")
    if is_free("time") and _mostly(_CLOCK, table.sample(roles["time"])):
        days = [
            n
            for n, name in enumerate(table.header or ())
            if usual(name)[0] == "time" and _days_only(table.sample(n))
        ]
        roles |= {"time": days[0], "clock": roles["time"]} if days else {}
    timed = "time" in roles and ("clock" in roles or not _days_only(table.sample(roles["time"])))
    if is_free("clock") and ("time" not in roles or not _days_only(table.sample(roles["time"]))):
        del roles["clock"]
    if is_free("order") and (timed or not _mostly(r"[\d.,\s]+", table.sample(roles["order"]))):
        del roles["order"]
    return roles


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


def _by_name(table: Table, role: str, taken: Roles, task: str) -> Roles:
    item, ranks = taken.get("item", taken.get("items")), {}
    own_list = (
        table.label(item).rpartition(".")[0] + "." if item is not None and item in table.lists else None
    )
    for column, name in enumerate(table.header or ()):
        its, rank = usual(name)
        beside_item = own_list is not None and name.startswith(own_list)
        if (
            its == role
            and column not in taken.values()
            and (column not in table.lists or own_list or "item" in role)
        ):
            # Every click has a visitor, but only those of people who signed in have a user.
            first = (role, rank) == VISITOR and "session" in _USED[task]
            ranks[column] = -1 if first else rank - 2 * INNER * beside_item
    if role == "session" and ("user" in taken or "user" in [usual(name)[0] for name in table.header or ()]):
        ranks = {
            n: rank for n, rank in ranks.items() if rank % INNER != ORDER[1]
        }  # an order is a last resort
    optional = role in ("order", "type", "items") or (role == "user" and "session" in taken)
    filled = {n: rank for n, rank in ranks.items() if table.sample(n)} or ({} if optional else ranks)
    best = [column for column, rank in filled.items() if rank == min(filled.values())]
    if role == "time" and len(filled) > 1 and _days_only(table.sample(best[0])):
        best = [n for n in filled if not _days_only(table.sample(n))][:1] or best
    if len(best) > 1 and not all(table.first_rows[n].equals(table.first_rows[best[0]]) for n in best):
        if optional:
            return {}
        raise _question(table, best, role)
    return {role: best[0]} if best else {}


def _check_time(table: Table, roles: Roles, clock_is_free: bool) -> None:
    """Ask where a column of unknown name may be the time, or a better one. Row order is no stand-in."""
    free = [n for n in range(len(table.first_rows)) if n not in roles.values()]
    others = {n: table.sample(n) for n in free if not re.search(_SPAN_NAME, plain(table.label(n)))}
    timed = sorted((n for n, cells in others.items() if time_kind(cells)), key=lambda n: -len(set(others[n])))
    if "time" not in roles:
        if (
            timed
        ):  # an event's own time has the most values, and a session's start or a release date has fewer
            raise _question(table, timed, "time", ", or use the order of the rows with time=none")
        return
    own, label = table.sample(roles["time"]), table.label(roles["time"])
    dated = [n for n in timed if time_kind(others[n]) == "date"]
    if dated and (
        _mostly(_CLOCK, own) or (_mostly(r"\d{1,7}([.,]\d+)?", own) and not _mostly(r"4\d{4}[.,]\d+", own))
    ):
        role = "clock" if _mostly(_CLOCK, own) else "order"
        raise _question(
            table, [dated[0], roles["time"]], "time", f"; add {role}={label} if that orders a day's events"
        )
    if _days_only(own) and roles.keys().isdisjoint(["clock", "order"]):
        if clock_is_free and (clocks := [n for n, cells in others.items() if _mostly(_CLOCK, cells)]):
            raise _question(table, clocks, "clock", ", or clock=none")
        finer = [n for n in timed if not _days_only(others[n]) and same_days(own, others[n])]
        if finer:
            raise _question(table, [*finer, roles["time"]], "time")


def _question(table: Table, columns: Sequence[int], role: str, more: str = "") -> InputError:
    names = [table.label(n) if table.header else str(n + 1) for n in columns]
    what = "time of day" if role == "clock" else role
    return InputError(
        f"{table.name}: {' or '.join(map(table.label, columns))} could be the {what}. "
        f"Choose with --columns {role}={names[0]}{more}."
    )


def _known_layout(table: Table) -> Roles:
    """Only the look of its ids can tell what a file with no header holds."""
    if table.lists:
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
