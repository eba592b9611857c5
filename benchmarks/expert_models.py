"""Models with as many tensors and shards as the largest mixtures of experts, but tiny tensors."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

SHAPE, SHARD, RANK = (32, 64), 625, 4


def expert_names(count):
    parts = ("gate_proj", "up_proj", "down_proj")
    return [
        f"model.layers.{i // 1152}.mlp.experts.{i // 3 % 384}.{parts[i % 3]}.weight"
        for i in range(count)
    ]


def write_shards(folder, names, seed):
    folder.mkdir(parents=True)
    random, weight_map = np.random.default_rng(seed), {}
    starts = range(0, len(names), SHARD)
    for number, start in enumerate(starts, 1):
        file, held = f"model-{number:05}-of-{len(starts):05}.safetensors", names[start:][:SHARD]
        values = random.standard_normal((len(held), *SHAPE), np.float32).astype(ml_dtypes.bfloat16)
        save_file(dict(zip(held, values, strict=True)), folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(held, file)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps({"dtype": "bfloat16"}))


def write_adapter(folder, names):
    folder.mkdir()
    random, factors = np.random.default_rng(0), {}
    for name in names:
        layer = "base_model.model." + name.removesuffix("weight")
        factors[f"{layer}lora_A.weight"] = random.standard_normal((RANK, SHAPE[1]), np.float32)
        factors[f"{layer}lora_B.weight"] = random.standard_normal((SHAPE[0], RANK), np.float32)
    save_file(factors, folder / "adapter_model.safetensors")
    targets = r".*\.experts\.0\..*"
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def write_models(folder, count=100_000):
    """Write a base in 160 shards, a tuning of it, the base under other names, and an adapter."""
    names = expert_names(count)
    write_shards(folder / "base", names, seed=0)
    write_shards(folder / "tuned", names, seed=1)
    write_shards(folder / "renamed", [name.replace(".mlp.", ".moe.") for name in names], seed=0)
    write_adapter(folder / "adapter", [name for name in names if ".experts.0." in name])
