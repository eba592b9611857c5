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


class RowPlanner:
    """Gives each rank an equal share of every tensor's rows, as FSDP does."""

    def __init__(self, model, ranks):
        self.model, self.ranks = model, ranks

    def plan_rank(self, rank):
        items = []
        for name, tensor in self.model.items():
            rows, columns = len(tensor) // self.ranks, tensor.shape[1]
            chunk = ChunkStorageMetadata(torch.Size([rank * rows, 0]), torch.Size([rows, columns]))
            data = TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape)
            items.append(
                WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
            )
        return SavePlan(items)

    def resolve_data(self, item):
        chunk = item.tensor_data.chunk
        return self.model[item.index.fqn].narrow(0, chunk.offsets[0], chunk.sizes[0]).clone()


def write_ranks(folder, ranks=256, tensors=60, shape=(1024, 1024)):
    model = {f"layers.{i}.weight": torch.randn(shape) for i in range(tensors)}
    planner, writer = RowPlanner(model, ranks), FileSystemWriter(folder, sync_files=False)
    writer.set_up_storage_writer(is_coordinator=True)
    plans = [writer.prepare_local_plan(planner.plan_rank(rank)) for rank in range(ranks)]
    plans, metadata = create_default_global_save_plan(plans)
    written = [
        writer.write_data(plan, planner).wait() for plan in writer.prepare_global_plan(plans)
    ]
    writer.finish(metadata, written)
