"""`Tensor`: what every kind of tensor offers, built on the kind's `_read`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from ptfile.dtypes import DType
from ptfile.errors import CorruptError, Error, UnsupportedError, UsageError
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


class Form(NamedTuple):
    """What the tensor was to the program that saved it, so that it can be written back as that."""

    role: str = TENSOR
    subclass: Any = None
    state: Any = None
    original: Any = None  # an Opaque to write in its place, or an array's pickled dtype


PLAIN = Form()


class Tensor:
    """A tensor in a checkpoint. Its data is read when asked for, and is not kept."""

    __slots__ = ("__weakref__", "_form", "_name", "device", "dtype", "requires_grad", "shape")
    layout = "strided"
    # These three belong to a tensor that is one view of one storage.
    strides: Shape | None = None
    offset: int | None = None
    storage: Record | None = None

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
        return (self.size * self.dtype._bits + 7) // 8

    @property
    def attributes(self) -> dict[str, Any]:
        """Whatever was hung on the tensor when it was saved."""
        holders = attribute_dicts(self._form.state)
        if len(holders) == 1:
            return holders[0]
        return {name: value for holder in holders for name, value in holder.items()}

    def numpy(self) -> Array:
        """The values as a new C-contiguous array. Quantized and packed types give integers."""
        return self._fetch(whole(self.shape))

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

    def _fetch(self, box: Box) -> Array:
        from ptfile.sources.reader import Reader

        try:
            return self._read(box, Reader(None))
        except Error as error:
            raise self._blame(error) from None

    def _blame(self, error: Error) -> Error:
        record = next(self._records(opened_only=True), None)
        return error._at(file=record.source.name if record else "", tensor=self._name)

    def _read(self, box: Box, reader: Reader) -> Array:
        """The values in `box`: a native, C-contiguous array that the caller may change."""
        raise NotImplementedError

    def _parts(self) -> Sequence[Tensor]:
        """The tensors that this one is made of."""
        return ()

    def _records(self, *, opened_only: bool = False) -> Iterator[Record]:
        """The records behind it. With `opened_only`, finding them reads nothing."""
        for part in self._parts():
            yield from part._records(opened_only=opened_only)

    def _identity(self) -> object:
        """Equal for tensors that are the same data seen in the same way."""
        return id(self)

    def _fault(self) -> Error | None:
        """Why its values cannot be read, as far as is known without reading."""
        return next(filter(None, (part._fault() for part in self._parts())), None)

    def _validate(self, reader: Reader) -> None:
        """Check whatever can only be checked by reading, checksums aside."""

    def _reads_across(self) -> bool:
        """Whether reading in C order jumps about in the file, so that larger blocks pay."""
        return any(part._reads_across() for part in self._parts())

    def _copy(self) -> Self:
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


class MetaTensor(Unreadable):
    __slots__ = ()

    def __init__(self, dtype: DType, shape: Shape, strides: Shape) -> None:
        problem = "it was saved on the meta device, so the file holds its shape but no data"
        super().__init__(dtype, shape, UnsupportedError(problem), "meta")
        self.strides = strides


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def box_shape(box: Box) -> Shape:
    return tuple(map(len, box))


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
    return tuple([checked_index(value, what) for value in values])


def checked_shape(values: Any) -> Shape:
    shape = checked_indexes(values, "shape")
    if prod(filter(None, shape)) >> 59:
        raise CorruptError(f"the shape {list(shape)} has more elements than any array can")
    return shape
