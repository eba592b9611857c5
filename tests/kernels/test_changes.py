"""The kernels on models' changes give the same bytes on every back end."""

import numpy as np
import pytest

from ptfile.dtypes import DTYPES, FLOAT32
from ptfile.kernels import backend
from ptfile.kernels.casts import cast
from ptfile.kernels.changes import (
    Term,
    count_digits,
    find_magnitude,
    mix,
    sum_magnitudes,
    sum_products,
)
from ptfile.kernels.sums import Values

LENGTH, START = 3 * 13_001, (1 << 32) - 700  # the positions pass 32 bits within a run
EIGHTH = 0x3E000000  # the bits of 0.125
TERMS = [
    Term(0.3),
    Term(-0.7, threshold=EIGHTH, last=START + 900),
    Term(0.6, 1.7, key=0xFEDCBA9876543210, limit=3 << 30),
]


def models(name):
    random, dtype = np.random.default_rng(0), DTYPES[name]
    values = random.standard_normal(LENGTH, "f4") + random.standard_normal((4, LENGTH), "f4") / 8
    for row in values:
        row[random.integers(LENGTH, size=6)] = [np.nan, np.inf, -np.inf, 0, -0.0, 1e-40]
    values[:, 5] = -0.0
    return [Values(cast(row, FLOAT32, dtype)[0], dtype) for row in values]


def run_all(name):
    base, *tuned = models(name)
    starts, sources = np.array([START, 5, 1 << 40]), list(zip(tuned, TERMS, strict=True))
    results = [
        count_digits(tuned[0], base, FLOAT32, 16, 0),
        count_digits(tuned[0], base, FLOAT32, 0, EIGHTH >> 16),
        find_magnitude(tuned[0], base, FLOAT32, EIGHTH),
        sum_magnitudes(tuned[0], base, FLOAT32, TERMS[2], START),
        sum_products(tuned[0], tuned[1], base, FLOAT32),
        sum_products(tuned[0], tuned[1], None, FLOAT32),
    ]
    for votes, normalizes in ((False, False), (True, False), (True, True)):
        mixed = mix(
            sources, base, FLOAT32, starts, FLOAT32, votes=votes, normalizes=normalizes
        ).values
        results.append(np.where(np.isnan(mixed), np.nan, mixed))  # no NaN's bits are kept
    return [result.tobytes() for result in results]


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "float8_e5m2"])
def test_each_back_end_gives_the_bytes_of_numpy(name, monkeypatch):
    found = run_all(name)
    monkeypatch.setenv(backend.VARIABLE, "numpy")
    backend.chosen.cache_clear()
    assert found == run_all(name)


def test_the_draws_never_change_and_do_not_repeat_after_32_bits():
    ones, zeros = (Values(np.full(64, value, "f4"), FLOAT32) for value in (1, 0))
    term, starts = Term(1, key=7, limit=1 << 31), np.array([0, 1 << 32])
    kept = mix(
        [(ones, term)], zeros, FLOAT32, starts, FLOAT32, votes=False, normalizes=False
    ).values
    assert np.packbits(kept != 0).tobytes().hex(" ", 4) == "dbaf4558 937846bb"


@pytest.mark.skipif(len(backend.CHOICES) == 1, reason="the kernels are not compiled")
def test_the_compiled_kernels_refuse_buffers_that_do_not_match():
    native, four, three = backend.native, (bytes(16), "float32"), (bytes(12), "float32")
    starts, out, term = np.zeros(1, np.int64), np.empty(4, "f4"), TERMS[0]
    for call, *arguments in [
        (native.count_digits, four, three, 16, 0, np.zeros(1 << 16, "u4")),
        (native.count_digits, four, four, 16, 0, np.zeros(9, "u4")),
        (native.find_magnitude, four, four, 0, np.zeros(3, bool)),
        (native.sum_magnitudes, four, four, term, 0, np.zeros(9)),
        (native.sum_products, four, three, four, np.zeros((3, 512))),
        (native.mix, [(three, term)], four, starts, 4, False, False, out, "float32"),
        (native.mix, [(four, term)], four, starts, 5, False, False, out, "float32"),
        (native.mix, [(four, term)], four, starts, 3, False, False, out[:3], "float32"),
        (native.mix, [((bytes(16), "int32"), term)], four, starts, 4, False, False, out, "float32"),
    ]:
        with pytest.raises(ValueError):
            call(*arguments)
