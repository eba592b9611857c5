"""The CBOR decoder that zTensor and burnpack share."""

import pytest

import ptfile
from ptfile.budget import new_work
from ptfile.formats.foreign.cbor import decode


def decoded(text, work=None):
    return decode(bytes.fromhex(text), new_work(ptfile.Limits(), work))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("17", 23),
        ("1818", 24),
        ("190100", 256),
        ("1bffffffffffffffff", 2**64 - 1),
        ("3a00010000", -65537),
        ("f9bc00", -1.0),
        ("fa3fc00000", 1.5),
        ("fb3fb999999999999a", 0.1),
        ("83f4f5f6", [False, True, None]),
        ("824200ff62c3a9", [b"\0\xff", "é"]),
        ("a2616180 01a0", {"a": [], 1: {}}),
        ("bf6161 9f01 9fff ff ff", {"a": [1, []]}),
        ("82 7f616161 62ff 5f4101ff", ["ab", b"\1"]),
    ],
)
def test_every_kind_of_value_is_decoded(text, value):
    assert repr(decoded(text)) == repr(value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "ends in the middle"),
        ("1901", "ends in the middle"),
        ("9f01", "ends in the middle"),
        ("9b7fffffffffffffff", "claims"),
        ("6361", "claims"),
        ("0000", "follow"),
        ("d82360", "tag 35"),
        ("81ff", "begins no value"),
        ("1c", "begins no value"),
        ("a2616100616101", "twice"),
        ("61ff", "utf-8"),
        ("a18000", "unhashable"),
    ],
)
def test_malformed_input_is_named(text, words):
    with pytest.raises((ValueError, TypeError), match=words):
        decoded(text)


def test_depth_is_bounded_and_items_are_charged():
    with pytest.raises(ptfile.CorruptError, match="128 deep"):
        decoded("81" * 100_000 + "00")
    for text in ("9903e8" + "00" * 1000, "9f" + "00" * 1000 + "ff"):
        with pytest.raises(ptfile.LimitError):
            decoded(text, work=10_000)
