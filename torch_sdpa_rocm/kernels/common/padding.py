"""The padding mask, stated once. Works on integers, PyTorch tensors and Triton tensors alike.

The annotations are quoted because Triton evaluates them, and knows no `Any`.
"""

from typing import Any


def key_is_kept(key: "Any", key_start: "Any", key_length: "Any") -> "Any":
    return (key_start <= key) & (key < key_length)


def row_is_live(row: "Any", query_length: "Any") -> "Any":
    return row < query_length
