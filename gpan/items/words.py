"""Text in any language, as hashed words."""

from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpan.core.dataset import hash_ids, splitmix64

_UNSPACED = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー])"
"""Scripts that put no spaces between words, or join endings to them. Each character is a token."""


def word_keys(text: Any) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """For each word of an Arrow array, and each pair of neighbouring words: its row, and its hash."""
    if pc.all(pc.string_is_ascii(text)).as_py():
        text, between = pc.ascii_lower(text), r"[^a-z0-9]+"
    else:
        text, between = pc.utf8_lower(pc.utf8_normalize(text, "NFKC")), r"[^\pL\pN\pM]+"
        text = pc.replace_substring_regex(text, _UNSPACED, r" \1 ")
    lists = pc.split_pattern_regex(text, between)
    words = pc.dictionary_encode(lists.flatten())
    codes, distinct = words.indices.to_numpy(), words.dictionary.to_numpy(zero_copy_only=False)
    filled = (distinct != "")[codes]
    row, key = pc.list_parent_indices(lists).to_numpy()[filled], hash_ids(distinct)[codes[filled]]
    paired = row[1:] == row[:-1]
    pairs = splitmix64(key[:-1][paired]) ^ key[1:][paired]
    return np.concatenate([row, row[1:][paired]]), np.concatenate([key, pairs])
