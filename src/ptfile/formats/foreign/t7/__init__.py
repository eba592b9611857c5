"""Lua Torch's binary files, from a 64-bit little-endian machine. A value is an i32 tag and a body.

    number, string, boolean    a double; an i32 length and bytes; an i32
    table                      id, i32 count, and each key and value
    object                     id, "V <version>" (not in old files), class name, the class's body
    function                   id (not with tag 6), bytecode as a string, a table of upvalues

An id that was met before has no body. A class's body is one table, unless it is listed here.
"""

from __future__ import annotations

import re
from struct import Struct
from typing import Any

from ptfile import budget
from ptfile.dtypes import BY_STORAGE_CLASS, FLOAT32, DType
from ptfile.errors import CorruptError
from ptfile.formats.contract import Contents, ReaderContext
from ptfile.formats.foreign.pieces import with_rest_lost
from ptfile.formats.foreign.t7.graphs import untangled
from ptfile.limits import Allowance
from ptfile.pickling.guards import Guards
from ptfile.pickling.opaque import Opaque
from ptfile.pickling.stream import Stream
from ptfile.rebuild.values import Unnamed
from ptfile.recursion import Recursion, unwind
from ptfile.sources.base import Source
from ptfile.sources.records import Record
from ptfile.tensors.base import (
    MOST_AXES,
    Tensor,
    Unreadable,
    check_view,
    checked_index,
    checked_indexes,
    checked_shape,
)
from ptfile.tensors.strided import StridedTensor
from ptfile.text import quoted
from ptfile.trees.names import Trail, check_depth, trail_name

NIL, NUMBER, STRING, TABLE, OBJECT, BOOLEAN, OLDEST_FUNCTION, OLD_FUNCTION, FUNCTION = range(9)
INT, LONG, DOUBLE = Struct("<i"), Struct("<q"), Struct("<d")
VALUE_COST = 25
LARGEST_EXACT = 1 << 53  # beyond it, a double is whole only for want of digits
# A table, an object or a function with the id 1, and as much of its body as tells it from chance.
_START = (
    rb"\x03\0\0\0\x01\0\0\0(\0\0\0\0\Z|\0\0\0\0[\0-\x08]\0\0\0|...[\0-\x7f][\x01-\x08]\0\0\0)"
    rb"|\x04\0\0\0\x01\0\0\0.\0\0\0[A-Za-z_]"
    rb"|([\x07\x08]\0\0\0\x01|\x06)\0\0\0...\0\x1bL"
)
_TAG_AND_ID = rb"[\x03\x04\x07\x08]\0\0\0\x01\0\0\0"
_SURE_WITHIN = 20  # bytes
_ARRAY_CLASS = r"torch\.(Cuda|Cl)?(Byte|Char|Short|Int|Long|Half|Float|Double)?(Tensor|Storage)"


def recognise(source: Source, opening: ReaderContext) -> bool:
    head = source.peek(0, _SURE_WITHIN)
    is_cut = len(head) < _SURE_WITHIN and re.match(_TAG_AND_ID, head)
    return bool(is_cut or re.match(_START, head, re.DOTALL))


def read(source: Source, opening: ReaderContext) -> Contents:
    parser, holder = _LuaParser(source, opening), dict[Any, Any]()
    fault = None
    try:
        unwind(parser.put(holder, "root", None, 0))
    except CorruptError as error:
        opening.damaged(fault := error._at(file=source.name))
    tree = parser.tables.finished(holder.get("root"))
    if fault:
        tree = with_rest_lost(tree.items_ if isinstance(tree, Opaque) else tree, fault)
    cautions = []
    if untangled(tree, parser.objects, opening):
        cautions.append(
            f"{source.name}: the links between its nngraph nodes spell too many paths, so each "
            "is given as its node's position in forwardnodes"
        )
    return Contents(
        "t7",
        tree,
        storages=parser.records,
        end=None if fault else parser.stream.tell(),
        cautions=cautions,
        code=parser.functions,
        has_faults=parser.has_faults or bool(fault),
    )


class _LuaParser:
    """A value joins the tree before it is filled, so damage leaves all that came before it."""

    def __init__(self, source: Source, opening: ReaderContext) -> None:
        self._limits, self._work = opening.limits, opening.work
        self.stream, self.tables = Stream(source, opening.limits), Tables(opening.work)
        self.stream.work = opening.work
        self.records: list[Record] = []
        self.objects: list[Opaque] = []
        self.functions: list[str] = []
        self.has_faults = False
        self._by_id: dict[int, Any] = {}
        self._storages: set[int] = set()
        self._last_class = ""

    def put(self, holder: dict[Any, Any], slot: object, trail: Trail, depth: int) -> Recursion:
        """Read the next value into `holder[slot]`."""
        self._work.spend(VALUE_COST)
        tag = self.stream.unpack(INT)
        if tag not in (TABLE, OBJECT, OLDEST_FUNCTION, OLD_FUNCTION, FUNCTION):
            holder[slot] = self._atom(tag)
            return
        number = None if tag == OLDEST_FUNCTION else self.stream.unpack(INT)
        if number in self._by_id:
            holder[slot] = self._by_id[number]
            return
        check_depth(depth, self._limits)
        self._work.spend(2 * budget.NODE)
        body: Recursion | None
        if tag == TABLE:
            value: Any = self.tables.new()
            body = self._pairs(value, self._count(INT), trail, depth)
        elif tag == OBJECT:
            value, body = self._object(trail, depth)
        else:
            value, body = self._function(trail, depth)
        holder[slot] = value
        if number is not None:
            self._by_id[number] = value
        if body:
            yield body

    def _atom(self, tag: int) -> object:
        if tag == NIL:
            return None
        if tag == BOOLEAN:
            return self.stream.unpack(INT) == 1
        if tag == NUMBER:
            number = float(self.stream.unpack(DOUBLE))
            return int(number) if number.is_integer() and abs(number) <= LARGEST_EXACT else number
        if tag == STRING:
            data = self._string()
            try:
                return data.decode()
            except UnicodeDecodeError:
                return data
        problem = f"{tag} is no type of value"
        if self._last_class:
            problem += (
                f"; perhaps the class {quoted(self._last_class)} has a write method of its own"
            )
        raise self._corrupt(problem)

    def _count(self, layout: Struct) -> int:
        if (count := self.stream.unpack(layout)) < 0:
            raise self._corrupt("a length is negative")
        return count

    def _string(self) -> bytes:
        return self.stream.take(self._count(INT))

    def _pairs(self, table: dict[Any, Any], count: int, trail: Trail, depth: int) -> Recursion:
        keys: dict[Any, Any] = {}
        for _ in range(count):
            yield self.put(keys, 0, (trail, "(a key)"), depth + 1)
            key = self.tables.as_key(keys[0])
            if key in table:
                raise self._corrupt("a table has one key twice, or both true and 1 as keys")
            yield self.put(table, key, (trail, key), depth + 1)

    def _items(self, table: dict[Any, Any], count: int, trail: Trail, depth: int) -> Recursion:
        for key in range(1, count + 1):
            yield self.put(table, key, (trail, key), depth + 1)

    def _function(self, trail: Trail, depth: int) -> tuple[Opaque, Recursion]:
        self.functions.append(f"a Lua function at {trail_name(trail) or '(root)'}")
        self._work.spend(budget.NAME + budget.text_cost(self.functions[-1]))
        captured = self.tables.new(Unnamed)  # a tensor in there is no weight
        state = {"bytecode": self._string(), "closure": captured}
        return Opaque("function", (), state_=state), self.put(
            captured, "upvalues", trail, depth + 1
        )

    def _object(self, trail: Trail, depth: int) -> tuple[object, Recursion | None]:
        name = self._class_name()
        if found := _array_class(name):
            read = self._tensor if name.endswith("Tensor") else self._storage
            return read(*found), None
        if name == "tds.AtomicCounter":
            return self.stream.unpack(LONG), None
        if name in ("tds.Vec", "tds.Hash"):
            fill, table = self._items if name == "tds.Vec" else self._pairs, self.tables.new()
            return table, fill(table, self._count(LONG), trail, depth)
        self._last_class = name
        self.objects.append(made := Opaque(name, ()))
        return made, self.put(self.tables.body_of(made), 0, trail, depth + 1)

    def _class_name(self) -> str:
        name = self._string()
        return (self._string() if name.startswith(b"V ") else name).decode(errors="replace")

    def _storage(self, dtype: DType, device: str) -> StridedTensor:
        count, start, source = self._count(LONG), self.stream.tell(), self.stream.source
        record = Record(source, start, count * dtype.itemsize, f"storage at {start}")
        source.require(start + record.nbytes)
        self.stream.skip(record.nbytes)
        self.records.append(record)
        storage = StridedTensor(record, dtype, (count,), (1,), device=device, limits=self._limits)
        self._storages.add(id(storage))
        return storage

    def _tensor(self, dtype: DType, device: str) -> Tensor:
        if (rank := self._count(INT)) > MOST_AXES:
            raise self._corrupt(f"a tensor has {rank} axes")
        self._work.spend(2 * budget.NODE + VALUE_COST * rank)
        *lengths, first = [self.stream.unpack(LONG) for _ in range(2 * rank + 1)]
        storage = self._storage_below(dtype)
        if storage is None or not rank:
            nothing = Record(self.stream.source, self.stream.tell(), 0, "no storage")
            return StridedTensor(nothing, dtype, (0,), (1,), device=device)
        try:
            shape, strides = (
                checked_shape(lengths[:rank]),
                checked_indexes(lengths[rank:], "stride"),
            )
            offset = checked_index(first - 1, "offset")
            check_view(shape, strides, offset, storage.size)
        except CorruptError as error:  # it is raised once it has a name
            self.has_faults = True
            return Unreadable(dtype, (), storage.storage.blame(error))
        return storage._view(shape, strides, offset)

    def _storage_below(self, dtype: DType) -> StridedTensor | None:
        if (tag := self.stream.unpack(INT)) == NIL:
            return None
        number = self.stream.unpack(INT)
        if tag == OBJECT and number not in self._by_id:
            name = self._class_name()
            if name.endswith("Storage") and (found := _array_class(name)):
                self._by_id[number] = self._storage(*found)
        storage: StridedTensor | None = self._by_id.get(number)
        if storage is None or id(storage) not in self._storages or storage.dtype is not dtype:
            raise self._corrupt(f"a tensor of {dtype} lies on no storage of that type")
        return storage

    def _corrupt(self, problem: str) -> CorruptError:
        place = f"before byte {self.stream.tell()}"
        return CorruptError(f"this Lua Torch file cannot be followed {place}: {problem}")


def _array_class(name: str) -> tuple[DType, str] | None:
    """The dtype and the device of a tensor's or a storage's class."""
    found = re.fullmatch(_ARRAY_CLASS, name)
    if found is None or not (found[1] or found[2]):
        return None
    dtype = BY_STORAGE_CLASS[f"{found[2]}Storage"] if found[2] else FLOAT32
    return dtype, "cuda" if found[1] == "Cuda" else "cpu"


class Tables:
    """Lua's tables as dicts and lists. One may hold itself, so none is a list until all are read."""

    def __init__(self, work: Allowance) -> None:
        self._guards = Guards(work)
        self._all: list[dict[Any, Any]] = []
        self._bodies: list[tuple[Opaque, dict[Any, Any]]] = []
        self._as_keys: dict[int, Opaque] = {}

    def new(self, kind: type[dict[Any, Any]] = dict) -> dict[Any, Any]:
        self._all.append(kind())
        return self._all[-1]

    def body_of(self, made: Opaque) -> dict[Any, Any]:
        """What is put in this holder, at 0, will be the object's content."""
        self._bodies.append((made, {}))
        return self._bodies[-1][1]

    def as_key(self, key: Any) -> Any:
        """Lua tells tables apart by identity. A dict cannot be a key, but an object around it can."""
        if type(key) is float:
            self._guards.keys([key])
        if type(key) is not dict:
            return key
        if id(key) not in self._as_keys:
            self._as_keys[id(key)] = made = Opaque("table", ())
            self.body_of(made)[0] = key
        return self._as_keys[id(key)]

    def finished(self, root: object) -> Any:
        """The root, once each table that is keyed exactly 1 to n has become a list everywhere."""
        lists: dict[int, list[Any]] = {id(table): [] for table in self._all if _is_list(table)}
        for table in self._all:
            for key, value in list(table.items()):
                if type(key) is Opaque:  # last, so that its plain form displaces no number
                    del table[key]
                table[key] = lists.get(id(value), value)
            if id(table) in lists:
                lists[id(table)] += [table[key] for key in range(1, len(table) + 1)]
        for made, holder in self._bodies:
            body = holder.get(0)
            if type(body) is dict:
                made.items_ = lists.get(id(body)) or body
            else:
                made.state_ = body
        return lists.get(id(root), root)


def _is_list(table: dict[Any, Any]) -> bool:
    return type(table) is dict and all(type(key) is int and 0 < key <= len(table) for key in table)
