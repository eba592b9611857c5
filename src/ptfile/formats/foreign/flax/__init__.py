"""Flax's msgpack: one value, with no magic and no index. `wire` has its layout."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from ptfile import budget
from ptfile.dtypes import DTYPES, FLOAT32, TORCH_DTYPES, UINT8, DType
from ptfile.errors import CorruptError, Error, TruncatedError, UsageError
from ptfile.formats.contract import Choices, Contents, ReaderContext
from ptfile.formats.foreign.flax import wire
from ptfile.formats.foreign.flax.wire import CHUNKED, read_head
from ptfile.formats.foreign.pieces import joined, with_rest_lost
from ptfile.limits import Allowance, Limits
from ptfile.losses import Accepted
from ptfile.pickling.opaque import Opaque
from ptfile.pickling.stream import Stream
from ptfile.sources.base import MemorySource, Source
from ptfile.sources.records import Record
from ptfile.tensors.base import MOST_AXES, Array, Shape, Tensor, Unreadable, checked_shape
from ptfile.tensors.blocks import EncodedTensor, Encoding
from ptfile.tensors.strided import contiguous
from ptfile.tensors.undecoded import UnknownDTypeTensor
from ptfile.text import quoted
from ptfile.trees.names import Names, check_depth

if TYPE_CHECKING:
    from ptfile.formats.segments import Segment
    from ptfile.trees.plain import Simplification

LOOK_AT = 8 << 10
SURE_KEY_LETTERS = 4  # fewer turn up in random bytes
VALUE_COST = 25
# JAX's types that torch lacks, each stored in a byte, and the types that hold all their values.
_NARROW = {
    **dict.fromkeys(("int2", "int4"), DTYPES["int8"]),
    **dict.fromkeys(("uint2", "uint4"), UINT8),
    **dict.fromkeys(("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"), FLOAT32),
    **dict.fromkeys(("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"), FLOAT32),
}


def recognise(source: Source, opening: ReaderContext) -> bool:
    """Its start must parse, and show an array, or a map that has names for keys."""
    if source.size < 2 or not wire.can_begin(source.peek(0, 1)[0]):
        return False
    start = MemorySource(source.peek(0, LOOK_AT))
    parser = _MsgpackParser(start, opening.limits, budget.new_work(opening.limits))
    try:
        parser.parse()
    except TruncatedError:
        is_plausible = parser.key_letters >= SURE_KEY_LETTERS
    except Error:
        is_plausible = False
    else:
        is_plausible = parser.stream.tell() == source.size
    is_named = type(parser.root) is dict and all(type(key) is str for key in parser.root)
    return parser.has_array or (is_plausible and is_named)


def read(source: Source, opening: ReaderContext) -> Contents:
    parser = _MsgpackParser(source, opening.limits, opening.work)
    try:
        parser.parse()
    except CorruptError as error:
        opening.damaged(error._at(file=source.name))
        parser.give_up(error)
        return Contents("msgpack", parser.root, storages=parser.records, has_faults=True)
    end = parser.stream.tell()
    return Contents(
        "msgpack", parser.root, storages=parser.records, end=end, has_faults=parser.has_faults
    )


def segments(entries: dict[str, Any], choices: Choices) -> list[Segment]:
    from ptfile.formats.foreign.flax.writer import packed

    return packed(entries)


def flatten(
    names: Names, limits: Limits, simplify: bool, accepted: Accepted
) -> tuple[Any, list[Simplification]]:
    from ptfile.formats.foreign.flax import levels

    return levels.flatten(names, limits, simplify, accepted)


def name_in_index(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Spell the names for an index of shards, as transformers does for Flax."""
    segments(tensors, Choices())  # names that cannot go together may fall into different shards
    return {name: name.replace(".", "/") for name in tensors}


class _Open(NamedTuple):
    """A map or an array that is being filled, and where it lies in the one above."""

    container: Any
    length: int
    slot: object


class _MsgpackParser:
    """A container joins the tree before it is filled, so damage leaves all that came before it."""

    def __init__(self, source: Source, limits: Limits, work: Allowance) -> None:
        self.stream, self._limits, self._work = Stream(source, limits), limits, work
        self.stream.work = work
        self.records: list[Record] = []
        self.has_array = self.has_faults = False
        self.key_letters = 0
        self._open = [_Open([], 1, None)]

    @property
    def root(self) -> Any:
        return next(iter(self._open[0].container), None)

    def parse(self) -> None:
        while True:
            container, length, _ = self._open[-1]
            if len(container) < length:
                self._add_to(container)
            elif len(self._open) > 1:
                self._close()
            else:
                return

    def give_up(self, error: Error) -> None:
        """The chunks of half an array are no tensors of their own."""
        for above, (container, _, slot) in zip(self._open, self._open[1:], strict=False):
            if type(container) is dict and CHUNKED in container:
                above.container[slot] = Unreadable(UINT8, (), error)
        self._open[0].container[:] = [with_rest_lost(self.root, error)]

    def _add_to(self, container: Any) -> None:
        slot = self._key(container) if type(container) is dict else len(container)
        self._work.spend(VALUE_COST)
        kind, argument = read_head(self.stream)
        if kind in (wire.MAP, wire.ARRAY):
            check_depth(len(self._open) - 1, self._limits)
            self._work.spend(budget.NODE)
            value: Any = {} if kind == wire.MAP else []
            self._open.append(_Open(value, argument, slot))
        else:
            value = (
                self._extension(argument) if kind == wire.EXTENSION else self._atom(kind, argument)
            )
        if type(container) is dict:
            container[slot] = value
        else:
            container.append(value)

    def _key(self, container: dict[Any, Any]) -> Any:
        self._work.spend(VALUE_COST)
        key = self._atom(*read_head(self.stream))
        if type(key) not in (str, bytes, int):
            raise self._corrupt("a key is neither text nor a whole number")
        if key in container:
            raise self._corrupt(f"the key {quoted(str(key))} occurs twice in one map")
        if type(key) is str and key.isprintable():
            self.key_letters += len(key)
        return key

    def _atom(self, kind: int, argument: Any) -> Any:
        if kind == wire.PLAIN:
            return argument
        if kind not in (wire.TEXT, wire.BYTES):
            raise self._corrupt("a container lies where a plain value belongs")
        data = self.stream.take(argument)
        try:
            return data.decode() if kind == wire.TEXT else data
        except UnicodeDecodeError:
            raise self._corrupt("a text is not UTF-8") from None

    def _close(self) -> None:
        container, _, slot = self._open.pop()
        if type(container) is dict and CHUNKED in container:
            try:
                tensor = joined(*(_numbered(container.get(key)) for key in ("chunks", "shape")))
            except CorruptError as error:
                tensor = self._unreadable(error)
            self._open[-1].container[slot] = tensor

    def _extension(self, length: int) -> Any:
        self._work.spend(budget.NODE)
        code = int.from_bytes(self.stream.take(1), signed=True)
        end = self.stream.tell() + length
        if code in (wire.ARRAY_TYPE, wire.SCALAR_TYPE):
            value = self._array(end, is_scalar=code == wire.SCALAR_TYPE)
        elif code == wire.COMPLEX_TYPE:
            parts = self._short_list()
            if list(map(type, parts)) != [float, float]:
                raise self._corrupt("a complex number is not two floats")
            value = complex(*parts)
        else:
            value = Opaque("msgpack.ExtType", (code, self.stream.take(length)))
        if self.stream.tell() != end:
            raise self._corrupt("an extension does not end where it says")
        return value

    def _short_list(self) -> list[Any]:
        kind, length = read_head(self.stream)
        if kind != wire.ARRAY or length > MOST_AXES:
            raise self._corrupt("an extension lacks its list of numbers")
        self._work.spend(VALUE_COST * length)
        return [self._atom(*read_head(self.stream)) for _ in range(length)]

    def _array(self, end: int, *, is_scalar: bool) -> Any:
        if read_head(self.stream) != (wire.ARRAY, 3):
            raise self._corrupt("an array is not a shape, a dtype and bytes")
        shape, name = self._short_list(), self._atom(*read_head(self.stream))
        if type(name) is not str:
            raise self._corrupt("an array's dtype has no name")
        self.has_array = self.has_array or name in TORCH_DTYPES or name in _NARROW
        kind, nbytes = read_head(self.stream)
        start, source = self.stream.tell(), self.stream.source
        if kind not in (wire.BYTES, wire.TEXT) or start + nbytes != end:
            raise self._corrupt("an array's bytes do not fill its extension")
        source.require(end)
        self.stream.skip(nbytes)
        self._work.spend(2 * budget.NODE)
        record = Record(source, start, nbytes, f"array at {start}")
        try:
            tensor = _tensor(record, name, checked_shape(shape))
        except CorruptError as error:
            return self._unreadable(error)
        if is_scalar and not (tensor.ndim or tensor._fault()):
            self._work.spend(4 * budget.NODE)
            return tensor.numpy()[()]
        self.records.append(record)
        return tensor

    def _unreadable(self, error: Error) -> Tensor:
        """The damage is raised once it has a name."""
        self.has_faults = True
        return Unreadable(UINT8, (), error._at(file=self.stream.source.name))

    def _corrupt(self, problem: str) -> CorruptError:
        return CorruptError(f"its msgpack is damaged before byte {self.stream.tell()}: {problem}")


def _numbered(entries: object) -> list[Any]:
    if not isinstance(entries, dict) or any(str(i) not in entries for i in range(len(entries))):
        raise CorruptError('the shape or the chunks of a large array are not keyed "0", "1" and on')
    return [entries[str(index)] for index in range(len(entries))]


def _tensor(record: Record, name: str, shape: Shape) -> Tensor:
    dtype = UINT8 if name in _NARROW else TORCH_DTYPES.get(name)
    if dtype is None or not wire.is_array_dtype(dtype):
        return UnknownDTypeTensor(name, shape, record)
    if prod(shape) * dtype.itemsize != record.nbytes:
        raise CorruptError(f"its {record.nbytes} bytes do not fit {name}{list(shape)}")
    if name not in _NARROW:
        return contiguous(record, dtype, shape)
    encoding = Encoding(name, _NARROW[name], 1, _widened, (name, _NARROW[name]))
    return EncodedTensor(encoding, shape, [contiguous(record, UINT8, (record.nbytes,))])


def _widened(name: str, dtype: DType, codes: Array) -> Array:
    import ml_dtypes

    if not hasattr(ml_dtypes, name):
        raise UsageError(f"{name} needs a newer ml_dtypes; run: pip install --upgrade ml_dtypes")
    values: Array = codes.view(getattr(ml_dtypes, name)).astype(dtype.name)
    return values
