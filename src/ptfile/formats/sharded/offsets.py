"""The marks of DCP's Hugging Face writer: where each tensor of a rank's file lies in the whole."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ptfile.errors import CorruptError
from ptfile.formats.contract import Contents
from ptfile.pickling.machine import MALFORMED
from ptfile.tensors.base import Chunk, Shape, Tensor, checked_indexes, checked_shape
from ptfile.tensors.chunked import ChunkedTensor

MARK = "DCP_SHARDING_INFO"
_CAUTION = "one rank of a distributed run wrote it; its tensors may be shards"


def judged(contents: Contents, file: str) -> Contents:
    """A file on its own. The writer marks whole files too, but names only ranks' files so."""
    try:
        is_shard = any(map(any, _offsets(contents.metadata).values()))
    except CorruptError:
        is_shard = True
    if is_shard or re.search(r"shard-[0-9]+-model-[^/]*$", file):
        return contents._replace(cautions=[f"{file}: {_CAUTION}"], is_fragment=True)
    return _unmarked(contents)


def placed(ranks: Sequence[Contents]) -> list[Contents]:
    """Each rank, with its parts as shards of the whole. Only the parts tell the whole's shape."""
    found: dict[str, list[tuple[int, Chunk]]] = {}
    for index, rank in enumerate(ranks):
        if not isinstance(rank.tree, dict):
            return list(ranks)
        offsets = _offsets(rank.metadata)
        for name, part in rank.tree.items():
            if isinstance(part, Tensor):
                chunk = Chunk(offsets.get(name, (0,) * part.ndim), part)
                found.setdefault(name, []).append((index, chunk))
    trees = [dict(rank.tree) for rank in ranks]
    for name, parts in found.items():
        chunks = [chunk for _, chunk in parts]
        if all(part.size and not any(at) for at, part in chunks):
            continue  # whole, or replicas
        if len({n for offsets, part in chunks for n in (len(offsets), part.ndim)}) > 1:
            raise CorruptError("its shards disagree on the number of axes", tensor=name)
        ends = [[o + n for o, n in zip(at, part.shape, strict=True)] for at, part in chunks]
        shape = checked_shape([max(axis) for axis in zip(*ends, strict=True)])
        for index, chunk in parts:
            trees[index][name] = ChunkedTensor(chunk.tensor.dtype, shape, [chunk])
    return [_unmarked(rank)._replace(tree=tree) for rank, tree in zip(ranks, trees, strict=True)]


def _unmarked(contents: Contents) -> Contents:
    return contents._replace(
        metadata={k: v for k, v in contents.metadata.items() if k not in (MARK, "DCP_VERSION")},
        cautions=[caution for caution in contents.cautions if not caution.endswith(_CAUTION)],
    )


def _offsets(metadata: Mapping[str, str]) -> dict[str, Shape]:
    import json

    try:
        entries = json.loads(metadata.get(MARK, "{}")).items()
        return {name: checked_indexes(entry["saved_offsets"], "offset") for name, entry in entries}
    except (*MALFORMED, RecursionError):
        raise CorruptError(f"its {MARK} does not give each tensor's offsets") from None
