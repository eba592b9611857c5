"""A distributed checkpoint of many ranks, written by torch's own writer in one process."""

import torch
from torch.distributed.checkpoint import FileSystemWriter, SavePlan
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType


class _ChunkPlanner:
    """Gives each rank of a distributed checkpoint an equal share of every tensor along an axis."""

    def __init__(self, model, ranks, axis):
        self.model, self.ranks, self.axis = model, ranks, axis

    def plan_rank(self, rank):
        items = []
        for name, tensor in self.model.items():
            sizes = tensor.chunk(self.ranks, self.axis)[rank].shape
            offsets = torch.Size(rank * n * (axis == self.axis) for axis, n in enumerate(sizes))
            chunk = ChunkStorageMetadata(offsets, sizes)
            data = TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape)
            index = MetadataIndex(name, offsets)
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def resolve_data(self, item):
        chunk, axis = item.tensor_data.chunk, self.axis
        return (
            self.model[item.index.fqn].narrow(axis, chunk.offsets[axis], chunk.sizes[axis]).clone()
        )


def save_as_ranks(model, folder, ranks, axis=0):
    """Have torch's own writer save a distributed checkpoint of many ranks, in one process."""
    planner, writer = _ChunkPlanner(model, ranks, axis), FileSystemWriter(folder, sync_files=False)
    writer.set_up_storage_writer(is_coordinator=True)
    plans = [writer.prepare_local_plan(planner.plan_rank(rank)) for rank in range(ranks)]
    plans, metadata = create_default_global_save_plan(plans)
    written = [
        writer.write_data(plan, planner).wait() for plan in writer.prepare_global_plan(plans)
    ]
    writer.finish(metadata, written)
