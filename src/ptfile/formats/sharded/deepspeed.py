"""DeepSpeed ZeRO folders: the float32 weights, put together from each rank's flat partitions."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from itertools import accumulate
from math import prod
from typing import Any

from ptfile.dtypes import FLOAT32
from ptfile.errors import CorruptError, UnsupportedError
from ptfile.formats.contract import Claim, Claims, Contents, ReaderContext, parent_of
from ptfile.formats.documents import malformed
from ptfile.formats.sharded.hub import missing_shard
from ptfile.pickling.opaque import Opaque
from ptfile.sources.folders import Folder
from ptfile.sources.records import Record
from ptfile.tensors.base import (
    Shape,
    Tensor,
    Unreadable,
    checked_index,
    checked_shape,
    is_contiguous,
)
from ptfile.tensors.chunked import ChunkedTensor, concatenated
from ptfile.tensors.computed import CastTensor, ReshapedTensor
from ptfile.tensors.strided import StridedTensor
from ptfile.text import quoted

_OPTIMIZER = "{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
_MODEL, _RANK_MODEL = "mp_rank_00_model_states.pt", "zero_pp_rank_{rank}_mp_rank_00_model_states.pt"
_OPTIMIZER_PATTERN = r"(^|/)(bf16_)?zero_pp_rank_\d+_mp_rank_\d+_optim_states\.pt$"
PIECE_COST = 100
Weights = Iterator[tuple[str, Tensor]]


class _Flat:
    """Tensors laid end to end, from which runs of elements are cut."""

    def __init__(self, parts: list[Any], opening: ReaderContext) -> None:
        for part in parts:
            if isinstance(part, Unreadable):
                raise part._fault()
            if not isinstance(part, StridedTensor) or not is_contiguous(part.shape, part.strides):
                raise TypeError("a partition is not a flat tensor")
        self._parts, self._starts = parts, [0, *accumulate(part.size for part in parts)]
        self._work, self.dtype, self.size = opening.work, parts[0].dtype, self._starts[-1]

    def cut(self, start: int, count: int) -> list[Tensor]:
        if start + count > self.size:
            raise CorruptError(f"the partitions hold {self.size} elements, too few for the model")
        pieces: list[Tensor] = []
        while count > 0:
            self._work.spend(PIECE_COST)
            index = bisect_right(self._starts, start) - 1
            part, length = self._parts[index], min(count, self._starts[index + 1] - start)
            pieces.append(part._view((length,), (1,), part.offset + start - self._starts[index]))
            start, count = start + length, count - length
        return pieces


def _shaped(pieces: list[Tensor], flat: _Flat, shape: Shape) -> Tensor:
    if not pieces:
        return ChunkedTensor(flat.dtype, shape, [])
    return ReshapedTensor(concatenated(pieces, 0), shape)


def claims(folder: Folder, names: list[str], opening: ReaderContext) -> Claims:
    for name in names:
        if re.search(_OPTIMIZER_PATTERN, name):
            yield Claim(parent_of(name))
        elif name == "latest" and folder.has(name) and (latest := folder.record(name)):
            step = opening.content(latest)[:200].decode("utf-8-sig", "replace").strip()
            if re.fullmatch(r"\w[\w.=+ -]*", step):
                yield Claim(step + "/")


def read(folder: Folder, opening: ReaderContext) -> Contents:
    files = list(folder.top_files())
    for name in files:
        if re.search(r"mp_rank_(?!00)\d|expert_|expp_rank", name):
            raise UnsupportedError(
                f"the run was tensor, pipeline or expert parallel ({quoted(name)}), which ZeRO's "
                "files do not describe; open the files one by one",
                file=folder.name,
            )
    is_bfloat16 = folder.has(_OPTIMIZER.format(prefix="bf16_", rank=0))
    prefix = "bf16_" if is_bfloat16 or any(name.startswith("bf16_") for name in files) else ""
    first = _OPTIMIZER.format(prefix=prefix, rank=0)
    if not any("zero_pp" in name for name in files) and not folder.has(first):
        return opening.read(_require(folder, _MODEL))  # DeepSpeed without ZeRO

    parts: list[Contents] = []

    def load(name: str) -> Any:
        parts.append(opening.read(_require(folder, name)))
        return parts[-1].tree

    with malformed("it is not a ZeRO checkpoint", _require(folder, first)):
        states = [load(first)["optimizer_state_dict"]]
        count, stage = states[0]["partition_count"], states[0].get("zero_stage", 1)
        ranks = checked_index(max(count) if isinstance(count, list) else count, "partition count")
        stage = stage[0] if isinstance(stage, Opaque) else stage
        for rank in range(1, ranks):
            states.append(load(_OPTIMIZER.format(prefix=prefix, rank=rank))["optimizer_state_dict"])
        model = load(_RANK_MODEL.format(rank=0) if stage == 3 else _MODEL)
        tree: dict[str, Any] = OrderedDict(_buffers(model))
        if stage == 3:
            has_frozen = bool(model.get("frozen_param_shapes"))
            others = [load(_RANK_MODEL.format(rank=r)) for r in range(1, ranks) if has_frozen]
            if opening.is_thorough and not has_frozen:
                for name in filter(
                    folder.has, (_RANK_MODEL.format(rank=r) for r in range(1, ranks))
                ):
                    load(name)
            tree.update(_frozen_fragments([model, *others], opening))
            tree.update(_stage_3(model, states, opening))
        else:
            trained = dict(_stages_1_and_2(model, states, opening))
            tree.update(_frozen_whole(model, {*tree, *trained}))
            tree.update(trained)
        shared = model.get("shared_params") or {}
        for alias, name in shared.items() if isinstance(shared, dict) else shared:
            if name in tree:
                tree[alias] = tree[name]
    traits = [f"DeepSpeed ZeRO stage {stage}"] if stage else []
    step = model.get("global_steps")
    return Contents("deepspeed", tree, traits=traits, step=step).including(*parts)


def _require(folder: Folder, name: str) -> Record:
    if (record := folder.record(name)) is None:
        raise missing_shard(folder, name)
    return record


def _buffers(model: Any) -> Weights:
    names = {name for name in model["buffer_names"] if isinstance(name, str)}
    for name, tensor in model["module"].items():
        if name in names:
            widen = tensor.dtype.kind == "f" and tensor.dtype is not FLOAT32
            yield name, CastTensor(tensor, FLOAT32) if widen else tensor


def _frozen_whole(model: Any, taken: set[str]) -> Weights:
    if model.get("frozen_param_shapes"):
        yield from (
            (name, model["frozen_param_fragments"][name]) for name in model["frozen_param_shapes"]
        )
        return
    # Stage 1 does not record frozen parameters, but they lie whole in the module.
    aliases = dict(model.get("shared_params") or {})
    for name, tensor in model["module"].items():
        if name not in taken and name not in aliases and isinstance(tensor, Tensor):
            yield name, tensor


def _stages_1_and_2(model: Any, states: list[Any], opening: ReaderContext) -> Weights:
    paddings = states[0].get("param_alignment_paddings") or model.get("param_alignment_paddings")
    for group, shapes in enumerate(model["param_shapes"]):
        flat = _Flat([state["single_partition_of_fp32_groups"][group] for state in states], opening)
        at = 0
        for index, (name, size) in enumerate(shapes.items()):
            shape = checked_shape(size)
            yield name, _shaped(flat.cut(at, prod(shape)), flat, shape)
            at += prod(shape) + (
                checked_index(paddings[group][index], "padding") if paddings else 0
            )
        if flat.size - at >= 2 * len(states):
            raise CorruptError(f"group {group} holds {flat.size} elements, and the model uses {at}")


def _interleaved(flats: list[_Flat], at: int, shape: Shape) -> Tensor:
    """Each rank holds an equal share, rounded up; the padding at the very end is left out."""
    count = prod(shape)
    share = -(-count // len(flats))
    pieces = [
        piece
        for rank, flat in enumerate(flats)
        for piece in flat.cut(at, max(min(share, count - rank * share), 0))
    ]
    return _shaped(pieces, flats[0], shape)


def _stage_3(model: Any, states: list[Any], opening: ReaderContext) -> Weights:
    flats, at = [_Flat(list(state["fp32_flat_groups"]), opening) for state in states], 0
    for shapes in model["param_shapes"]:
        for name, size in shapes.items():
            opening.work.spend(len(flats))
            yield name, _interleaved(flats, at, checked_shape(size))
            at += -(-prod(size) // len(flats))
    if any(flat.size != at for flat in flats):
        raise CorruptError(f"a rank holds {flats[0].size} elements, and the model uses {at}")


def _frozen_fragments(models: list[Any], opening: ReaderContext) -> Weights:
    for name, size in (models[0].get("frozen_param_shapes") or {}).items():
        flats = [_Flat([model["frozen_param_fragments"][name]], opening) for model in models]
        yield name, _interleaved(flats, 0, checked_shape(size))
