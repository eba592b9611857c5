"""The pickle writer. Its output depends on the tree alone, and it does not recurse.

Lists, tuples, dicts and scalars take the opcodes that torch's restricted unpickler knows.
Everything else goes to a `reduce` function, which says how to write it or refuses.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from struct import Struct
from typing import Any, NamedTuple

from ptfile.errors import UnsupportedError
from ptfile.pickling import opaque as origins
from ptfile.pickling import opcodes as op
from ptfile.pickling.opaque import Opaque
from ptfile.pickling.spellings import modern, respelled
from ptfile.recursion import Recursion, unwind
from ptfile.sources.base import Buffer

_U8, _U16, _U32, _I32, _F64 = map(Struct, ("<BB", "<BH", "<BI", "<Bi", ">Bd"))
_U64 = Struct("<BQ")
_SCALARS = frozenset({type(None), bool, int, float, str})
LONGEST_PLAIN_TUPLE = 16  # a longer one is written once for each object
_SMALL_TUPLES = (op.EMPTY_TUPLE, op.TUPLE1, op.TUPLE2, op.TUPLE3)
INDEX_SIZE = 4  # of a memo index from 256 on


class Global(NamedTuple):
    module: str
    name: str


_RECONSTRUCTOR = Global("copyreg", "_reconstructor")


class RawBytes(NamedTuple):
    """Bytes under their own opcode, which protocol 2 lacks but every Python 3 reads."""

    data: Buffer


class Streamed(NamedTuple):
    """Bytes that the pickle only leaves room for: `parts` go there when it is written."""

    nbytes: int
    parts: Sequence[object]
    mutable: bool = False  # a bytearray, as protocol 5 has it


class Persistent(NamedTuple):
    key: object


class Same(NamedTuple):
    """Write this value instead."""

    value: object


class Call(NamedTuple):
    maker: object
    args: tuple[object, ...] = ()
    state: object = None
    items: Iterable[tuple[object, object]] | None = None
    appended: Iterable[object] | None = None
    origin: int = origins.CALL
    kwargs: dict[str, object] | None = None


class Shared(NamedTuple):
    """A call that is made once, however often this very object is written."""

    call: Call


class _Extension(NamedTuple):
    code: int


Reduction = Call | Global | Persistent | RawBytes | Same | Shared | Streamed | _Extension
Reduce = Callable[[Any], Reduction]
# By the id of a value: a pattern, and a string of its own. The calls that stand for values of one
# pattern differ in that string alone, and hold only globals, scalars, and new tuples and calls.
Likenesses = Mapping[int, tuple[Hashable, str]]


class Unwritable(Exception):
    """A value that `reduce` refuses. The keys that lead to it are added on the way out."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.reversed_steps: list[object] = []


class WrongChoice(Unwritable):
    """A value that could be written, were it not for a choice of layout."""

    def __init__(self, choice: str, problem: str, advice: str) -> None:
        super().__init__(problem)
        self.choice, self.advice = choice, advice


class Pickled(NamedTuple):
    data: bytearray
    gaps: list[tuple[int, Streamed]]  # by their place in `data`


def pickled(
    value: object,
    reduce: Reduce,
    *,
    restricted: bool = True,
    spellings: Collection[str] = (),
    likenesses: Likenesses | None = None,
) -> Pickled:
    """With `restricted`, what would need an opcode that torch refuses is `Unwritable`."""
    writer = Writer(reduce, restricted, spellings, likenesses or {})
    unwind(writer.each([value]))
    return writer.finish()


def dumps(value: object, reduce: Reduce, *, restricted: bool = True) -> bytearray:
    """A pickle in which nothing is `Streamed`."""
    return pickled(value, reduce, restricted=restricted).data


def rehearse(
    value: object, reduce: Reduce, takes: Callable[[Any], bool], *, restricted: bool
) -> None:
    """Meet all that pickling would, in its order. What `takes` accepts is not reduced."""
    unwind(_DryRunWriter(reduce, restricted, takes).each([value]))


def opaque_reduction(value: Opaque) -> Reduction:
    """How to write an `Opaque` back as it was read."""
    maker = value._maker_
    if value._origin_ == origins.EXTENSION:
        return _Extension(maker)
    if value._origin_ == origins.PERSISTENT:
        return Persistent(value.args_[0] if value.args_ else None)
    module, _, name = value.class_.rpartition(".")
    renamed = Global(module, name)
    if value.args_ is None:
        return Global(*maker) if maker and ".".join(modern(*maker)) == value.class_ else renamed
    if maker is None or origins.name_of(maker) != value.class_:
        maker = renamed
    items, appended = value.items_, value._appended_
    if isinstance(items, list):
        items, appended = None, items
    if value._origin_ == origins.FROM_PAIRS:
        return Call(maker, ([list(pair) for pair in (items or {}).items()],), value.state_)
    if value._origin_ == origins.RECONSTRUCTED:
        content: object = value.items_
        if content is None and origins.name_of(value._base_) == "builtins.tuple":
            content = value.args_
        elif content is None and value.args_:
            content = value.args_[0]
        return Call(_RECONSTRUCTOR, (maker, value._base_, content), value.state_)
    pairs = items.items() if items else None
    return Call(maker, value.args_, value.state_, pairs, appended, value._origin_, value.kwargs_)


def _is_plain_tuple(value: tuple[object, ...]) -> bool:
    return len(value) <= LONGEST_PLAIN_TUPLE and _SCALARS.issuperset(map(type, value))


class Writer:
    """Protocol 2. `protocols` has the others."""

    _HEAD = bytes((op.PROTO, 2))
    _LONGEST_UNMARKED = 3  # a longer tuple begins with MARK

    def __init__(
        self, reduce: Reduce, restricted: bool, spellings: Collection[str], likenesses: Likenesses
    ) -> None:
        self._reduce, self._restricted, self._spellings = reduce, restricted, spellings
        self.gaps: list[tuple[int, Streamed]] = []
        self.out = bytearray(self._HEAD)
        self._count = 0
        self._by_id: dict[int, tuple[int, object]] = {}  # holds the value, so its id is not reused
        self._by_value: dict[str | Global, int] = {}
        self._unfinished: dict[int, int] = {}
        self._likenesses = likenesses
        self._stencils: dict[Hashable, Stencil] = {}
        self._put_stops: list[int] | None = None  # while a stencil is being traced

    def finish(self) -> Pickled:
        self.out.append(op.STOP)
        return Pickled(self.out, self.gaps)

    def _put(self) -> int:
        index = self._count
        self._count += 1
        self.out += _U8.pack(op.BINPUT, index) if index < 256 else _U32.pack(op.LONG_BINPUT, index)
        if self._put_stops is not None:
            self._put_stops.append(len(self.out))
        return index

    def _get(self, index: int) -> None:
        self.out += _U8.pack(op.BINGET, index) if index < 256 else _U32.pack(op.LONG_BINGET, index)

    def _remember(self, value: object) -> None:
        self._by_id[id(value)] = (self._put(), value)

    def _refuse_if_restricted(self, what: str) -> None:
        if self._restricted:
            raise Unwritable(what)

    def _string(self, value: str) -> None:
        index, out = self._count, self.out
        if (known := self._by_value.setdefault(value, index)) != index:
            self._get(known)
            return
        data = value.encode("utf-8", "surrogatepass")
        if index < 256 or len(data) >> 32 or self._put_stops is not None:
            self._counted(data, op.BINUNICODE, op.BINUNICODE8)
            self._put()
        else:  # the same without four calls, for each name and storage key of a large tree
            out += _U32.pack(op.BINUNICODE, len(data)) + data + _U32.pack(op.LONG_BINPUT, index)
            self._count = index + 1

    def _scalar(self, value: Any) -> None:
        kind, out = type(value), self.out
        if kind is str:
            self._string(value)
        elif kind is int:
            if 0 <= value < 256:
                out += _U8.pack(op.BININT1, value)
            elif 0 <= value < 65536:
                out += _U16.pack(op.BININT2, value)
            elif -(1 << 31) <= value < 1 << 31:
                out += _I32.pack(op.BININT, value)
            else:
                self._long(value)
        elif kind is float:
            out += _F64.pack(op.BINFLOAT, value)
        elif value is None:
            out.append(op.NONE)
        else:
            out.append(op.NEWTRUE if value else op.NEWFALSE)

    def _long(self, value: int) -> None:
        if id(value) in self._by_id:
            self._get(self._by_id[id(value)][0])
            return
        data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
        if len(data) < 256:
            self.out += _U8.pack(op.LONG1, len(data)) + data
        else:
            self._refuse_if_restricted("an integer of more than 255 bytes")
            self.out += _I32.pack(op.LONG4, len(data)) + data
            self._remember(value)

    def _counted(self, data: Buffer, code: int, code_for_huge: int) -> None:
        self._length(len(data), code, code_for_huge)
        self.out += data

    def _length(self, length: int, code: int, code_for_huge: int) -> None:
        if length >> 32:
            self._refuse_if_restricted("a string of 4 GiB or more")
            self.out += _U64.pack(code_for_huge, length)
        else:
            self.out += _U32.pack(code, length)

    def _global(self, name: Global) -> None:
        self._named(Global(*respelled(*name, self._spellings)) if self._spellings else name)

    def _named(self, name: Global) -> None:
        if name in self._by_value:
            self._get(self._by_value[name])
            return
        if "\n" in name.module + name.name:
            raise Unwritable("a class whose name holds a line break")
        # Under protocol 2 an unpickler does not follow dots in a name.
        first, *nested = name.name.split(".")
        is_marked = self._LONGEST_UNMARKED < 2
        self.out += (b"cbuiltins\ngetattr\n" + (b"(" if is_marked else b"")) * len(nested)
        self.out += f"c{name.module}\n{first}\n".encode("utf-8", "surrogatepass")
        for attribute in nested:
            self._scalar(attribute)
            self.out += bytes((op.TUPLE if is_marked else op.TUPLE2, op.REDUCE))
        self._by_value[name] = self._put()

    def _write_if_simple(self, value: Any) -> bool:
        """Write the value if that takes no recursion."""
        kind = type(value)
        if kind in _SCALARS:
            self._scalar(value)
        elif kind is Global:
            self._global(value)
        elif kind is tuple and _is_plain_tuple(value):
            # Written anew each time: whether equal tuples are one object is an accident.
            if is_marked := len(value) > self._LONGEST_UNMARKED:
                self.out.append(op.MARK)
            for item in value:
                self._scalar(item)
            self.out.append(op.TUPLE if is_marked else _SMALL_TUPLES[len(value)])
            if value:
                self._put()
        elif id(value) in self._by_id:
            self._get(self._by_id[id(value)][0])
        else:
            return self._write_if_alike(value)
        return True

    def _write_if_alike(self, value: object) -> bool:
        """Write the value if it is new, and there is a stencil for it."""
        number = id(value)
        likeness = self._likenesses.get(number)
        stencil = likeness and self._stencils.get(likeness[0])
        if not likeness or not stencil or number in self._by_id:
            return False
        out = self.out
        out += stencil.head
        self._string(likeness[1])
        out += stencil.tail(self._count)
        self._count += stencil.puts
        self._by_id[number] = (self._count - 1, value)
        return True

    def _traced(self, value: object) -> Recursion:
        """Write the value, and keep a stencil of it if its own string is all that it introduced."""
        pattern, text = self._likenesses[id(value)]
        start, index, known = len(self.out), self._count, len(self._by_value)
        stops: list[int] = []
        self._put_stops = stops
        yield from self._reduced(value, self._reduce(value))
        self._put_stops = None
        if len(self._by_value) == known + 1 and self._by_value[text] == index:
            middle = stops.pop(0)
            head = self.out[start : middle - 2 * _U32.size - len(text.encode())]
            tail = bytes(self.out[middle:])
            self._stencils[pattern] = Stencil(bytes(head), tail, [stop - middle for stop in stops])

    def each(self, values: Iterable[object], *, numbered: bool = False) -> Recursion:
        for index, value in enumerate(values):
            try:
                if not self._write_if_simple(value):
                    yield self._compound(value)
            except Unwritable as refusal:
                if numbered:
                    refusal.reversed_steps.append(index)
                raise

    def _compound(self, value: Any) -> Recursion:
        kind = type(value)
        if kind is tuple:
            return self._tuple(value, numbered=True)
        if kind is list or kind is dict:
            self.out.append(op.EMPTY_LIST if kind is list else op.EMPTY_DICT)
            self._remember(value)
            return self._appended(value) if kind is list else self._items(value.items())
        if kind is Shared:
            return self._reduced(value, value.call)
        if kind in (Call, Persistent, RawBytes, Streamed):
            return self._reduced(None, value)
        if id(value) in self._likenesses and self._count >= 256:
            return self._traced(value)
        return self._reduced(value, self._reduce(value))

    def _tuple(self, value: tuple[object, ...], *, numbered: bool = False) -> Recursion:
        if self._write_if_simple(value):
            return
        if is_marked := len(value) > self._LONGEST_UNMARKED:
            self.out.append(op.MARK)
        yield from self.each(value, numbered=numbered)
        self.out.append(op.TUPLE if is_marked else _SMALL_TUPLES[len(value)])
        if not numbered:
            self._put()
        elif not self._written_meanwhile(value):
            self._remember(value)

    def _written_meanwhile(self, value: object) -> bool:
        """In a cycle, the value was written while its parts were: keep that one."""
        if id(value) not in self._by_id:
            return False
        self._refuse_if_restricted("a tuple or object that contains itself")
        self.out.append(op.POP)
        self._get(self._by_id[id(value)][0])
        return True

    def _appended(self, values: Iterable[object]) -> Recursion:
        if values := list(values):
            self.out.append(op.MARK)
            yield from self.each(values, numbered=True)
            self.out.append(op.APPENDS)

    def _items(self, pairs: Iterable[tuple[object, object]]) -> Recursion:
        if pairs := list(pairs):
            self.out.append(op.MARK)
            yield from self._pairs(pairs)
            self.out.append(op.SETITEMS)

    def _pairs(self, pairs: Iterable[tuple[object, object]]) -> Recursion:
        for key, value in pairs:
            try:
                if type(key) is str:
                    self._string(key)
                elif not self._write_if_simple(key):
                    yield self._compound(key)
                if not (self._write_if_alike(value) or self._write_if_simple(value)):
                    yield self._compound(value)
            except Unwritable as refusal:
                refusal.reversed_steps.append(key)
                raise

    def _reduced(self, value: Any, how: Any) -> Recursion:
        """Write `how`. It stands for `value`, unless that is None."""
        kind = type(how)
        if kind is Shared:
            yield from self.each([how])
            return
        if kind is Same:
            if value is not None and type(how.value) in (list, dict):
                self._by_id[id(value)] = (self._count, value)  # the index that it is about to get
            yield from self.each([how.value])
            return
        if kind is Global:
            self._global(how)
            return
        if kind is _Extension:
            self.out += _I32.pack(op.EXT4, how.code)
            return
        if kind is Persistent:
            yield from self.each([how.key])
            self.out.append(op.BINPERSID)
        elif kind is RawBytes:
            self._counted(how.data, op.BINBYTES, op.BINBYTES8)
        elif kind is Streamed:
            if how.mutable:
                self.out += _U64.pack(op.BYTEARRAY8, how.nbytes)
            else:
                self._length(how.nbytes, op.BINBYTES, op.BINBYTES8)
            self.gaps.append((len(self.out), how))
        else:
            yield from self._call(value, how)
            return
        if value is not None:
            self._remember(value)

    def _call(self, value: object, call: Call) -> Recursion:
        if value is not None:
            self._unfinished[id(value)] = self._unfinished.get(id(value), 0) + 1
            if self._unfinished[id(value)] > 100:
                raise UnsupportedError("an object is one of its own arguments")
        if call.origin == origins.INSTANCE:
            self.out.append(op.MARK)
            yield from self.each((call.maker, *call.args))
            self.out.append(op.OBJ)
        else:
            yield from self.each([call.maker])
            yield from self._tuple(tuple(call.args))
            if call.kwargs and call.origin == origins.NEW:
                yield from self.each([call.kwargs])
                self.out.append(op.NEWOBJ_EX)
            else:
                self.out.append(op.NEWOBJ if call.origin == origins.NEW else op.REDUCE)
        if value is None:
            self._put()
        elif self._written_meanwhile(value):
            return
        else:
            self._remember(value)
            del self._unfinished[id(value)]
        if call.appended:
            yield from self._appended(call.appended)
        if call.items:
            yield from self._items(call.items)
        if call.state is not None:
            yield from self.each([call.state])
            self.out.append(op.BUILD)


class _DryRunWriter(Writer):
    """Its output is of no use."""

    def __init__(self, reduce: Reduce, restricted: bool, takes: Callable[[Any], bool]) -> None:
        super().__init__(reduce, restricted, (), {})
        self._takes = takes

    def _write_if_simple(self, value: Any) -> bool:
        return super()._write_if_simple(value) or self._takes(value)

    def _pairs(self, pairs: Iterable[tuple[object, object]]) -> Recursion:
        takes = self._takes
        return super()._pairs(p for p in pairs if type(p[0]) is not str or not takes(p[1]))


class Stencil:
    """The opcodes of one value, from which those of its likes are made without walking them.

    They are `head`, then a string that is the value's own, then a tail in which memo indexes vary.
    """

    __slots__ = ("_fields", "_pack", "head", "puts")

    def __init__(self, head: bytes, tail: bytes, stops: Sequence[int]) -> None:
        """A memo index ends at each of `stops`, the last of which is the end of `tail`."""
        self.head, self.puts = head, len(stops)
        starts = [0, *stops[:-1]]
        pieces = [tail[a : b - INDEX_SIZE] for a, b in zip(starts, stops, strict=True)]
        self._fields: list[bytes | int] = [field for piece in pieces for field in (piece, 0)]
        self._pack = Struct("<" + "".join([f"{len(piece)}sI" for piece in pieces])).pack

    def tail(self, first_index: int) -> bytes:
        self._fields[1::2] = range(first_index, first_index + self.puts)
        return self._pack(*self._fields)
