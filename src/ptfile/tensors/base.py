"""`Tensor`: what every kind of tensor offers, and the hooks through which a kind does it.

A kind must have `_read`. Every other hook has a default that is right, if slow. A tensor is not
changed once it is handed out; its `_name` is a label for messages, and never a key.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from ptfile.dtypes import DType
from ptfile.errors import CorruptError, Error, UnsupportedError, UsageError
from ptfile.float_mode import in_default_float_mode
from ptfile.pickling.opaque import attribute_dicts
from ptfile.sources.records import Record

if TYPE_CHECKING:
    import numpy as np

    from ptfile.sources.reader import Reader

Array: TypeAlias = "np.ndarray[Any, Any]"
Box: TypeAlias = tuple[range, ...]  # the indexes wanted on each axis, ascending
Shape: TypeAlias = tuple[int, ...]
MOST_AXES = 64

TENSOR, PARAMETER, STORAGE, NUMPY = "tensor", "parameter", "storage", "numpy"
# What must still be done to a view's stored values.
SWAP, CONJUGATE, NEGATE = 1, 2, 4


class Form(NamedTuple):
    """What the tensor was to the program that saved it, so that it can be written back as that."""

    role: str = TENSOR
    subclass: Any = None
    state: Any = None
    original: Any = None  # an Opaque to write in its place, or an array's pickled dtype


PLAIN = Form()


Cast: TypeAlias = "tuple[Array, int, int]"  # the values, how many overflowed, and how many became 0
# A function and its first arguments, all hashable. It then takes an array for each part, with a row
# for each tensor. It returns the rows of their values, or None if one needs to be read alone.
RowStep: TypeAlias = tuple[Any, ...]


class Cost(NamedTuple):
    """What reading a tensor takes, from which the size of its blocks is chosen."""

    item_bytes: int  # working memory for each element
    casts_in_runs: bool = False  # whether `_read_cast` spares the memory of the uncast values


class StorageOrder(NamedTuple):
    """A part of a tensor that is stored in one order."""

    box: Box
    axes: Shape  # those along which it moves through its storage, the longest stride first
    local_itemsize: int = 0  # of a stored element, if short ranges of them are cheap to read


class MemoryPosition(NamedTuple):
    """Where a tensor lies, in elements, among all of its `space`, which can share a storage."""

    space: object
    start: int
    strides: Shape
    owner: int = 0  # the allocation, where a space has several


class Chunk(NamedTuple):
    """A part of a tensor, and where in the whole it begins."""

    offsets: Shape
    tensor: Tensor


class Tensor:
    """A tensor in a checkpoint. Its data is read when asked for, and is not kept."""

    __slots__ = ("__weakref__", "_form", "_name", "device", "dtype", "requires_grad", "shape")
    dtype: DType
    shape: Shape
    device: str
    requires_grad: bool
    layout: str = "strided"
    encoding: str | None = None  # such as "Q4_K", if the file stores its values in blocks
    # These three belong to a tensor that is one view of one storage.
    strides: Shape | None = None
    offset: int | None = None
    storage: Record | None = None
    _is_meta = False  # it has a shape, and never had values
    _outgrows_parts = False  # by its caller's wish, and through no trick of a file's
    _has_cheap_rows = False  # whether a few rows are sure to cost only their share of the whole
    _is_compound = False  # it is its `_parts`, each stored as a tensor, and no one array of values

    def __init__(
        self, dtype: DType, shape: Shape, device: str = "cpu", requires_grad: bool = False
    ) -> None:
        self.dtype, self.shape = dtype, shape
        self.device, self.requires_grad = device, requires_grad
        self._form, self._name = PLAIN, ""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return (prod(self.shape) * self.dtype._bits + 7) // 8

    @property
    def attributes(self) -> dict[str, Any]:
        """Whatever was hung on the tensor when it was saved."""
        holders = attribute_dicts(self._form.state)
        if len(holders) == 1:
            return holders[0]
        return {name: value for holder in holders for name, value in holder.items()}

    # Each of these belongs to one kind. On any other it is an AttributeError.

    @property
    def scale(self) -> float | Array:
        """Of a quantized tensor: one number, or one for each channel."""
        raise self._lacks("scale", "quantized")

    @property
    def zero_point(self) -> int | Array:
        """Of a quantized tensor: one number, or one for each channel."""
        raise self._lacks("zero_point", "quantized")

    @property
    def axis(self) -> int | None:
        """Of a quantized tensor: the axis of its channels, or None if it has one scale."""
        raise self._lacks("axis", "quantized")

    @property
    def shards(self) -> list[Chunk]:
        """Of a tensor made of chunks: the `(offsets, tensor)` pairs that are at hand."""
        raise self._lacks("shards", "sharded")

    @property
    def components(self) -> dict[str, Tensor]:
        """Of a sparse tensor: its values and indices, under torch's names."""
        raise self._lacks("components", "sparse")

    @property
    def values(self) -> Tensor:
        """Of a sparse tensor."""
        return self._component("values")

    @property
    def indices(self) -> Tensor:
        """Of a sparse COO tensor."""
        return self._component("indices")

    @property
    def crow_indices(self) -> Tensor:
        """Of a sparse CSR or BSR tensor."""
        return self._component("crow_indices")

    @property
    def col_indices(self) -> Tensor:
        """Of a sparse CSR or BSR tensor."""
        return self._component("col_indices")

    @property
    def ccol_indices(self) -> Tensor:
        """Of a sparse CSC or BSC tensor."""
        return self._component("ccol_indices")

    @property
    def row_indices(self) -> Tensor:
        """Of a sparse CSC or BSC tensor."""
        return self._component("row_indices")

    def _component(self, name: str) -> Tensor:
        if name not in getattr(self, "components", ()):
            raise AttributeError(f"a {self.layout} tensor has no {name}")
        return self.components[name]

    def _lacks(self, name: str, kind: str) -> AttributeError:
        return AttributeError(f"only a {kind} tensor has {name}")

    @in_default_float_mode
    def numpy(self, dtype: object = None, *, accept: str | Iterable[str] | None = None) -> Array:
        """The values as a new C-contiguous array. Quantized and packed types give integers.

        The checksum of its storage is checked. For a view, that reads all of the storage once.
        With a `dtype`, they are cast block by block, and rounded as torch rounds them. A value
        that the type cannot hold is an error; for a floating type, `accept="overflow"` allows it.
        """
        if dtype is None:
            return self._fetch(whole(self.shape))
        from ptfile.tensors.filling import cast_array

        return cast_array(self, dtype, accept)

    @in_default_float_mode
    def torch(self) -> Any:
        """A torch tensor of the same kind, on new memory of the host and in C order."""
        from ptfile.tensors.torch_tensors import read_as_torch

        try:
            return read_as_torch(self)
        except Error as error:
            raise self._blame(error) from None

    def to_dense(self) -> Array:
        """The values of a sparse tensor as an array; of any other, the same as `numpy()`."""
        return self.numpy()

    def to_scipy(self) -> Any:
        """A sparse tensor as a SciPy sparse array."""
        raise self._blame(UsageError("to_scipy() is for sparse tensors; use numpy()"))

    def dequantize(self) -> Array:
        """The values of a quantized tensor, as float32."""
        raise self._blame(UsageError("dequantize() is for quantized tensors; use numpy()"))

    def __getitem__(self, index: Any) -> Any:
        from ptfile.tensors.indexing import split_index

        box, rest = split_index(index, self.shape)
        return self._fetch(box)[rest]

    @in_default_float_mode
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise UsageError("a tensor in a file cannot become an array without a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        notes = [note for note in (self.layout, self.device) if note not in ("strided", "cpu")]
        return f"<Tensor {' '.join([f'{self.dtype}{list(self.shape)}', *notes])}>"

    @in_default_float_mode
    def _fetch(self, box: Box) -> Array:
        from ptfile.sources.reader import Reader

        try:
            reader = Reader(None)
            values = self._array(box, reader)
            if box == whole(self.shape):
                self._finish_checks(reader)
            return values
        except Error as error:
            raise self._blame(error) from None

    def _finish_checks(self, reader: Reader) -> None:
        """Complete each checksum that covers what was read, though it may cover much more."""
        reader.finish_all()
        for source in {record.source for record in self._records(opened_only=True)}:
            source.finish_check()

    def _blame(self, error: Error) -> Error:
        record = next(self._records(opened_only=True), None)
        return error._at(file=record.source.name if record else "", tensor=self._name)

    def _mark(self, error: Error) -> Error:
        """`load` names tensors only if it must, so one gets a stand-in that it then resolves."""
        return error._at(tensor=self._name or f"\0{id(self)}")

    # The hooks.

    def _read(self, box: Box, reader: Reader) -> Array:
        """The values in `box`: a native, C-contiguous array that the caller may change.

        A type that NumPy lacks may come as raw bytes, which the kernels take beside its `DType`.
        """
        raise NotImplementedError

    def _parts(self) -> Sequence[Tensor]:
        """The tensors that this one is made of."""
        return ()

    def _array(self, box: Box, reader: Reader) -> Array:
        """The values in `box`, always in the NumPy or ml_dtypes type that a caller expects."""
        from ptfile.kernels.arrays import as_numpy

        return as_numpy(self._read(box, reader), self.dtype)

    def _borrow(self, box: Box, reader: Reader) -> Array:
        """The values in `box`, for a caller that will not change them, which may spare a copy."""
        return self._read(box, reader)

    def _read_cast(self, box: Box, reader: Reader, dtype: DType) -> Cast | None:
        """What `cast` would make of the values in `box`, if it can round them as it decodes them."""
        return None

    def _row_step(self) -> RowStep | None:
        """How to compute many such tensors at once, if its elements are its parts' one by one."""
        return None

    def _stored_at(self, box: Box) -> tuple[Record, int] | None:
        """The record and byte at which the box lies as it is: little-endian and in C order."""
        return None

    def _stored_bytes(self) -> int:
        """Its size in the file, which differs from `nbytes` if it has an `encoding`."""
        return self.nbytes

    def _cost(self) -> Cost:
        """The working memory that reading an element takes, which sets the size of its boxes."""
        return Cost(max([self.dtype.itemsize, *(p._cost().item_bytes for p in self._parts())]))

    def _storage_orders(self) -> list[StorageOrder]:
        """The order in which each region of it is stored.

        The regions tile a tensor that has no fault. A wrong order costs time, and never wrong data.
        """
        parts = self._parts()
        if parts and parts[0].shape == self.shape:
            return parts[0]._storage_orders()
        return [c_order(self.shape)]

    def _wants_boxes_in_order(self) -> bool:
        """Whether a pass must read its boxes one after another.

        It must if a box may evict from the `PassCache` what the box before it still needs, or
        restart a stream that `_records` does not show before it is opened.
        """
        return any(part._wants_boxes_in_order() for part in self._parts())

    def _is_remote(self) -> bool:
        """Whether reading it waits on a network."""
        return any(part._is_remote() for part in self._parts())

    def _records(self, *, opened_only: bool = False) -> Iterator[Record]:
        """The records that hold its bytes. With `opened_only`, finding them reads nothing."""
        for part in self._parts():
            yield from part._records(opened_only=opened_only)

    def _identity(self) -> object:
        """A key that is equal only for tensors that are the same data, seen in the same way."""
        return id(self)

    def _parameters(self) -> object:
        """All that its values depend on, besides its kind, dtype, shape and parts."""
        return None

    def _checksum(self) -> object:
        """A key that is equal for copies of one tensor in different files.

        It is None where finding one would take reading the values.
        """
        return None

    def _fault(self) -> Error | None:
        """Why its values cannot be read, as far as is known without reading."""
        return next(filter(None, (part._fault() for part in self._parts())), None)

    def _validate(self, reader: Reader) -> None:
        """Check whatever can only be checked by reading, checksums aside."""

    def _damage(self) -> Error | None:
        """The error that shows it to be damaged, as far as is known without reading.

        That is its `_fault`, unless it is sound but not all here: a meta tensor, or a rank's shard.
        """
        fault = self._fault()
        return fault if isinstance(fault, CorruptError) else None

    def _check_size(self, count: int) -> None:
        """Refuse to fill in `count` elements from far fewer stored ones."""

    def _dense(self) -> Tensor:
        """The tensor of plain values that this one stands for."""
        return self

    def _raw(self) -> Tensor:
        """The tensor whose elements are this one's stored bytes."""
        return self

    def _with_values(self, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """The same kind of tensor, with `compute` applied to the part that holds its values."""
        return compute(self)

    def _place(self) -> MemoryPosition | None:
        """Where it lies in the memory that it is a view of, so that views can share a storage.

        It is None if the tensor can share a storage with its equals alone.
        """
        return None

    def _flat_from_start(self, length: int) -> Tensor:
        """A flat tensor of `length` elements of the same memory, from its own first element on.

        A kind that has a `_place` must have this too.
        """
        raise NotImplementedError

    def _copy(self) -> Self:
        """A second object on the same data, which can be given another `_name` or `_form`."""
        import copy

        return copy.copy(self)


class Unreadable(Tensor):
    """A shape without data: a meta tensor, or one that is damaged."""

    __slots__ = ("error", "strides")

    def __init__(self, dtype: DType, shape: Shape, error: Error, device: str = "cpu") -> None:
        super().__init__(dtype, shape, device)
        self.error, self.strides = error, None

    def _read(self, box: Box, reader: Reader) -> Array:
        raise self._fault()

    def _fault(self) -> Error:
        return self.error._again()

    def _damage(self) -> Error | None:
        is_sound_shard = self._form.original is not None
        return super()._damage() if is_sound_shard else self._fault()


class Unread(Unreadable):
    """Stands, without a name, for data that is no array and that a reader passes over.

    `load` leaves it as it is. A check that must cover everything fails on it.
    """

    __slots__ = ()
    _is_compound = True  # and so no edit takes it for values that it could compute


class MetaTensor(Unreadable):
    __slots__ = ()
    _is_meta = True

    def __init__(self, dtype: DType, shape: Shape, strides: Shape) -> None:
        problem = "it was saved on the meta device, so the file holds its shape but no data"
        super().__init__(dtype, shape, UnsupportedError(problem), "meta")
        self.strides = strides

    def _damage(self) -> None:
        return None

    def _with_values(self, compute: Callable[[Tensor], Tensor]) -> Tensor:
        result = compute(self)
        strides = self.strides if result.dtype is not self.dtype else None
        return MetaTensor(result.dtype, result.shape, strides or c_strides(result.shape))


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


@lru_cache
def c_order(shape: Shape) -> StorageOrder:
    return StorageOrder(whole(shape), tuple(a for a, n in enumerate(shape) if n > 1))


def box_shape(box: Box) -> Shape:
    return tuple(map(len, box))


def shifted(box: Box, offsets: Shape) -> Box:
    return tuple([range(a.start + by, a.stop + by) for a, by in zip(box, offsets, strict=True)])


def box_slices(box: Box) -> tuple[Any, ...]:
    """An index that takes the box out of an array, and gives an array even for a scalar."""
    return (*(slice(axis.start, axis.stop, axis.step) for axis in box), ...)


def c_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def checked_index(value: Any, what: str) -> int:
    if not isinstance(value, int) or not 0 <= value < 1 << 59:
        raise CorruptError(f"a tensor's {what} is negative, too large or not an integer")
    return int(value)


def checked_indexes(values: Any, what: str) -> Shape:
    if not isinstance(values, tuple | list) or len(values) > MOST_AXES:
        raise CorruptError(f"a tensor's {what} is not a list of at most {MOST_AXES} numbers")
    for value in values:
        if type(value) is not int or not 0 <= value < 1 << 59:
            return tuple([checked_index(value, what) for value in values])
    return tuple(values)


def checked_shape(values: Any) -> Shape:
    shape = checked_indexes(values, "shape")
    if prod(filter(None, shape)) >> 59:
        raise CorruptError(f"the shape {list(shape)} has more elements than any array can")
    return shape


def extent(shape: Shape, strides: Shape) -> int:
    """How many elements lie from a view's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum([(length - 1) * stride for length, stride in zip(shape, strides, strict=True)])


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    expected = 1
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        if length != 1 and stride != expected:
            return 0 in shape
        expected *= length
    return True


def check_view(shape: Shape, strides: Shape, offset: int, capacity: int) -> None:
    if len(shape) != len(strides):
        raise CorruptError(f"it has {len(shape)} axes but {len(strides)} strides")
    reach = extent(shape, strides)
    if reach and offset + reach > capacity:
        raise CorruptError(
            f"the view lies outside its storage: shape {list(shape)}, strides {list(strides)} and "
            f"offset {offset} need {offset + reach} elements, and the storage has {capacity}"
        )
