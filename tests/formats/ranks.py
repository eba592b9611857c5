"""Writes distributed checkpoints as four gloo ranks on loopback: python ranks.py FOLDER."""

import sys
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import _shard_tensor, sharding_spec
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

WORLD = 4


def whole_tensors():
    torch.manual_seed(0)
    shapes = {
        "uneven": (9, 5),
        "few": (2, 3),
        "grid": (5, 7),
        "twice": (11, 2),
        "copies": (6, 3),
        "same": (3,),
        "strided": (12, 3),
        "old": (7, 2),
    }
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def work(rank, folder):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=WORLD)
    line, grid = (
        init_device_mesh("cpu", (WORLD,)),
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")),
    )
    placed = {
        "uneven": (line, [Shard(0)]),
        "few": (line, [Shard(1)]),
        "grid": (grid, [Shard(1), Shard(0)]),
        "twice": (grid, [Shard(0), Shard(0)]),
        "copies": (grid, [Replicate(), Shard(0)]),
    }
    state = whole_tensors()
    state |= {name: distribute_tensor(state[name], *how) for name, how in placed.items()}
    layer = torch.nn.Linear(3, 12, bias=False)
    layer.weight.data = state["strided"]
    fully_shard(parallelize_module(layer, grid["tp"], ColwiseParallel()), mesh=grid["dp"])
    state["strided"] = layer.state_dict()["weight"]
    spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{r}/cpu" for r in range(WORLD)])
    state["old"] = _shard_tensor(state["old"], spec)
    tree = {"model": state, "trainer": {"step": 7, "groups": [{"lr": 0.5}, {"lr": 0.25}]}}
    torch.save(tree, f"{folder}/rank_{rank}.pt")
    torch.save(DTensor.from_local(torch.ones(2), line, [Partial()]), f"{folder}/partial_{rank}.pt")
    variants = {
        "dcp": {},
        "dcp_zstd": {"_extensions": [ZStandard()]},
        "dcp_safetensors": {"serialization_format": SerializationFormat.SAFETENSORS},
    }
    for name, options in variants.items():
        dcp.save(tree, storage_writer=dcp.FileSystemWriter(f"{folder}/{name}", **options))
    dcp.save(tree, checkpoint_id=f"{folder}/dcp_by_rank", use_collectives=False)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, (sys.argv[1],), WORLD, start_method="fork")
