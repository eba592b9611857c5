"""What the tensors of quantized weights refuse. tests/kernels/test_codes.py checks their values."""

import numpy as np
import pytest
import torch

import ptfile
from ptfile.dtypes import DTYPES
from ptfile.tensors.adapters import as_tensor
from ptfile.tensors.codes import reinterpret, transpose, unpack
from ptfile.tensors.dequantized import E2M1, dequantize, with_encoding


def ones(shape, dtype="f4"):
    return as_tensor(np.ones(shape, dtype))


CODES, WORDS, SCALES = ones((4, 64), "u1"), ones((4, 8), "i4"), ones((4, 2))
MISFITS = {
    "does not hold 65 codes": lambda: unpack(WORDS, 4, 65),
    "does not hold 56 codes": lambda: unpack(WORDS, 4, 56),
    "does not hold -1 codes": lambda: unpack(WORDS, 4, -1),
    "does not hold 1,099,511,627,776 codes": lambda: unpack(WORDS, 4, 1 << 40),
    "codes of 0 bits": lambda: unpack(WORDS, 0),
    "codes of 9 bits": lambda: unpack(WORDS, 9),
    "codes of 3 bits": lambda: unpack(WORDS, 3, order="high first"),
    "int64.* cannot hold packed": lambda: unpack(ones((4, 8), "i8"), 4),
    "int32.* cannot hold packed": lambda: unpack(WORDS, 4, axis=2),
    "cannot hold values of float8": lambda: reinterpret(WORDS, DTYPES["float8_e8m0fnu"]),
    "is not a matrix": lambda: transpose(ones(4)),
    r"scales have the shape \[4, 2\].*\[4, 4\]": lambda: dequantize(CODES, SCALES, (1, 16)),
    r"scales have the shape \[2, 4\]": lambda: dequantize(CODES, ones((2, 4)), (1, 32)),
    "zero points have": lambda: dequantize(CODES, SCALES, (1, 32), zero=ones(4)),
    "biases have": lambda: dequantize(CODES, SCALES, (1, 32), bias=ones(8)),
    "divisors have": lambda: dequantize(CODES, divisor=SCALES),
    r"blocks of \[1, 0\]": lambda: dequantize(CODES, SCALES, (1, 0)),
    r"blocks of \[1, 1, 32\]": lambda: dequantize(CODES, SCALES, (1, 1, 32)),
    "no plain numbers": lambda: dequantize(CODES, ones(1, "c8")),
    "for codes of 8 bits": lambda: dequantize(CODES, table=E2M1),
    "a table needs uint8": lambda: dequantize(WORDS, table=E2M1),
    "group index, int32": lambda: dequantize(CODES, SCALES, (1, 32), groups=ones(63, "i4")),
    "group index, float32": lambda: dequantize(CODES, SCALES, (1, 32), groups=ones(64)),
}


@pytest.mark.parametrize("message", MISFITS)
def test_parts_that_do_not_fit_are_refused(message):
    with pytest.raises(ptfile.CorruptError, match=message):
        MISFITS[message]()


@pytest.mark.parametrize("bad", [-1, 2, 1 << 40])
def test_a_group_that_is_not_there_is_refused(bad):
    groups = as_tensor(np.array([bad] + [0] * 63))
    with pytest.raises(ptfile.CorruptError, match=f"holds {bad}, and it has 2 groups"):
        dequantize(CODES, SCALES, (1, 32), groups=groups).numpy()


def test_a_group_index_of_minus_ones_leaves_the_blocks_in_order():
    scales = np.arange(8, dtype="f4").reshape(4, 2)
    found = dequantize(CODES, as_tensor(scales), (1, 32), groups=as_tensor(np.full(64, -1)))
    assert np.array_equal(found.numpy(), scales.repeat(32, 1))


def test_an_empty_layer_has_no_values():
    found = dequantize(unpack(ones((0, 8), "i4"), 4), ones((0, 2)), (1, 32))
    assert found.numpy().shape == found.numpy("float16").shape == (0, 64)


def test_a_small_file_cannot_claim_a_huge_layer():
    torch.save({"words": torch.zeros(1, 1, dtype=torch.int32).expand(1 << 20, 1 << 20)}, "a.pt")
    weight = with_encoding(dequantize(transpose(unpack(ptfile.open("a.pt")["words"], 4))), "toy")
    with pytest.raises(ptfile.LimitError):
        weight.numpy()
    with pytest.raises(ptfile.LimitError):
        weight.numpy("float16")
    with pytest.raises(ptfile.LimitError):
        ptfile.save({"weight": weight}, "b.safetensors")
