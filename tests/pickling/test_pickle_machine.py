import argparse
import collections
import datetime
import decimal
import os
import pathlib
import pickle
import pickletools
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptfile
from ptfile.pickling import machine, opcodes
from tests.support import Reduces, load_pickle, quiet, unpickled, written

PROTOCOLS = range(6)
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(-(2**2100), 2**2100)
    | st.floats(allow_nan=False)
    | st.text(st.characters() | st.characters(categories=["Cs"]))
    | st.binary()
    | st.complex_numbers(allow_nan=False)
)
PLAIN_DATA = st.recursive(
    SCALARS | st.binary().map(bytearray) | st.sets(SCALARS) | st.frozensets(SCALARS),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(SCALARS | st.tuples(SCALARS, SCALARS), inner)
    ),
    max_leaves=12,
)
STANDARD_VALUES = [
    collections.OrderedDict(b=1, a=[2]),
    collections.Counter("aab"),
    collections.defaultdict(list, a=[1]),
    collections.deque([1, 2], 5),
    range(1, 9, 2),
    slice(None, 4, -1),
    datetime.date(2020, 2, 29),
    datetime.time(1, 2, 3, 456789),
    datetime.datetime(2024, 5, 6, 7, 8, 9, 10, datetime.timezone(datetime.timedelta(hours=2))),
    datetime.timedelta(-1, 2, 3),
    decimal.Decimal("1.50"),
    pathlib.PureWindowsPath("C:/runs/a"),
    np.float32(1.5),
    np.bool_(True),
    np.str_("é"),
    np.datetime64("2020-01-02"),
    np.dtype(">i4"),
    ...,
]
Pair = collections.namedtuple("Pair", "mean count")


class Slotted:
    __slots__ = ("label",)


class Keywords:
    def __new__(cls, *, size):
        made = super().__new__(cls)
        made.size = size
        return made

    def __getnewargs_ex__(self):
        return (), {"size": self.size}


class Outer:
    class Inner:
        pass


class AttrDict(dict):
    pass


def test_every_opcode_is_known():
    assert {ord(op.code): op.name for op in pickletools.opcodes} == opcodes.NAMES
    in_the_loop = {opcodes.NAMES[code] for code in opcodes.NAMES.keys() - machine.HANDLERS.keys()}
    puts_and_gets = {"BINPUT", "LONG_BINPUT", "BINGET", "LONG_BINGET"}
    values = {"BININT1", "BININT2", "BINFLOAT", "EMPTY_TUPLE", "TUPLE1", "TUPLE2", "EMPTY_DICT"}
    assert in_the_loop == {"MARK", "STOP", "REDUCE", "NEWOBJ"} | values | puts_and_gets


@pytest.mark.parametrize("protocol", PROTOCOLS)
@given(value=PLAIN_DATA)
def test_plain_data_agrees_with_pickle(value, protocol):
    found = unpickled([value], protocol)[0]
    assert type(found) is type(value)
    assert found == value


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_standard_values_are_rebuilt_and_written_back(protocol):
    found = unpickled(STANDARD_VALUES, protocol)
    assert list(map(repr, found)) == list(map(repr, STANDARD_VALUES))
    with quiet():
        again = ptfile.load(written(found, objects="keep"))
    assert list(map(repr, again)) == list(map(repr, STANDARD_VALUES))


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.arange(24, dtype=">i2").reshape(2, 3, 4).transpose(1, 0, 2),
        np.array(["a", "héllo"]),
        np.array([[1, "two"], [None, (3,)]], object),
        np.array([(1, [2.5, 3])], [("id", "<i4"), ("score", "<f8", 2)]),
        np.array([5], "m8[10ms]"),
    ],
    ids=lambda array: array.dtype.str,
)
def test_numpy_arrays_of_every_kind_keep_their_values(array, protocol):
    found = unpickled([array], protocol)[0]
    assert (found.dtype.name, found.shape) == (array.dtype.name, array.shape)
    assert np.array_equal(found, array)
    assert found.flags.writeable


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_identity_and_cycles_survive(protocol):
    shared, knot = [], ([],)
    knot[0].append(knot)
    first, second, found = unpickled([shared, shared, knot], protocol)
    assert first is second
    assert found[0][0] is found


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"S'caf\\xc3\\xa9'\n.", "café"),
        (b"U\x04caf\xe9.", b"caf\xe9"),
        (b"T\x02\0\0\0ab.", "ab"),
        (b"(I01\nI00\nI7\nL5L\nt.", (True, False, 7, 5)),
        (b"K\x012(K\x021\x86.", (1, 1)),
        (b"\x8d\x01\0\0\0\0\0\0\0a\x8e\x01\0\0\0\0\0\0\0b\x98\x86.", ("a", b"b")),
        (b"]q\x07K\x01aq\x070h\x07.", [1]),
    ],
)
def test_opcodes_that_python_3_does_not_write(data, expected):
    assert repr(load_pickle(data)) == repr(expected)


def test_values_longer_than_the_read_window_are_whole():
    values = [["x" * n, b"y" * n, 1.5, n] for n in (1000, 1030, 2040, 5000, 70000)] * 3
    for protocol in PROTOCOLS:
        assert ptfile.load(pickle.dumps([*values, *range(3000)], protocol))[:15] == values


def test_nothing_is_imported_or_called():
    found = unpickled([Reduces(os.mkdir, ("made",))])[0]
    assert (found.class_.rpartition(".")[2], found.args_) == ("mkdir", ("made",))
    names = [o.class_ for o in load_pickle(b"(cthis\ns\n\x82\x07(K\x01iantigravity\nfly\nl.")]
    assert names == ["this.s", "copyreg.extension_7", "antigravity.fly"]
    assert not os.path.exists("made")
    assert not {"this", "antigravity"} & sys.modules.keys()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_unknown_object_loses_nothing(protocol):
    everything = Reduces(Outer, (1, 2), {"a": 3}, iter([4]), iter([("k", 5)]))
    found, pair, items = unpickled([everything, Pair(0.5, 2), AttrDict(w=1)], protocol)
    assert (found.class_, found.args_) == (f"{__name__}.Outer", (1, 2))
    assert (found.a, found["k"], found[0]) == (3, 5, 4)
    assert (list(pair), len(pair), 0.5 in pair) == ([0.5, 2], 2, True)
    assert items.items_ == {"w": 1}


@pytest.mark.parametrize("protocol", [2, 4])
def test_slots_keywords_and_nested_classes(protocol):
    slotted = Slotted()
    slotted.label = "x"
    found, inner, keywords = unpickled([slotted, Outer.Inner(), Keywords(size=3)], protocol)
    assert found.label == "x"
    assert inner.class_ == f"{__name__}.Outer.Inner"
    assert inner and len(inner) == 0
    assert keywords.size == 3
    assert protocol < 4 or keywords.kwargs_ == {"size": 3}


def test_python_2_ordered_dict_subclass_gives_its_items():
    found = unpickled(Reduces(AttrDict, ([["a", 1], ["b", 2]],)))
    assert (found.args_, found.items_) == ((), {"a": 1, "b": 2})


def test_an_opaque_can_be_edited_and_pickled():
    args = unpickled(argparse.Namespace(lr=0.1, old=1))
    args.lr, args.new = 0.2, args
    del args.old
    copy = pickle.loads(pickle.dumps(args))
    assert copy.state_ == {"lr": 0.2, "new": copy}
    with pytest.raises(AttributeError, match="'old'"):
        _ = copy.old


def test_a_file_supplies_no_behaviour():
    state = {"__array_interface__": {"data": (1, False)}, "keys": 1, "_metadata": 2}
    for made in unpickled([Reduces(c, (), state) for c in (Outer, collections.OrderedDict)]):
        assert not hasattr(made, "__array_interface__")
        assert made.state_ == state


@pytest.mark.parametrize("kind", [collections.OrderedDict, collections.Counter])
def test_a_dict_whose_attribute_hides_a_method_keeps_both_items_and_attribute(kind):
    data = pickle.dumps(Reduces(kind, ({"w": 1},), {"values": 7}), 2)
    found = ptfile.load(data)
    with quiet():
        back = pickle.loads(written(found, "pickle", objects="keep"))
    assert (type(back), dict(back.items()), vars(back)) == (kind, {"w": 1}, {"values": 7})


@pytest.mark.parametrize(
    "data", [b"0.", b".", b"h\x05.", b"K\x01K\x02a.", b"}]K\x01s.", b"\xff.", b"K\x01t.", b"]"]
)
def test_a_malformed_pickle_is_corrupt(data):
    with pytest.raises(ptfile.CorruptError, match="pickle"):
        load_pickle(data)
