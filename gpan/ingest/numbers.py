"""Numbers as people and spreadsheets spell them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpan.ingest.table import BadCell, Column, as_text, matches, tidy

NUMBER = r"^-?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?$"
_GROUPED = {
    ",": r"^-?\d{1,3}((,\d{3}){2,}(\.\d+)?|,\d{3}\.\d+)$",
    ".": r"^-?\d{1,3}((\.\d{3}){2,}(,\d+)?|\.\d{3},\d+)$",
    " ": r"^-?\d{1,3}( \d{3})+([.,]\d+)?$",
    "'": r"^-?\d{1,3}('\d{3})+([.,]\d+)?$",
}


def respell(column: Column) -> Column:
    """Numbers with a decimal point, plain digits and no grouping. Other cells keep their meaning."""
    text = pc.utf8_ltrim(pc.replace_substring(pc.utf8_normalize(tidy(column), "NFKC"), "\u2212", "-"), "+")
    for mark, pattern in _GROUPED.items():
        text = pc.if_else(pc.match_substring_regex(text, pattern), pc.replace_substring(text, mark, ""), text)
    comma = matches(text, r"^-?\d*,\d+([eE][+-]?\d+)?$")
    if comma.any() and matches(text, r"^-?[1-9]\d{0,2},\d{3}$")[comma].all():
        raise BadCell(
            comma, "has a comma that may mark thousands or decimals. Write it with a point or without."
        )
    return pc.if_else(comma, pc.replace_substring(text, ",", "."), text)


def without_thousands_points(text: Column, is_price: bool) -> Column:
    """`1.600` as `1600` where the other cells show that the point marks thousands.

    If they show neither that nor decimals, a price is refused, since few have three decimals.
    """
    doubtful = matches(text, r"^-?[1-9]\d{0,2}\.\d{3}$")
    if not doubtful.any():
        return text
    grouped = matches(text, _GROUPED["."])
    if (matches(text, r"^-?[\d,]*\.\d+$") & ~doubtful).any():
        return text
    has_comma = matches(text, r"^-?\d+,\d\d?$").any()
    # Whoever writes 1.600 for 1.6 also writes 900.000.
    has_padding = matches(text, r"^[1-9]\d*$").any() and matches(text, "0$")[doubtful].any()
    if grouped.any() or has_comma or has_padding or (is_price and matches(text, r"^\d{3}$").any()):
        return pc.if_else(doubtful, pc.replace_substring(text, ".", ""), text)
    if is_price:
        raise BadCell(
            doubtful, "has a point that may mark thousands or decimals. Leave it out, or add a decimal."
        )
    return text


def parse_numbers(column: Column) -> NDArray[np.float64]:
    """NaN where a cell is no number."""
    try:
        # Through text, so that a float32's 4.1 is 4.1 too.
        values = (as_text(column) if column.type != pa.float64() else column).cast(pa.float64())
    except pa.ArrowInvalid:
        text = respell(column)
        values = pc.if_else(matches(text, NUMBER), text, "nan").cast(pa.float64())
    return np.asarray(values.to_numpy(zero_copy_only=False), dtype=np.float64)
