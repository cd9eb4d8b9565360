"""Which column plays which role: by the user's word, by its name, or by a layout that is known."""

import re
from collections.abc import Sequence
from contextlib import suppress

from gpan.core.errors import InputError
from gpan.ingest.dates import DAY
from gpan.ingest.names import ROLES, USUAL, VISITOR, Choice, plain
from gpan.ingest.table import SAMPLE, BadCell, Table
from gpan.ingest.times import parse_times, time_kind

Roles = dict[str, int]

NEEDED = {
    "sessions": (("item",), ("session", "user")),
    "ratings": (("user",), ("item",), ("rating",)),
    "queries": (("item",), ("session", "user")),
    "users": (("user",),),
}
"""By task: one role from each group. `queries` are sessions, and `users` people, to recommend for."""
_USED = {
    "sessions": ("session", "user", "item", "time", "order", "type"),
    "ratings": ("user", "item", "rating", "time"),
    "queries": ("session", "user", "item", "time", "order", "type"),
    "users": ("user",),
}
CLOCK = "clock"
"""The time of day, where it stands apart from the date."""

_ASIN, _REVIEWER = r"B[0-9A-Z]{9}|0\d{8}[\dX]|\d{9}X", r"A[0-9A-Z]{8,27}"
_TIME_NAME = r"time|date|stamp|epoch|edat$|edon$"
_SPAN_NAME = r"dura|dauer|length|dwell|spent|elapsed|timeon|(play|watch|run)time"


def has_ratings(table: Table, choice: Choice) -> bool:
    if "rating" in choice.named:
        return "rating" in _chosen(table, choice)
    if not table.header:
        return not choice.numbered and "rating" in _known_layout(table)
    found = {USUAL.get(plain(name), ("", 0)) for name in table.header}
    # A `score` beside sessions is more likely a search engine's than a person's.
    return ("rating", 0) in found or (
        ("rating", 1) in found and "session" not in map(choice.role, table.header)
    )


def find_roles(table: Table, task: str, choice: Choice) -> Roles:
    roles = _chosen(table, choice)
    free = [role for role in _USED[task] if role not in choice.named]
    if table.header:
        for role in free:
            optional = role in ("order", "type") or (role == "user" and "session" in roles)
            roles |= _by_name(table, role, roles, task, optional)
        if "time" in free and "time" in roles:
            _check_count(table, roles)
        roles |= _clock(table, roles) if "time" in roles and "time" in _USED[task] else {}
    elif not choice.numbered:
        layout = {"user": 0} if task == "users" and len(table.columns) == 1 else _known_layout(table)
        roles = {role: column for role, column in layout.items() if role in free}
    for group in NEEDED[task]:
        if not any(role in roles for role in group):
            raise InputError(
                f"{table.name} has no {' or '.join(group)} column. {_found(table)} "
                f"Name it with --columns {group[0]}={'NAME' if table.header else 'NUMBER'}."
            )
    if "time" in free and "time" not in roles:
        roles |= _unnamed_time(table, roles)
    if "order" in roles and "order" in free and not _orders(table, roles):
        del roles["order"]
    return {role: roles[role] for role in (*_USED[task], CLOCK) if role in roles}


def _orders(table: Table, roles: Roles) -> bool:
    """A column of steps counts where it is numbers, and no time of day says the same."""
    coarse = "time" not in roles or (CLOCK not in roles and _days_only(table.sample(roles["time"])))
    return coarse and _mostly(r"[\d.,\s]+", table.sample(roles["order"]))


def _chosen(table: Table, choice: Choice) -> Roles:
    roles: Roles = {}
    names = [name.strip() for name in table.header or ()]
    for role, given in choice.named.items():
        exact = [n for n, name in enumerate(names) if name == given]
        found = exact or [n for n, name in enumerate(names) if plain(name) == plain(given) != ""]
        if not found and given.isdigit() and 1 <= int(given) <= len(table.columns):
            found = [int(given) - 1]
        if not found and given.lower() == "none":
            continue
        if len(found) != 1:
            problem = "several columns" if found else "no column"
            raise InputError(f"{table.name} has {problem} {given!r} for --columns {role}. {_found(table)}")
        if found[0] in roles.values():
            raise InputError(f"--columns gives {table.label(found[0])} two roles. Give it one.")
        roles[role] = found[0]
    return roles


def _by_name(table: Table, role: str, taken: Roles, task: str, optional: bool) -> Roles:
    ranks: dict[int, int] = {}
    for column, name in enumerate(table.header or ()):
        usual, rank = USUAL.get(plain(name), ("", 0))
        if usual == role and column not in taken.values():
            # Every click has a visitor, but only those of people who signed in have a user.
            ranks[column] = -1 if (role, rank) == VISITOR and "session" in _USED[task] else rank
    filled = {n: rank for n, rank in ranks.items() if table.sample(n)} or ({} if optional else ranks)
    best = [column for column, rank in filled.items() if rank == min(filled.values())]
    if role == "time" and len(filled) > 1 and _days_only(table.sample(best[0])):
        best = [n for n in filled if not _days_only(table.sample(n))][:1] or best
    if len(best) > 1 and not all(table.columns[n].equals(table.columns[best[0]]) for n in best):
        if optional:
            return {}
        raise InputError(
            f"{table.name}: {_either(table, best)} could be the {role}. "
            f"Choose with --columns {role}={table.label(best[0])}, or by the column's number."
        )
    return {role: best[0]} if best else {}


def _check_count(table: Table, roles: Roles) -> None:
    """Small numbers called `time` may be a duration or a time of day, where another column has dates."""
    own = table.sample(roles["time"])
    if _mostly(r"\d{1,7}([.,]\d+)?", own) and not _mostly(r"4\d{4}[.,]\d+", own):  # a spreadsheet's days
        for n in range(len(table.columns)):
            if n not in roles.values() and time_kind(table.sample(n)) == "date":
                raise InputError(
                    f"{table.name}: {_either(table, [roles['time'], n])} could be the time. Choose with "
                    f"--columns time={table.label(n)}; add order={table.label(roles['time'])} if that orders "
                    "the events of one day."
                )


def _clock(table: Table, roles: Roles) -> Roles:
    """Where the time column has only the day or only the time of day: the column that completes it."""
    clock, time = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)?\s*([AaPp][Mm]|Z|[+-]\d\d:?\d\d)?", roles["time"]
    free = (n for n in range(len(table.columns)) if n not in roles.values())
    others = {n: table.sample(n) for n in free if not re.search(_SPAN_NAME, plain(table.label(n)))}
    if _mostly(clock, own := table.sample(time)):
        days = [n for n, cells in others.items() if _days_only(cells)]
        return {"time": days[0], CLOCK: time} if len(days) == 1 else {}
    if not _days_only(own):
        return {}
    clocks = [n for n, cells in others.items() if _mostly(clock, cells)]
    if len(clocks) > 1:
        raise InputError(
            f"{table.name}: {_either(table, clocks)} could be the time of day. "
            f"Choose with --columns time={table.label(clocks[0])}."
        )
    fuller = [
        n
        for n, cells in others.items()
        if len(cells) == len(own)
        and (all(map(str.startswith, cells, own)) or (time_kind(cells) and _same_days(table, time, n)))
        and not _days_only(cells)
    ]
    return {CLOCK: clocks[0]} if clocks else {"time": fuller[0]} if fuller else {}


def _same_days(table: Table, days: int, times: int) -> bool:
    """Whether the first times fall on the days beside them, in some zone."""
    with suppress(BadCell):
        day, time = (parse_times(table.columns[n][:SAMPLE])[0] for n in (days, times))
        return bool((abs(time - day - DAY // 2) <= DAY).all())
    return False


def _unnamed_time(table: Table, taken: Roles) -> Roles:
    """Row order must not stand in for a time that is there under a name that we do not know."""
    free = [n for n in range(len(table.columns)) if n not in taken.values()]
    kinds = {n: kind for n in free if (kind := time_kind(table.sample(n)))}
    if not kinds:
        return {}
    (first, kind), *others = kinds.items()
    if not others and (kind == "date" or re.search(_TIME_NAME, plain(table.label(first)))):
        return {"time": first} | _clock(table, taken | {"time": first})
    name = table.label(first) if table.header else first + 1
    raise InputError(
        f"{table.name}: {_either(table, list(kinds))} could be the time. "
        f"Choose with --columns time={name}, or use the order of the rows with time=none."
    )


def _known_layout(table: Table) -> Roles:
    """Only the look of its ids can tell what a file with no header holds."""
    cells = [table.sample(column) for column in range(len(table.columns))]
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
    raise InputError(
        f"{table.name} has no header that says what its columns are. {_found(table)} Give their roles in "
        f"order, as in --columns session,item,_,time; the roles are {', '.join(ROLES)}, and _ skips a column."
    )


def _found(table: Table) -> str:
    columns = range(min(len(table.columns), 40))
    if table.header:
        return f"Its columns are: {', '.join(table.label(n)[:40] for n in columns)}."
    return f"Its first row is: {', '.join(''.join(table.sample(n)[:1])[:40] for n in columns)}."


def _either(table: Table, columns: Sequence[int]) -> str:
    return " or ".join(map(table.label, columns))


def _days_only(cells: Sequence[str]) -> bool:
    return time_kind(cells) == "date" and not any(re.search(r"[1-9]\d?:|:\d?[1-9]", cell) for cell in cells)


def _mostly(pattern: str, cells: Sequence[str]) -> bool:
    return 2 * sum(bool(re.fullmatch(pattern, cell)) for cell in cells) > len(cells)
