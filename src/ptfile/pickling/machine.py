"""The pickle machine. A name in a pickle only ever selects an entry in a `Dialect`'s tables.

The memo holds the objects themselves, so sharing and cycles survive, and nothing recurses.
"""

from __future__ import annotations

import codecs
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from struct import Struct
from typing import Any, ClassVar, TypeVar

from ptfile.collector import keep_hashes
from ptfile.errors import CorruptError, Error, UnsupportedError
from ptfile.limits import Allowance
from ptfile.pickling import opaque as origins
from ptfile.pickling import opcodes as op
from ptfile.pickling import spellings
from ptfile.pickling.guards import Guards
from ptfile.pickling.opaque import Opaque, is_global, made_by, named_global
from ptfile.pickling.stream import Stream
from ptfile.pickling.tracing import Trace, Tracer
from ptfile.text import shorten

U8, U16, U32, U64 = Struct("<B"), Struct("<H"), Struct("<I"), Struct("<Q")
I32, F64 = Struct("<i"), Struct(">d")
MOST_DIGITS = 4300  # decimal text is parsed in quadratic time; Python draws the same line
OPCODES_PER_CHARGE = 4096
OPCODE_COST = 8  # also what a constructor pays for each item that it copies
STEP_COST = 4  # an opcode that needs no handler
FULL_BATCH = 1000  # pickle sets so many items at a time
LONG_TEXT = 1024
_UP_TO_LATIN_1 = bytes(range(0xC4))  # all the bytes that its characters have in UTF-8
# Beyond STEP_COST, for the opcodes that have a handler: the call, and the object that it makes.
_CONTAINERS = (op.EMPTY_LIST, op.EMPTY_DICT, op.LIST, op.DICT, op.TUPLE1, op.TUPLE2, op.TUPLE3)
_OBJECTS = (
    op.EMPTY_SET,
    op.FROZENSET,
    op.REDUCE,
    op.NEWOBJ,
    op.NEWOBJ_EX,
    op.INST,
    op.OBJ,
    op.PERSID,
    op.BINPERSID,
    op.EXT1,
    op.EXT2,
    op.EXT4,
)
_PRICES = [64 if code in _OBJECTS else 24 if code in _CONTAINERS else 4 for code in range(256)]

T = TypeVar("T")

SKIPPED = object()  # in the memo, where a shortcut did not make the object

# What a constructor or an opcode raises on arguments that make no sense.
MALFORMED = (TypeError, ValueError, LookupError, ArithmeticError, AttributeError)

Constructor = Callable[..., object]  # takes the machine, then the arguments of the call


class Dialect:
    """What the names and persistent ids of a pickle mean. This one rebuilds nothing.

    A constructor gets the machine and the arguments. It, and `build`, may return
    NotImplemented, and the object is then kept as an `Opaque`.
    """

    constructors: ClassVar[Mapping[str, Constructor]] = {}
    shortcut_for = ""  # the global whose calls `shortcut` can read whole

    def constant(self, name: str) -> object:
        return NotImplemented

    def unknown(self, machine: Machine, made: Opaque) -> object:
        """A last look at a call that has no constructor."""
        return made

    def persistent(self, machine: Machine, key: object) -> Any:
        made = Opaque("persistent_id", (key,))
        made._origin_ = origins.PERSISTENT
        return made

    def build(self, machine: Machine, target: object, state: object) -> object:
        """Apply `state`, and return the target or what replaces it."""
        return NotImplemented

    def shortcut(self, machine: Machine, data: bytes, start: int, pos: int) -> int:
        """Run the opcodes from `pos`, which follows the GET at `start`. Returns the new `pos`."""
        return pos


class Census:
    """What the pickles of a file name and do, in the order met."""

    def __init__(self) -> None:
        self.globals: dict[str, None] = {}
        self.opcodes: set[int] = set()  # without the commonest of protocol 2
        self.protocol = 0
        # Whatever else a restricted unpickler would refuse.
        self.irregularities: dict[str, None] = {}
        self.tracer: Tracer | None = None


class _SkippedObjectNeeded(Exception):
    pass


class Machine:
    """Reads one pickle from a stream, and leaves the stream just after it."""

    def __init__(self, stream: Stream, dialect: Dialect, work: Allowance, census: Census) -> None:
        self.stream, self.dialect, self.work, self.census = stream, dialect, work, census
        self.guards, stream.work = Guards(work), work
        self._may_shortcut = True
        self._reset()

    def _reset(self) -> None:
        self.stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self.memo: list[object] = []
        self._sparse_memo: dict[int, object] = {}
        self._globals: dict[tuple[str, str], object] = {}
        self._replaced: dict[int, tuple[object, object]] = {}
        self._shortcut_global: object = SKIPPED
        self.shortcut_cache: dict[object, Any] = {}
        self._trace = Trace(self.census.tracer) if self.census.tracer else None

    def load(self) -> Any:
        start = self.stream.begun_at = self.stream.tell()
        try:
            try:
                root = self._run()
            except _SkippedObjectNeeded:
                self._may_shortcut = False
                self._reset()
                self.stream.seek(start)
                root = self._run()
        except Error as error:
            raise error._at(file=self.stream.source.name) from None
        finally:
            if self.census.tracer and self._trace:
                self.census.tracer.traces.append(self._trace)
        if self._trace:
            self._trace.finish(root)
        return root

    def _run(self) -> Any:
        stream, memo, sparse, replaced = self.stream, self.memo, self._sparse_memo, self._replaced
        handlers, seen, u32 = HANDLERS, self.census.opcodes, U32.unpack_from
        stack, data, pos, refill_at = self.stack, stream.data, stream.pos, stream.refill_at
        code, prices = 0, _PRICES
        try:
            while True:
                extra = 0
                for done in range(OPCODES_PER_CHARGE):
                    if pos >= refill_at:
                        stream.pos = pos
                        stream.refill()
                        data, pos, refill_at = stream.data, stream.pos, stream.refill_at
                    code = data[pos]
                    pos += 1
                    # The commonest opcodes are spelled out here, as numbers, for speed.
                    if code == 0x94 and not sparse:  # MEMOIZE
                        seen.add(code)
                        extra += prices[code]
                        memo.append(stack[-1])
                    elif code == 0x72 or code == 0x71:  # LONG_BINPUT, BINPUT
                        index = u32(data, pos)[0] if code == 0x72 else data[pos]
                        pos += 4 if code == 0x72 else 1
                        if index == len(memo) and not sparse:
                            memo.append(stack[-1])
                        else:
                            self._put(index)
                    elif code == 0x68 or code == 0x6A:  # BINGET, LONG_BINGET
                        start = pos - 1
                        index = data[pos] if code == 0x68 else u32(data, pos)[0]
                        pos += 1 if code == 0x68 else 4
                        value = memo[index] if index < len(memo) else SKIPPED
                        if value is SKIPPED or replaced:
                            value = self._get(index)
                        stack.append(value)
                        if value is self._shortcut_global and self._may_shortcut:
                            pos = self.dialect.shortcut(self, data, start, pos)
                    elif code == 0x4B:  # BININT1
                        stack.append(data[pos])
                        pos += 1
                    elif (
                        code == 0x58
                        and (stop := pos + 4 + u32(data, pos)[0]) <= pos + LONG_TEXT
                        and stop <= refill_at
                    ):
                        stack.append(data[pos + 4 : stop].decode("utf-8", "surrogatepass"))
                        pos = stop  # BINUNICODE
                    elif code == 0x28:  # MARK
                        extra += 3 * STEP_COST
                        self._marked.append(stack)
                        stack = self.stack = []
                    elif code == 0x47:  # BINFLOAT
                        stack.append(F64.unpack_from(data, pos)[0])
                        pos += 8
                    elif code == 0x2E:  # STOP
                        stream.pos = pos
                        stream.finish()
                        self.work.spend(STEP_COST * done + extra)
                        return stack.pop()
                    else:
                        seen.add(code)
                        extra += prices[code]
                        if code == 0x85:  # TUPLE1
                            stack[-1] = (stack[-1],)
                        elif code == 0x86:  # TUPLE2
                            stack[-1] = (stack.pop(-2), stack[-1])
                        elif code == 0x4D:  # BININT2
                            stack.append(data[pos] | data[pos + 1] << 8)
                            pos += 2
                        elif code == 0x52 or code == 0x81:  # REDUCE, NEWOBJ
                            origin = origins.CALL if code == 0x52 else origins.NEW
                            stack[-1] = self.call(stack.pop(-2), stack[-1], origin)
                        elif code == 0x29:  # EMPTY_TUPLE
                            stack.append(())
                        elif code == 0x7D:  # EMPTY_DICT
                            stack.append({})
                        else:
                            stream.pos = pos
                            handlers[code](self)
                            stack, data = self.stack, stream.data
                            pos, refill_at = stream.pos, stream.refill_at
                self.work.spend(STEP_COST * OPCODES_PER_CHARGE + extra)
        except Error:
            stream.source.require(stream.base + pos if data is stream.data else 0)
            raise
        except MALFORMED as error:
            offset = stream.base + pos if data is stream.data else stream.tell()
            stream.source.require(offset)
            raise _malformed(code, offset, error) from None

    def _put(self, index: int) -> None:
        if not 0 <= index < 1 << 32:
            raise ValueError("the memo index is out of range")
        if index == len(self.memo) and not self._sparse_memo:
            self.memo.append(self.stack[-1])
            return
        self._may_shortcut = False  # it relies on a memo that only grows at its end
        if index < len(self.memo):
            self.memo[index] = self.stack[-1]
        else:
            self._sparse_memo[index] = self.stack[-1]

    def _get(self, index: int) -> Any:
        if 0 <= index < len(self.memo):
            value = self.memo[index]
        elif index in self._sparse_memo:
            value = self._sparse_memo[index]
        else:
            raise ValueError("it refers to a memo entry that was never stored")
        if value is SKIPPED:
            raise _SkippedObjectNeeded
        return self._replaced[id(value)][1] if id(value) in self._replaced else value

    def _pop_marked(self) -> list[Any]:
        items, self.stack = self.stack, self._marked.pop()
        return items

    def _push_marked(self, make: Callable[[list[Any]], object]) -> None:
        value = make(self._pop_marked())
        self.stack.append(value)

    def _pop(self) -> None:
        if self.stack:
            self.stack.pop()
        else:
            self._pop_marked()

    def _pop_many(self, count: int) -> list[Any]:
        items = self.stack[-count:]
        if len(items) < count:
            raise IndexError
        del self.stack[-count:]
        return items

    def _counted(self, length_layout: Struct) -> bytes:
        length = self.stream.unpack(length_layout)
        if length < 0:
            raise ValueError("its length is negative")
        return self.stream.take(length)

    def _long_text(self, data: bytes) -> str:
        if len(data) < LONG_TEXT:
            return _text(data)
        if not data.isascii() and data.translate(None, _UP_TO_LATIN_1):  # one widens all the rest
            self.work.spend(len(data))
        return sys.intern(_text(data))  # so that equal keys are compared in one step

    def _text_line(self) -> str:
        return self.stream.line().decode().removesuffix("\r")

    def _python_2_string(self, data: bytes) -> str | bytes:
        try:
            return data.decode()
        except UnicodeDecodeError:
            self.census.irregularities["a Python 2 string that is not UTF-8"] = None
            return data

    def _protocol(self) -> None:
        protocol = self.stream.unpack(U8)
        if protocol > 5:
            raise UnsupportedError(f"pickle protocol {protocol} is newer than 5, or is damage")
        self.census.protocol = max(self.census.protocol, protocol)

    def find(self, module: object, name: object) -> object:
        if type(module) is not str or type(name) is not str:
            raise TypeError("the name of a global is not text")
        if (module, name) not in self._globals:
            self.work.spend(len(module) + len(name))
            found = named_global(*spellings.modern(module, name))
            found._maker_ = (module, name)
            self.census.globals[found.class_] = None
            if found.class_ == self.dialect.shortcut_for:
                self._shortcut_global = found
            constant = self.dialect.constant(found.class_)
            self._globals[module, name] = found if constant is NotImplemented else constant
            if self._trace:
                self._trace.named(found.class_, self._globals[module, name])
        return self._globals[module, name]

    def _extension(self, layout: Struct) -> None:
        code = self.stream.unpack(layout)
        found = Opaque(f"copyreg.extension_{code}")
        found._origin_, found._maker_ = origins.EXTENSION, code
        self.census.globals[found.class_] = None
        if self._trace:
            self._trace.named(found.class_, found)
        self.stack.append(found)

    def call(self, maker: Any, args: object, origin: int = origins.CALL, kwargs: Any = None) -> Any:
        """What the call would give: one of our own values, or an `Opaque`."""
        made = self._result(maker, args, origin, kwargs)
        if self._trace:
            self._trace.called(maker, made, args, kwargs)
        return made

    def _result(self, maker: Any, args: object, origin: int, kwargs: Any) -> Any:
        if not isinstance(args, tuple) or not (kwargs is None or isinstance(kwargs, dict)):
            raise TypeError("its arguments are not a tuple and a dict")
        if not is_global(maker):
            self.census.irregularities["a call of something other than a class or function"] = None
        elif not kwargs and (constructor := self.dialect.constructors.get(maker.class_)):
            self.work.spend(len(args))
            try:
                made = constructor(self, *args)
            except Error:
                raise
            except MALFORMED as error:
                raise ValueError(f"{maker.class_} has wrong arguments: {error}") from None
            if made is not NotImplemented:
                _note_spelling(made, maker)
                return made
        return self.dialect.unknown(self, made_by(maker, origin, args, kwargs))

    def _new_with_keywords(self) -> None:
        maker, args, kwargs = self._pop_many(3)
        self.stack.append(self.call(maker, args, origins.NEW, kwargs))

    def _instance(self) -> None:
        maker = self.find(self._text_line(), self._text_line())
        self._push_marked(lambda args: self.call(maker, tuple(args), origins.INSTANCE))

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        result = self.dialect.build(self, target, state)
        if result is NotImplemented:
            result = self._keep_state(target, state)
        if result is not target:
            _note_spelling(result, target._maker_ if isinstance(target, Opaque) else None)
            self._replaced[id(target)] = (target, result)
            self.stack[-1] = result
        if self._trace:
            self._trace.made(self.stack[-1], target, state)

    def _keep_state(self, target: object, state: object) -> object:
        """Give a state to what has no constructor for it. Returns what now stands for `target`."""
        if isinstance(target, Opaque):
            self.census.irregularities["a state for an object that takes none"] = None
            if target.state_ is not None and target.state_ is not state:
                if not (isinstance(state, dict) and isinstance(target.state_, dict)):
                    raise ValueError("an object is given a second state")
                self.work.spend(len(state) + len(target.state_))
                self.guards.keys([*target.state_, *state])
                state = {**target.state_, **state}
            target.state_ = state
        elif isinstance(target, OrderedDict | Counter):
            return self._set_attributes(target, state)
        elif state is None:
            self.census.irregularities["a state for an object that takes none"] = None
        else:
            raise TypeError(f"a {type(target).__name__} cannot take a state")
        return target

    def _set_attributes(self, target: dict[Any, Any], state: object) -> object:
        """Hang a state on a dict. One that would change how the dict behaves makes it an `Opaque`."""
        kind, holders = type(target), origins.attribute_dicts(state)
        self.work.spend(OPCODE_COST * sum(map(len, holders)))
        attributes = {name: value for holder in holders for name, value in holder.items()}
        if all(
            isinstance(n, str) and not (origins.is_dunder(n) or hasattr(kind, n))
            for n in attributes
        ):
            vars(target).update(attributes)
            return target
        self.work.spend(OPCODE_COST * (len(target) + len(vars(target))))
        made = made_by(Opaque(f"collections.{kind.__name__}"), origins.CALL, ())
        made.items_, made.state_ = dict(target), vars(target) | attributes
        return made

    def append(self, target: object, items: list[Any]) -> None:
        if type(target) is list:
            target += items
            return
        self.census.irregularities["items appended to something other than a list"] = None
        if isinstance(target, Opaque):
            if isinstance(target.items_, dict):
                target._appended_ = target._appended_ or []
                target._appended_ += items
            else:
                target.items_ = target.items_ or []
                target.items_ += items
        elif type(target) is deque:
            self.guards.nest(target, items)
            target.extend(items)
        elif type(target) is set:
            self.guards.keys(items)
            target.update(items)
        elif type(target) is bytearray:
            target.extend(items)
        else:
            raise TypeError(f"a {type(target).__name__} takes no items")

    def set_items(self, target: T, items: list[Any]) -> T:
        """Add alternating keys and values, and return the target."""
        keys, values = items[::2], items[1::2]
        holder: object = target
        if isinstance(target, Opaque):
            self.census.irregularities["keys set on something other than a dict"] = None
            if not isinstance(target.items_, dict):
                target._appended_, target.items_ = target.items_, {}
            holder = target.items_
        if not isinstance(holder, dict):
            raise TypeError(f"a {type(target).__name__} takes no keys")
        if len(keys) != len(values):
            raise ValueError("a key has no value")
        if set(map(type, keys)) != {str}:
            self.guards.keys(keys)
        if type(holder) is defaultdict:
            self.guards.nest(holder, values)
        if len(keys) >= FULL_BATCH and not holder:
            keep_hashes(holder)
        pairs = zip(keys, values, strict=True)
        if type(holder) is dict:
            holder.update(pairs)
        else:  # a Counter's `update` would count the pairs
            for key, value in pairs:
                holder[key] = value
        return target

    def _add(self, add: Callable[[Any, list[Any]], object], count: int = 0) -> None:
        items = self._pop_many(count) if count else self._pop_marked()
        add(self.stack[-1], items)

    def frozenset_of(self, items: list[object]) -> frozenset[object]:
        self.guards.keys(items)
        return frozenset(items)

    def _persistent(self, key: object) -> None:
        self.stack.append(self.dialect.persistent(self, key))
        if self._trace:
            self._trace.made(self.stack[-1], key)


def _note_spelling(made: object, maker: object) -> None:
    if spelling := origins.spelling_of_global(maker):
        # An array is copied on its way to a writer, and its form stays with it.
        carrier = made if isinstance(made, Opaque) else getattr(made, "_form", made)
        spellings.note(carrier, spelling)


def _malformed(code: int, offset: int, error: Exception) -> CorruptError:
    if code not in op.NAMES:
        return CorruptError(f"the pickle has the unknown opcode 0x{code:02x} at byte {offset - 1}")
    reason = "the stack is empty" if type(error) is IndexError else shorten(str(error))
    return CorruptError(f"the pickle is damaged at {op.NAMES[code]} near byte {offset}: {reason}")


def _decimal(text: str) -> int:
    if len(text) > MOST_DIGITS:
        raise UnsupportedError(f"the pickle holds an integer of {len(text):,} decimal digits")
    return int(text)


def _int_or_bool(text: str) -> int:
    return text == "01" if text in ("00", "01") else _decimal(text)


def _unquote(line: bytes) -> bytes:
    line = line.removesuffix(b"\r")
    if len(line) < 2 or line[0] != line[-1] or line[0] not in b"\"'":
        raise ValueError("the string is not quoted")
    data: Any = codecs.escape_decode(line[1:-1])[0]
    return bytes(data)


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _out_of_band(machine: Machine) -> None:
    raise UnsupportedError("the pickle's buffers were passed out of band and are not in the file")


def _pushes(value: Callable[[Machine], object]) -> Callable[[Machine], None]:
    return lambda machine: machine.stack.append(value(machine))


_VALUES: dict[int, Callable[[Machine], object]] = {
    op.NONE: lambda m: None,
    op.NEWTRUE: lambda m: True,
    op.NEWFALSE: lambda m: False,
    op.INT: lambda m: _int_or_bool(m._text_line()),
    op.LONG: lambda m: _decimal(m._text_line().removesuffix("L")),
    op.BININT: lambda m: m.stream.unpack(I32),
    op.LONG1: lambda m: _integer(m._counted(U8)),
    op.LONG4: lambda m: _integer(m._counted(I32)),
    op.FLOAT: lambda m: float(m._text_line()),
    op.STRING: lambda m: m._python_2_string(_unquote(m.stream.line())),
    op.BINSTRING: lambda m: m._python_2_string(m._counted(I32)),
    op.SHORT_BINSTRING: lambda m: m._python_2_string(m._counted(U8)),
    op.UNICODE: lambda m: m.stream.line().decode("raw-unicode-escape"),
    op.SHORT_BINUNICODE: lambda m: _text(m._counted(U8)),
    op.BINUNICODE: lambda m: m._long_text(m._counted(U32)),
    op.BINUNICODE8: lambda m: m._long_text(m._counted(U64)),
    op.SHORT_BINBYTES: lambda m: m._counted(U8),
    op.BINBYTES: lambda m: m._counted(U32),
    op.BINBYTES8: lambda m: m._counted(U64),
    op.BYTEARRAY8: lambda m: bytearray(m._counted(U64)),
    op.EMPTY_LIST: lambda m: [],
    op.EMPTY_SET: lambda m: set(),
    op.TUPLE3: lambda m: tuple(m._pop_many(3)),
    op.DUP: lambda m: m.stack[-1],
    op.GET: lambda m: m._get(_decimal(m._text_line())),
    op.GLOBAL: lambda m: m.find(m._text_line(), m._text_line()),
    op.STACK_GLOBAL: lambda m: m.find(*m._pop_many(2)),
}

# Every opcode that `_run` does not finish by itself.
HANDLERS: dict[int, Callable[[Machine], object]] = {
    **{code: _pushes(value) for code, value in _VALUES.items()},
    op.PROTO: Machine._protocol,
    op.FRAME: lambda m: m.stream.source.require(m.stream.unpack(U64) + m.stream.tell()),
    op.POP: Machine._pop,
    op.POP_MARK: Machine._pop_marked,
    op.PUT: lambda m: m._put(_decimal(m._text_line())),
    op.MEMOIZE: lambda m: m._put(len(m.memo) + len(m._sparse_memo)),
    op.TUPLE: lambda m: m._push_marked(tuple),
    op.LIST: lambda m: m._push_marked(list),
    op.DICT: lambda m: m._push_marked(lambda items: m.set_items({}, items)),
    op.FROZENSET: lambda m: m._push_marked(m.frozenset_of),
    op.APPEND: lambda m: m._add(m.append, 1),
    op.APPENDS: lambda m: m._add(m.append),
    op.ADDITEMS: lambda m: m._add(m.append),
    op.SETITEM: lambda m: m._add(m.set_items, 2),
    op.SETITEMS: lambda m: m._add(m.set_items),
    op.EXT1: lambda m: m._extension(U8),
    op.EXT2: lambda m: m._extension(U16),
    op.EXT4: lambda m: m._extension(I32),
    op.NEWOBJ_EX: Machine._new_with_keywords,
    op.INST: Machine._instance,
    op.OBJ: lambda m: m._push_marked(lambda x: m.call(x[0], tuple(x[1:]), origins.INSTANCE)),
    op.BUILD: Machine._build,
    op.PERSID: lambda m: m._persistent(m._text_line()),
    op.BINPERSID: lambda m: m._persistent(m.stack.pop()),
    op.NEXT_BUFFER: _out_of_band,
    op.READONLY_BUFFER: lambda m: m.stack[-1],
}
