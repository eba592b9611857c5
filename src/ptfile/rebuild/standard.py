"""Constructors for harmless values of the standard library.

Each takes only the arguments that a pickler gives it, whose size the file has paid for.
Any other call, such as `bytearray(10**12)`, stays an `Opaque`.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from functools import partial
from itertools import chain
from types import UnionType
from typing import Any

from ptfile.errors import Error
from ptfile.pickling import opaque as origins
from ptfile.pickling.machine import MALFORMED, OPCODE_COST, Constructor, Machine
from ptfile.pickling.opaque import Opaque, is_global, made_by

FACTORIES: dict[str, type] = {
    f"{kind.__module__}.{kind.__name__}": kind
    for kind in (list, dict, set, tuple, int, float, str, bool, OrderedDict, Counter)
}
CONSTANTS = {"builtins.Ellipsis": Ellipsis}
_LATIN_1 = ("latin1", "latin-1")


def or_opaque(constructor: Constructor) -> Constructor:
    """Arguments that the constructor cannot use are no damage: the call is kept as it is."""

    def lenient(machine: Machine, *args: object) -> object:
        try:
            return constructor(machine, *args)
        except Error:
            raise
        except MALFORMED:
            return NotImplemented

    return lenient


def raw_bytes(machine: Machine, value: object) -> bytes | bytearray:
    """Binary data. A Python 2 string was decoded if it happened to be UTF-8."""
    if not isinstance(value, str | bytes | bytearray):
        raise TypeError("it is not binary data")
    machine.work.spend_on_data(len(value) // 4)
    return value.encode() if isinstance(value, str) else value


def _elements(machine: Machine, value: object) -> Collection[Any]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise TypeError
    machine.work.spend(OPCODE_COST * len(value))
    return value


def _checked_types(kinds: type | UnionType, *values: object) -> tuple[Any, ...]:
    if not all(isinstance(value, kinds) for value in values):
        raise TypeError
    return values


def _filled(make: Callable[[], object], machine: Machine, content: object = ()) -> object:
    if type(content) is tuple and not content:
        return make()
    pairs = _elements(machine, list(content.items()) if isinstance(content, dict) else content)
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise TypeError
    return machine.set_items(make(), list(chain.from_iterable(pairs)))


def _defaultdict(machine: Machine, factory: Any = None) -> object:
    if factory is None:
        return defaultdict()
    return defaultdict(FACTORIES[factory.class_]) if is_global(factory) else NotImplemented


def _appended(target: object, machine: Machine, content: object) -> object:
    machine.append(target, list(_elements(machine, content)))
    return target


def _set(machine: Machine, content: Any = ()) -> set[object]:
    machine.guards.keys(_elements(machine, content))
    return set(content)


def _encode(machine: Machine, text: object, encoding: object) -> object:
    if type(text) is not str or type(encoding) is not str or encoding not in _LATIN_1:
        return NotImplemented
    machine.work.spend_on_data(len(text) // 4)
    return text.encode("latin-1")


def _binary(kind: type, machine: Machine, content: object = b"", *encoding: object) -> object:
    if encoding:
        content = _encode(machine, content, *encoding)
    if isinstance(content, list):
        return kind(_checked_types(int, *_elements(machine, content)))
    return kind(raw_bytes(machine, content))


def _calendar(name: str, machine: Machine, state: object, zone: Any = None) -> object:
    import datetime

    # The classes would take these bytes unchecked, so they are unpacked here.
    data = bytes(raw_bytes(machine, state))
    if len(data) != {"date": 4, "time": 6, "datetime": 10}[name]:
        raise ValueError
    _checked_types(datetime.timezone | None, zone)
    year, microsecond = int.from_bytes(data[:2]), int.from_bytes(data[-3:])
    if name == "date":
        return datetime.date(year, data[2], data[3])
    if name == "time":
        return datetime.time(data[0] & 127, data[1], data[2], microsecond, zone, fold=data[0] >> 7)
    day, clock = (year, data[2] & 127, data[3]), (data[4], data[5], data[6], microsecond)
    return datetime.datetime(*day, *clock, zone, fold=data[2] >> 7)


def _timedelta(machine: Machine, *parts: object) -> object:
    import datetime

    return datetime.timedelta(*map(_checked_int, parts))


def _timezone(machine: Machine, *args: object) -> object:
    import datetime

    return datetime.timezone(*_checked_types(datetime.timedelta | str, *args))


def _decimal(machine: Machine, text: object) -> object:
    import decimal

    if type(text) is not str or len(text) > 1000:
        return NotImplemented
    return decimal.Decimal(text, decimal.Context(traps=[decimal.InvalidOperation]))


def _path(name: str, machine: Machine, *parts: Any) -> object:
    from ptfile.rebuild.paths import PATH_CLASSES

    length = sum(map(len, _checked_types(str, *parts)))
    machine.work.spend(length)
    return PATH_CLASSES[name](*parts) if length < 1 << 15 else NotImplemented


def _checked_int(number: object) -> int:
    if not isinstance(number, int) or number.bit_length() > 256:
        raise TypeError
    return number


def _reconstructor(machine: Machine, class_: object, base: object, value: Any) -> object:
    if not isinstance(class_, Opaque):
        return NotImplemented
    made = made_by(class_, origins.RECONSTRUCTED, ())
    made._base_ = base
    if type(value) in (dict, list):
        machine.work.spend(OPCODE_COST * len(value))
        if type(value) is dict:
            machine.guards.keys(value)
        made.items_ = value.copy()
    elif value is not None:
        made.args_ = value if type(value) is tuple else (value,)
    return made


def _new_object(machine: Machine, class_: object, args: object, kwargs: object = None) -> object:
    if not isinstance(class_, Opaque) or class_.class_.startswith(("copyreg.", "torch._tensor.")):
        return NotImplemented  # those call on in turn, which could go on for ever
    return machine.call(class_, args, origins.NEW, kwargs)


def pairs_as_items(machine: Machine, made: Opaque) -> Opaque:
    """Python 2 pickles a subclass of OrderedDict as a call with a list of [key, value] lists."""
    args = made.args_ or ()
    if made._origin_ != origins.CALL or len(args) != 1 or type(args[0]) is not list:
        return made
    pairs = _elements(machine, args[0])
    if pairs and all(type(p) is list and len(p) == 2 and type(p[0]) in (str, int) for p in pairs):
        items: dict[object, object] = machine.set_items({}, list(chain.from_iterable(pairs)))
        if len(items) == len(pairs):
            made.args_, made.items_, made._origin_ = (), items, origins.FROM_PAIRS
    return made


_CONSTRUCTORS: dict[str, Constructor] = {
    "collections.OrderedDict": partial(_filled, OrderedDict),
    "collections.Counter": partial(_filled, Counter),
    "collections.defaultdict": _defaultdict,
    "collections.deque": lambda m, items=(), most=None: _appended(deque(maxlen=most), m, items),
    "builtins.dict": partial(_filled, dict),
    "builtins.list": lambda m, items=(): _appended([], m, items),
    "builtins.tuple": lambda m, items=(): tuple(_elements(m, items)),
    "builtins.set": _set,
    "builtins.frozenset": lambda m, items=(): frozenset(_set(m, items)),
    "builtins.bytes": partial(_binary, bytes),
    "builtins.bytearray": partial(_binary, bytearray),
    "builtins.complex": lambda m, *parts: complex(*_checked_types(int | float, *parts)),
    "builtins.range": lambda m, *parts: range(*map(_checked_int, parts)),
    "builtins.slice": lambda m, *parts: slice(
        *(p if p is None else _checked_int(p) for p in parts)
    ),
    "_codecs.encode": _encode,
    "copyreg._reconstructor": _reconstructor,
    "copyreg.__newobj__": lambda m, class_, *args: _new_object(m, class_, args),
    "copyreg.__newobj_ex__": _new_object,
    "datetime.timedelta": _timedelta,
    "datetime.timezone": _timezone,
    "decimal.Decimal": _decimal,
    **{f"datetime.{name}": partial(_calendar, name) for name in ("date", "time", "datetime")},
    **{
        f"{module}.{purity}{system}Path": partial(_path, f"{purity}{system}Path")
        for module in ("pathlib", "pathlib._local")  # the second is Python 3.13's
        for purity in ("", "Pure")
        for system in ("Posix", "Windows")
    },
}
CONSTRUCTORS = {name: or_opaque(constructor) for name, constructor in _CONSTRUCTORS.items()}
