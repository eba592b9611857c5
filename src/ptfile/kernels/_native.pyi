from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

_Array: TypeAlias = np.ndarray[Any, Any]
_Values: TypeAlias = tuple[_Array | bytes, str]
_Term: TypeAlias = tuple[float, float, int, int, int, int]

def cast(source: _Array, old: str, target: _Array, new: str, /) -> tuple[int, int]: ...
def moments(
    values: _Array, dtype: str, /
) -> tuple[int, int, int, int, float, float, float, float]: ...
def distances(
    old: _Array, old_dtype: str, new: _Array, new_dtype: str, atol: float, rtol: float, /
) -> tuple[int, float, float, float, float]: ...
def hash(values: _Array, dtype: str, rounding: str, out: _Array, /) -> int: ...
def add_up(
    terms: Sequence[tuple[_Values, float]], out: _Array, new: str, /
) -> tuple[int, int, bool]: ...
def multiply(
    total: _Array, left: _Array, right: _Array, rows: int, inner: int, width: int, /
) -> None: ...
def copy_across(source: _Array, target: _Array, /) -> None: ...
def unpack(
    words: _Array,
    out: _Array,
    periods: int,
    inner: int,
    word_size: int,
    bits: int,
    period: int,
    places: bytes,
    /,
) -> None: ...
def scale(
    out: _Array,
    new: str,
    codes: _Array,
    shape: tuple[int, ...],
    dtype: str,
    table: _Array | bytes,
    scale: _Array,
    zero: _Array,
    bias: _Array,
    term_shape: tuple[int, ...],
    rows: _Array,
    columns: _Array | bytes,
    width: int,
    skip: int,
    /,
) -> tuple[int, int]: ...
def decode_blocks(blocks: _Array, type_name: str, out: _Array, new: str, /) -> tuple[int, int]: ...
def encode_q8_0(values: _Array, dtype: str, blocks: _Array, /) -> float: ...
def count_digits(
    values: _Values, base: _Values, shift: int, prefix: int, counts: _Array, /
) -> None: ...
def find_magnitude(values: _Values, base: _Values, bits: int, out: _Array, /) -> None: ...
def sum_magnitudes(
    values: _Values, base: _Values, term: _Term, start: int, out: _Array, /
) -> None: ...
def sum_products(first: _Values, second: _Values, base: _Values, out: _Array, /) -> None: ...
def mix(
    sources: Sequence[tuple[_Values, _Term]],
    base: _Values,
    starts: _Array,
    width: int,
    votes: bool,
    normalizes: bool,
    out: _Array,
    new: str,
    /,
) -> tuple[int, int, bool]: ...
def instruction_sets() -> tuple[str, ...]: ...
def use(instruction_set: str, /) -> None: ...
