"""The decoders of quantized weights, against formulas that take one code at a time."""

from math import prod

import gguf
import numpy as np
import pytest
import torch

import ptfile
from ptfile import lazy
from ptfile.dtypes import DTYPES
from ptfile.formats.foreign.gguf.blocks import BLOCK_TYPES, COMPILED
from ptfile.kernels import backend
from ptfile.tensors import codes as codes_module
from ptfile.tensors import dequantized, streaming
from ptfile.tensors.adapters import as_tensor
from ptfile.tensors.codes import transpose, unpack
from ptfile.tensors.dequantized import E2M1, dequantize, with_encoding
from ptfile.tensors.structural import reshaped

SLICES = [np.s_[...], np.s_[..., 1::3, 5::7], np.s_[..., 2:3, 17:-1], np.s_[..., ::4, ::32]]


def random_bits(shape, dtype, seed=0):
    """An array of any bits, which lies at an odd address."""
    data = np.random.default_rng(seed).bytes(1 + prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype, offset=1).reshape(shape)


def normal(shape, seed):
    return np.random.default_rng(seed).standard_normal(shape, "f4")


def unpack_row(words, bits, order):
    word_bits, mask = 8 * words.itemsize, 2**bits - 1
    if order == "stream":
        number = sum(int(word) << word_bits * index for index, word in enumerate(words))
        return [number >> bits * index & mask for index in range(word_bits * len(words) // bits)]
    if order == "high first":
        return [
            byte >> shift & mask for byte in words.tobytes() for shift in range(8 - bits, -1, -bits)
        ]
    each = [[int(word) >> bits * k & mask for k in range(word_bits // bits)] for word in words]
    if order == "interleaved":
        each = [[row[[0, 2, 4, 6, 1, 3, 5, 7].index(k)] for k in range(8)] for row in each]
    return [code for row in each for code in row]


def unpack_naively(words, bits, axis=-1, order="stream"):
    return np.apply_along_axis(unpack_row, axis, words, bits, order).astype("u1")


def spread(term, block, shape):
    """Repeat each block's term for all its codes."""
    return term[
        np.ix_(*(np.arange(length) // size for length, size in zip(shape, block, strict=True)))
    ]


def assert_same(tensor, expected):
    for part in SLICES:
        found = tensor[part]
        assert (found.dtype, found.shape) == (expected.dtype, expected[part].shape)
        assert found.tobytes() == expected[part].tobytes()


PACKINGS = [
    *((bits, "stream", word) for bits in range(1, 9) for word in ("u1", "u2", "u4")),
    *((bits, "whole codes", "u4") for bits in (3, 4, 5, 6, 7)),
    *((bits, "high first", word) for bits in (1, 2, 4) for word in ("u1", "u2")),
    (4, "interleaved", "u4"),
]


@pytest.mark.parametrize("axis", [1, 2])
def test_codes_of_every_width_and_order_are_unpacked(axis):
    for bits, order, word in PACKINGS:
        words = random_bits((2, 22, 37), word)
        codes, expected = (
            unpack(as_tensor(words), bits, axis=axis, order=order),
            unpack_naively(words, bits, axis, order),
        )
        assert_same(codes, expected)
        assert_same(transpose(codes), expected.swapaxes(1, 2))


def test_a_row_of_more_words_than_a_run_is_unpacked_and_cut_to_its_length():
    words = random_bits((3, 2200), "u4")
    assert_same(unpack(as_tensor(words), 3, 23_460), unpack_naively(words, 3)[:, :23_460])


def test_what_is_added_to_a_word_carries_into_the_next_code_and_wraps():
    words = as_tensor(np.array([[0x7777776F, -1]], "i4"))
    assert unpack(words, 4, add_to_words=0x11111111).numpy().tolist() == [
        [0, *[8] * 7, 0, *[1] * 7]
    ]


@pytest.mark.parametrize(
    "block", [(1, 1, 32), (1, 4, 128), (2, 3, 1), (1, 1, 7), (1, 1, 2100), (3, 9, 2100)]
)
def test_each_block_takes_its_own_terms_and_the_last_may_be_short(block):
    codes = random_bits((3, 9, 2100), "u1")
    grid = [-(-length // size) for length, size in zip(codes.shape, block, strict=True)]
    terms = [normal(grid, seed) for seed in range(3)]
    scale, zero, bias = map(as_tensor, terms)
    s, z, b = (spread(term, block, codes.shape) for term in terms)
    assert_same(dequantize(as_tensor(codes), scale, block), codes * s)
    found = dequantize(as_tensor(codes), scale, block, zero=zero, bias=bias, divisor=3)
    assert_same(found, ((codes - z) * s + b) / np.float32(3))


@pytest.mark.parametrize(
    "name",
    ["int8", "uint8", "int16", "float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2"],
)
def test_codes_of_any_type_are_scaled_as_torch_does_with_one_nan(name):
    stored = random_bits((9, 512 * DTYPES[name].itemsize), "u1").copy()
    codes, scale = torch.from_numpy(stored).view(getattr(torch, name)), normal((9, 1), 0)
    scale[:4, 0] = [np.inf, -np.nan, -0.0, 1e-42]
    expected = (codes.float() * torch.from_numpy(scale)).numpy()
    expected[np.isnan(expected)] = np.nan
    assert_same(dequantize(as_tensor(codes), as_tensor(scale), (1, None)), expected)


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 8])
def test_a_table_gives_each_code_its_value(bits):
    words, table = random_bits((5, 51), "u1"), normal(2**bits, 0)
    table[1] = -0.0
    found = dequantize(unpack(as_tensor(words), bits), 0.5, table=as_tensor(table))
    assert_same(found, table[unpack_naively(words, bits)] * np.float32(0.5))


def stored_layers():
    """Layers in a file, laid out as GPTQ, AWQ, gpt-oss and NF4 do, each with its values."""
    order = np.random.default_rng(0).permutation(200) // 32
    arrays = {
        "gptq": random_bits((25, 72), "u4"),
        "awq": random_bits((200, 9), "u4"),
        "zeros": random_bits((7, 9), "u4", 1),
        "scales": normal((7, 72), 0).astype("f2"),
        "order": order.astype("i4"),
        "experts": random_bits((3, 40, 48), "u1"),
        "expert scales": normal((3, 40, 3), 1),
        "flat": random_bits((3015,), "u1"),
        "absmax": normal(95, 2),
    }
    ptfile.save({name: array.copy() for name, array in arrays.items()}, "parts.safetensors")
    parts, table = ptfile.open("parts.safetensors"), np.array(E2M1, "f4")
    layers = {}
    for name, axis, packing, groups in [
        ("gptq", 0, "stream", order),
        ("awq", 1, "interleaved", np.arange(200) // 32),
    ]:
        found = dequantize(
            transpose(unpack(parts[name], 4, axis=axis, order=packing)),
            transpose(parts["scales"]),
            (1, 32),
            zero=transpose(unpack(parts["zeros"], 4, order=packing)),
            groups=parts["order"] if name == "gptq" else None,
        )
        codes = unpack_naively(arrays[name], 4, axis, packing).astype("f4")
        zeros = unpack_naively(arrays["zeros"], 4, 1, packing)
        layers[name] = found, ((codes - zeros[groups]) * arrays["scales"][groups]).T
    codes, scales = transpose(unpack(parts["experts"], 4)), transpose(parts["expert scales"])
    values = table[unpack_naively(arrays["experts"], 4)] * arrays["expert scales"].repeat(32, 2)
    layers["experts"] = dequantize(codes, scales, (32, 1), table=E2M1), values.swapaxes(1, 2)
    flat = dequantize(
        unpack(parts["flat"], 4, order="high first"), parts["absmax"], (64,), table=E2M1
    )
    values = (
        table[unpack_naively(arrays["flat"], 4, 0, "high first")]
        * arrays["absmax"].repeat(64)[:6030]
    )
    layers["flat"] = reshaped(flat, (90, 67)), values.reshape(90, 67)
    return {name: (with_encoding(found, name), values) for name, (found, values) in layers.items()}


def test_whole_layers_are_sliced_and_cast():
    for found, expected in stored_layers().values():
        assert_same(found, expected)
        for dtype in ("float16", "float64"):
            assert_same(lazy.cast(found, dtype), expected.astype(dtype))


@pytest.mark.parametrize(
    ("box", "band", "kept"), [(2 << 20, 16 << 20, 1 << 19), (3000, 1700, 1 << 19), (300, 500, 1)]
)
def test_a_pass_rounds_once_whatever_the_size_of_its_boxes(monkeypatch, box, band, kept):
    monkeypatch.setattr(streaming, "BLOCK", box)
    monkeypatch.setattr(codes_module, "BAND", band)
    monkeypatch.setattr(dequantized, "KEPT_TERM", kept)
    layers = stored_layers()
    ptfile.save({name: found for name, (found, _) in layers.items()}, "dense.pt", dtype="bfloat16")
    for name, found in torch.load("dense.pt").items():
        expected = torch.from_numpy(layers[name][1]).bfloat16()
        assert torch.equal(found.view(torch.int16), expected.view(torch.int16))


def test_a_decoded_value_that_overflows_its_cast_is_refused():
    weight = with_encoding(dequantize(as_tensor(np.full((4, 40), 100, "i1")), 1000), "toy")
    with pytest.raises(ptfile.Error, match=r"too large for float16.*bfloat16"):
        weight.numpy("float16")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", COMPILED)
def test_ggml_blocks_have_the_gguf_packages_bits(name):
    kind, blocks = (
        gguf.GGMLQuantizationType[name],
        random_bits((50, 9 * BLOCK_TYPES[name].nbytes), "u1"),
    )
    writer = gguf.GGUFWriter("blocks.gguf", "llama")
    writer.add_tensor("w", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    found, expected = ptfile.open("blocks.gguf")["w"], gguf.dequantize(blocks, kind)
    assert_same(found, expected)
    halves = found.numpy("float16", accept="overflow")
    assert np.array_equal(halves, expected.astype("f2"), equal_nan=True)
    with pytest.raises(ptfile.Error, match="too large for float16"):
        found.numpy("float16")


def test_the_decoders_refuse_buffers_that_do_not_match(kernels):
    if kernels == "numpy":
        pytest.skip("the reference has NumPy's own checks")
    terms, index = np.ones((2, 2), "f4"), np.arange(2)
    out, codes = np.empty((2, 8), "f4"), np.zeros((2, 8), "u1")
    calls = {
        backend.native.unpack: (
            [np.zeros(2, "u4"), codes, 2, 1, 4, 4, 1, bytes(range(0, 32, 4))],
            [
                (0, codes),
                (1, codes[0]),
                (2, 3),
                (3, 0),
                (4, 3),
                (5, 5),
                (6, 0),
                (7, b""),
                (7, bytes([29] * 8)),
            ],
        ),
        backend.native.scale: (
            [
                out,
                "float32",
                codes,
                (2, 8),
                "uint8",
                b"",
                terms,
                terms,
                terms,
                (2, 2),
                index,
                b"",
                4,
                0,
            ],
            [
                *((place, terms[0]) for place in (0, 2, 6, 7, 8)),
                *[(1, "float16"), (3, (2, 9)), (4, "int32"), (5, np.ones(3, "f4")), (9, (1, 4))],
                *[
                    (6, random_bits((2, 2), "f4")),
                    (10, index + 1),
                    (10, index - 1),
                    (10, index[:1]),
                ],
                *[(11, np.arange(8)), (11, index), (12, 3), (12, 0), (13, 1), (13, -1)],
            ],
        ),
        backend.native.decode_blocks: (
            [bytes(34), "Q8_0", np.empty(32, "f4"), "float32"],
            [(0, bytes(35)), (0, bytes(68)), (1, "Q2_K"), (2, out), (3, "float16")],
        ),
    }
    for call, (good, changes) in calls.items():
        call(*good)
        for place, bad in changes:
            with pytest.raises(ValueError, match=r"do not match|no kernel"):
                call(*good[:place], bad, *good[place + 1 :])
