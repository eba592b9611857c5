"""DTensor and ShardedTensor: one rank's local data, given its place in the whole tensor.

A rank's shard or a chunk must be a dense tensor, so a wrapper subclass around one is taken off.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import accumulate, product
from math import prod
from typing import Any

from ptfile.dtypes import DType
from ptfile.errors import CorruptError, Error, UnsupportedError
from ptfile.pickling.machine import MALFORMED, OPCODE_COST, Machine
from ptfile.pickling.opaque import Opaque, name_of
from ptfile.rebuild.values import WrapperSubclass, torch_value_text
from ptfile.tensors.base import (
    Chunk,
    Form,
    Shape,
    Tensor,
    Unreadable,
    checked_index,
    checked_indexes,
)
from ptfile.tensors.chunked import ChunkedTensor
from ptfile.tensors.strided import StridedTensor
from ptfile.text import shorten
from ptfile.wording import option

CHUNK_COST = 40 * OPCODE_COST
DEEPEST = 8
# These hold the master weight as `_tensor`. Their scales serve only to cast it for a product.
_FLOAT8_TRAINING = "torchao.float8.fsdp_utils."


def _assemble(
    find_chunks: Callable[[Machine, WrapperSubclass, Shape], list[Chunk]],
    machine: Machine,
    wrapper: WrapperSubclass,
    dtype: DType,
    shape: Shape,
) -> Tensor:
    tensor: Tensor
    try:
        tensor = ChunkedTensor(dtype, shape, find_chunks(machine, wrapper, shape))
    except (UnsupportedError, CorruptError) as error:
        tensor = Unreadable(dtype, shape, error)
    except Error:
        raise
    except MALFORMED:
        problem = f"it is a shard of a {wrapper.class_} in a form that ptfile cannot place"
        tensor = Unreadable(dtype, shape, UnsupportedError(problem))
    # While the tensor is not whole, its local data stays reachable as attributes.
    state = wrapper.state_ if tensor._fault() else None
    tensor._form = Form(state=state, original=wrapper)
    tensor.device = torch_value_text(wrapper._base_[2][6]) or "cpu"
    tensor.requires_grad = wrapper._base_[2][7] is True
    return tensor


def _local(value: object) -> StridedTensor:
    value = unwrapped(value)
    if isinstance(value, WrapperSubclass):
        raise cannot_join(value)
    if isinstance(value, Unreadable):
        raise value._fault()
    if not isinstance(value, StridedTensor):
        raise TypeError
    return value


def _sharded_chunks(machine: Machine, wrapper: WrapperSubclass, shape: Shape) -> list[Chunk]:
    shards = wrapper.state_[0]
    machine.work.spend(CHUNK_COST * len(shards))
    return [
        Chunk(checked_indexes(shard.metadata.shard_offsets, "shard offset"), _local(shard.tensor))
        for shard in shards
    ]


def _dtensor_chunks(machine: Machine, wrapper: WrapperSubclass, shape: Shape) -> list[Chunk]:
    local, spec = _local(wrapper._local_tensor), wrapper._spec
    if spec.mesh._coordinate_on_dim is None:  # the rank is not part of the mesh
        return []
    place = checked_indexes(spec.mesh._coordinate_on_dim, "place in the mesh")
    mesh_shape = _mesh_shape(spec.mesh)
    if not len(spec.placements) == len(place) == len(mesh_shape):
        raise ValueError
    held = [[range(length)] for length in shape]  # on each axis, runs of the whole's indexes
    for mesh_axis in _sharding_order(spec, len(place)):
        placement, ranks = spec.placements[mesh_axis], mesh_shape[mesh_axis]
        kind = name_of(placement).rpartition(".")[2]
        if kind == "Replicate" or ranks == 1:
            continue
        if kind not in ("Shard", "_StridedShard"):
            raise UnsupportedError(
                f"it is a shard placed as {kind}: its value is a reduction over ranks that had "
                "not been carried out when it was saved"
            )
        pieces = checked_index(placement.split_factor if kind != "Shard" else 1, "split factor")
        runs = held[placement.dim]
        machine.work.spend(CHUNK_COST * pieces * len(runs))
        held[placement.dim] = [
            run
            for piece in range(pieces)
            for run in _nth_chunk(_nth_chunk(runs, pieces, piece), ranks, place[mesh_axis])
        ]
    expected = tuple(sum(map(len, runs)) for runs in held)
    if 0 in expected and not local.size:
        return []
    if local.shape != expected:
        sizes = f"{list(local.shape)}, where an even split gives {list(expected)}"
        raise UnsupportedError(f"its shard is {sizes}, and the file does not say where it begins")
    machine.work.spend(CHUNK_COST * prod(map(len, held)))
    starts = [zip(runs, accumulate(map(len, runs), initial=0), strict=False) for runs in held]
    return [_piece_of(local, corner) for corner in product(*starts)]


def _piece_of(local: StridedTensor, corner: tuple[tuple[range, int], ...]) -> Chunk:
    skipped = sum(start * stride for (_, start), stride in zip(corner, local.strides, strict=True))
    part = local._view(tuple(len(run) for run, _ in corner), local.strides, local.offset + skipped)
    return Chunk(tuple(run.start for run, _ in corner), part)


def _nth_chunk(runs: list[range], count: int, index: int) -> list[range]:
    """Piece `index` of `torch.chunk`, which rounds sizes up and leaves the last ones short."""
    size = -(-sum(map(len, runs)) // count)
    start, found = size * index, []
    for run in runs:
        if part := run[max(start, 0) : max(start + size, 0)]:
            found.append(part)
        start -= len(run)
    return found


def _sharding_order(spec: Any, mesh_axes: int) -> list[int]:
    """Mesh axes split a tensor from first to last, unless the spec records another order."""
    if any(name_of(placement).endswith("_StridedShard") for placement in spec.placements):
        return list(range(mesh_axes))
    entries = (getattr(spec, "shard_order", None) or ())[:mesh_axes]
    stated = [axis for entry in entries for axis in checked_indexes(entry[1], "shard order")]
    return list(dict.fromkeys([*stated, *range(mesh_axes)]))


def _mesh_shape(mesh: Any) -> Shape:
    if isinstance(getattr(mesh, "mesh", None), Tensor):
        return tuple(mesh.mesh.shape)
    layout = mesh._layout
    axes = [axis.shape for axis in layout.axes[:64]] if hasattr(layout, "axes") else layout.shape
    sizes = [n if isinstance(n, int) else prod(checked_indexes(n, "mesh")) for n in axes[:64]]
    return checked_indexes(sizes, "mesh")


DISTRIBUTED: dict[str, Callable[[Machine, WrapperSubclass, DType, Shape], Tensor]] = {
    "DTensor": partial(_assemble, _dtensor_chunks),
    "ShardedTensor": partial(_assemble, _sharded_chunks),
}


def unwrapped(value: object) -> object:
    """The tensor inside a wrapper that adds nothing to its values; else the value itself."""
    inner = value
    for _ in range(DEEPEST):
        if not isinstance(inner, WrapperSubclass):
            break
        held = inner.attributes
        if inner.class_.startswith(_FLOAT8_TRAINING):
            parts = [held.get("_tensor")]
        else:  # a float could be a scale
            parts = [v for v in held.values() if isinstance(v, Tensor | WrapperSubclass | float)]
        if len(parts) != 1 or not _is_like(parts[0], inner):
            return value
        inner = parts[0]
    return inner


def _is_like(part: object, wrapper: WrapperSubclass) -> bool:
    if not isinstance(part, Tensor | WrapperSubclass):
        return False
    shapes = (part.shape, wrapper.shape)
    are_shapes = all(isinstance(s, tuple) and all(type(n) is int for n in s) for s in shapes)
    return part.dtype is wrapper.dtype and are_shapes and part.shape == wrapper.shape


def inner_tensors(wrapper: WrapperSubclass) -> list[Tensor]:
    found, pending, seen = [], [wrapper], {id(wrapper)}
    while pending:
        for value in pending.pop().attributes.values():
            if isinstance(value, Tensor):
                found.append(value)
            elif isinstance(value, WrapperSubclass) and id(value) not in seen:
                seen.add(id(value))
                pending.append(value)
    return found


def cannot_join(wrapper: Opaque) -> UnsupportedError:
    return UnsupportedError(
        f"each of its shards is a {shorten(wrapper.class_)}, whose values only that class can work "
        f"out; leave it out with {option('exclude')}, or pick another part with {option('key')}"
    )
