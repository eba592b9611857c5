"""`dequantize`: the lazy float32 tensor that a quantizer's codes and scales stand for.

One formula serves every scheme, and its arguments are lazy tensors too, so layouts compose.
`unpack`, `reinterpret` and `transpose` are in `codes`, and `reshaped` is in `structural`.

    FP8 in blocks   dequantize(weight, scale, (128, 128))
    Packed int4     dequantize(unpack(packed, 4, columns), scale, (1, 128), zero=8)
    GPTQ            dequantize(transpose(unpack(qweight, 4, axis=0)), transpose(scales), (1, 128),
                               zero=transpose(unpack(qzeros, 4)), groups=g_idx)
    MXFP4           dequantize(unpack(packed, 4), reinterpret(scale, e8m0), (1, 32), table=E2M1)
    NVFP4           dequantize(unpack(packed, 4), dequantize(scale, divisor=global_scale), (1, 16),
                               table=E2M1)
    NF4, nested     absmax = dequantize(absmax, nested_absmax, (256,), table=nested_map, bias=offset)
                    codes = unpack(reshaped(weight, (weight.size,)), 4, order="high first")
                    reshaped(dequantize(codes, absmax, (64,), table=quant_map), shape)
    Two products    dequantize(dequantize(weight, scb, (1, None)), 1 / 127)

Give the finished tensor to `with_encoding`, so that listings name its scheme.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ptfile.dtypes import FLOAT32, UINT8, DType
from ptfile.errors import CorruptError
from ptfile.tensors.base import Array, Box, Cast, Cost, Shape, Tensor, box_shape, box_slices, whole
from ptfile.tensors.codes import UnpackedCodes
from ptfile.tensors.computed import Computed
from ptfile.tensors.structural import reshaped

if TYPE_CHECKING:
    from ptfile.kernels.codes import Groups
    from ptfile.sources.reader import Reader

Term: TypeAlias = Tensor | float | None
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
KEPT_TERM = 1 << 19  # elements; a pass reads a term of up to this many only once


def dequantize(
    codes: Tensor,
    scale: Tensor | float = 1.0,
    block: Sequence[int | None] | None = None,
    *,
    zero: Term = None,
    bias: Term = None,
    divisor: Term = None,
    table: Tensor | Sequence[float] | None = None,
    groups: Tensor | None = None,
) -> Tensor:
    """Make the tensor `((table[code] - zero) * scale + bias) / divisor`, of the codes' shape.

    Each operand becomes float32, and each step is rounded to it. A step whose operand is None is
    left out. Nothing is read here, and parts that do not fit together raise `CorruptError`.

    `codes` has any real type, such as int8 or FP8. With a `table` they are uint8, and the table
    has an entry for every code: 16 for unpacked codes of 4 bits, and 256 for stored bytes.

    `block` gives the size, on the last axes, of the block of codes that share a scale. None
    stands for a whole axis, leading axes that it leaves out have blocks of 1, and the last block
    of an axis may be short. So `(1, None)` is a scale for each row. Without a `block`, there is
    one scale in all.

    `scale`, `zero` and `bias` are each a number, a tensor of one element, or a tensor with an
    element for each block, which may leave out axes of length 1. `divisor` is a number or a tensor
    of one element. Their types count: `reinterpret` a scale that is stored as plain bytes.

    `groups` gives the block of each index of the last axis, as GPTQ's `g_idx` does. If all its
    entries are -1, the blocks are in order. Any other entry out of range is an error when it is read.
    """
    for part in (codes, scale, zero, bias, divisor, table, groups):
        if isinstance(part, Tensor) and (part.dtype.kind not in "fiu" or part.layout != "strided"):
            raise CorruptError(f"one of its parts is {part!r}, which holds no plain numbers")
    sizes = _complete_block(block, codes.shape)
    grid = tuple(-(-length // size) for length, size in zip(codes.shape, sizes, strict=True))
    terms = _Terms(
        _fit(scale, "scales", grid),
        _fit(zero, "zero points", grid),
        _fit(bias, "biases", grid),
        _fit(divisor, "divisors", (1,) * codes.ndim),
    )
    if groups is not None and (groups.shape != codes.shape[-1:] or groups.dtype.kind == "f"):
        found = f"{groups.dtype}{list(groups.shape)}"
        raise CorruptError(f"its group index, {found}, does not fit the shape {list(codes.shape)}")
    if table is not None:
        table = table if isinstance(table, Tensor) else tuple(table)
        _check_table(table, codes)
    if not codes.ndim:
        as_vector = dequantize(reshaped(codes, (1,)), **terms._asdict(), table=table)
        return reshaped(as_vector, ())
    return ScaledCodes(codes, sizes, terms, table, groups)


def with_encoding(tensor: Tensor, encoding: str) -> Tensor:
    """Give a decoded tensor its `encoding`, such as "NF4", and the stored size of all its parts."""
    return DecodedTensor(tensor, encoding)


class _Terms(NamedTuple):
    scale: Term
    zero: Term
    bias: Term
    divisor: Term


def _complete_block(block: Sequence[int | None] | None, shape: Shape) -> Shape:
    """Give a block's size on every axis, at least 1 and at most the axis's length."""
    given = [None] * len(shape) if block is None else [*[1] * (len(shape) - len(block)), *block]
    if len(given) > len(shape) or any(
        n is not None and (type(n) is not int or n < 1) for n in given
    ):
        raise CorruptError(f"blocks of {given!r:.60} do not fit the shape {list(shape)}")
    return tuple(max(min(n or length, length), 1) for n, length in zip(given, shape, strict=True))


def _fit(term: Term, what: str, grid: Shape) -> Term:
    """Give a term the shape of the grid of blocks, or all ones if it has one element."""
    if not isinstance(term, Tensor):
        return None if term is None else float(term)
    if term.shape == grid:
        return term
    if term.size == 1:
        return reshaped(term, (1,) * len(grid))
    if term.ndim == len(grid) or [n for n in term.shape if n != 1] != [n for n in grid if n != 1]:
        problem = f"its {what} have the shape {list(term.shape)}"
        raise CorruptError(f"{problem}, and its blocks need {list(grid)}")
    return reshaped(term, grid)


def _check_table(table: Tensor | tuple[float, ...], codes: Tensor) -> None:
    bits = codes.packing.bits if isinstance(codes, UnpackedCodes) else 8
    shape = table.shape if isinstance(table, Tensor) else (len(table),)
    if codes.dtype is not UINT8:
        raise CorruptError(f"its codes are {codes.dtype}, and a table needs uint8")
    if shape != (2**bits,):
        raise CorruptError(f"its table has the shape {list(shape)}, for codes of {bits} bits")


class _SmallParts(NamedTuple):
    """What every box needs, as arrays."""

    table: Array | None
    groups: Array | None  # None if the blocks are in order
    terms: list[Array | None]  # the scale, zero and bias, whole if they are small


class ScaledCodes(Computed):
    """What `dequantize` makes, once it has checked the parts. The inner tensor has the codes."""

    __slots__ = ("_block", "_groups", "_table", "_terms")

    def __init__(
        self,
        codes: Tensor,
        block: Shape,
        terms: _Terms,
        table: Tensor | tuple[float, ...] | None,
        groups: Tensor | None,
    ) -> None:
        super().__init__(codes, FLOAT32, codes.shape)
        self._block, self._terms, self._table, self._groups = block, terms, table, groups

    def _operands(self) -> tuple[object, ...]:
        return (*self._terms, self._table, self._groups)

    def _parts(self) -> Sequence[Tensor]:
        return [self.inner, *(part for part in self._operands() if isinstance(part, Tensor))]

    def _parameters(self) -> object:
        # As text, since 0.0 equals -0.0.
        return self._block, *("" if isinstance(o, Tensor) else repr(o) for o in self._operands())

    def _identity(self) -> object:
        return ScaledCodes, self._parameters(), *(part._identity() for part in self._parts())

    def _validate(self, reader: Reader) -> None:
        self._read_groups(reader)

    def _cost(self) -> Cost:
        return Cost(super()._cost().item_bytes, casts_in_runs=self._terms.divisor is None)

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        values = self._scale(box, reader, FLOAT32)[0]
        if (divisor := _read_whole(self._terms.divisor, reader)) is not None:
            with np.errstate(all="ignore"):
                values /= divisor.reshape(())
        return values

    def _read_cast(self, box: Box, reader: Reader, dtype: DType) -> Cast | None:
        is_fused = self._terms.divisor is None and dtype.kind == "f" and dtype.itemsize <= 4
        return self._scale(box, reader, dtype) if is_fused else None

    def _scale(self, box: Box, reader: Reader, dtype: DType) -> Cast:
        """Compute all but the division for a box, and cast it."""
        from ptfile.kernels.arrays import new_array
        from ptfile.kernels.codes import Scaling, scale_codes

        shape = box_shape(box)
        if 0 in shape:
            return new_array(shape, dtype), 0, 0
        codes = self.inner._borrow(box, reader).reshape(-1, shape[-1])
        read_small = partial(self._read_small_parts, reader)
        small = read_small() if reader.kept is None else reader.kept.get(self, 0, read_small)
        blocks, groups = self._locate_blocks(box, small.groups)
        scale, zero, bias = (
            _read_term(term, kept, blocks, reader)
            for term, kept in zip(self._terms[:3], small.terms, strict=True)
        )
        assert scale is not None
        values, overflows, underflows = scale_codes(
            codes, self.inner.dtype, small.table, Scaling(scale, zero, bias), groups, dtype
        )
        return values.reshape(shape), overflows, underflows

    def _read_small_parts(self, reader: Reader) -> _SmallParts:
        most = 1 if reader.kept is None else KEPT_TERM
        terms = [
            None if isinstance(term, Tensor) and term.size > most else _read_whole(term, reader)
            for term in self._terms[:3]
        ]
        return _SmallParts(_read_whole(self._table, reader), self._read_groups(reader), terms)

    def _read_groups(self, reader: Reader) -> Array | None:
        """Read and check the group index. Return None if the blocks are in order."""
        if self._groups is None or not self.size:
            return None
        import numpy as np

        groups, width = self._groups._array(whole(self._groups.shape), reader), self._block[-1]
        least, most, count = int(groups.min()), int(groups.max()), -(-len(groups) // width)
        if least == most == -1 or np.array_equal(groups, np.arange(len(groups)) // width):
            return None
        if least < 0 or most >= count:
            found = least if least < 0 else most
            raise CorruptError(f"its group index holds {found}, and it has {count} groups")
        return groups.astype(np.intp)

    def _locate_blocks(self, box: Box, index: Array | None) -> tuple[Box, Groups]:
        """Find the box of the blocks that a box touches, and which of them each code is in."""
        import numpy as np

        from ptfile.kernels.codes import Groups

        blocks, rows = [], np.zeros(1, np.intp)
        for wanted, size in zip(box[:-1], self._block, strict=False):
            span, places = _blocks_along(wanted, size)
            blocks.append(span)
            rows = (rows[:, None] * len(span) + places).reshape(-1)
        wanted, size = box[-1], self._block[-1]
        if index is not None:
            columns = index[wanted.start : wanted.stop : wanted.step]
            span = range(int(columns.min()), int(columns.max()) + 1)
            return (*blocks, span), Groups(rows, columns - span.start)
        if wanted.step > 1:
            span, columns = _blocks_along(wanted, size)
            return (*blocks, span), Groups(rows, columns)
        span = range(wanted[0] // size, wanted[-1] // size + 1)
        return (*blocks, span), Groups(rows, None, size, wanted[0] % size)


def _blocks_along(wanted: range, size: int) -> tuple[range, Array]:
    """Find the blocks that some indexes of an axis touch, and each index's place among them."""
    import numpy as np

    first, stop = wanted[0] // size, wanted[-1] // size + 1
    if wanted.step % size == 0:
        return range(first, stop, wanted.step // size), np.arange(len(wanted))
    return range(first, stop), np.arange(wanted[0], wanted[-1] + 1, wanted.step) // size - first


def _read_whole(operand: Term | tuple[float, ...], reader: Reader) -> Array | None:
    import numpy as np

    from ptfile.kernels.codes import to_float32

    if isinstance(operand, Tensor):
        return to_float32(operand._borrow(whole(operand.shape), reader), operand.dtype)
    with np.errstate(all="ignore"):
        return None if operand is None else np.array(operand, np.float32)


def _read_term(term: Term, kept: Array | None, blocks: Box, reader: Reader) -> Array | None:
    """Read a term's value for each of some blocks, as a float32 matrix."""
    import numpy as np

    from ptfile.kernels.codes import to_float32

    shape = (prod(map(len, blocks[:-1])), len(blocks[-1]))
    if kept is not None:
        if kept.size == 1:
            return np.full(shape, kept.reshape(()))
        return np.ascontiguousarray(kept[box_slices(blocks)]).reshape(shape)
    if isinstance(term, Tensor):
        return to_float32(term._borrow(blocks, reader), term.dtype).reshape(shape)
    return None


class DecodedTensor(Computed):
    """The inner tensor's values, under the name of the encoding in which its parts store them."""

    __slots__ = ("encoding",)
    encoding: str

    def __init__(self, inner: Tensor, encoding: str) -> None:
        super().__init__(inner, inner.dtype, inner.shape)
        self.encoding = encoding

    def _read(self, box: Box, reader: Reader) -> Array:
        return self.inner._read(box, reader)

    def _read_cast(self, box: Box, reader: Reader, dtype: DType) -> Cast | None:
        return self.inner._read_cast(box, reader, dtype)

    def _cost(self) -> Cost:
        return self.inner._cost()

    def _parameters(self) -> None:
        return None

    def _stored_bytes(self) -> int:
        return sum(part._stored_bytes() for part in _stored_parts(self.inner))

    def _validate(self, reader: Reader) -> None:
        pending = [self.inner]
        for part in pending:
            part._validate(reader)
            pending += part._parts() if isinstance(part, Computed) else ()


def _stored_parts(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.encoding or not isinstance(tensor, Computed):
        yield tensor
    else:
        for part in tensor._parts():
            yield from _stored_parts(part)
