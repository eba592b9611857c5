"""Writes the inputs of the merges: folders of a base and of two tunings of it, in bfloat16."""

import json
import struct

import torch
from safetensors.torch import save_file

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 1280,
    "intermediate_size": 4032,
    "num_attention_heads": 20,
    "num_hidden_layers": 19,
    "vocab_size": 32000,
}
TUNINGS = ("first", "second")


def tune(tensor):
    """A change of a tenth of its size, so that slerp takes the arc and not the line."""
    return (tensor + 0.1 * torch.randn(tensor.shape)).bfloat16()


def write_llamas(make_model, folder):
    base = make_model()
    for name in ("base", *TUNINGS):
        model = base if name == "base" else {key: tune(tensor) for key, tensor in base.items()}
        (folder / name).mkdir(parents=True, exist_ok=True)
        save_file(model, folder / name / "model.safetensors", {"format": "pt"})
        (folder / name / "config.json").write_text(json.dumps(CONFIG))


def write_one_tensor(folder, columns=50_000, rows=1000, repeats=100):
    """Each model is one tensor of 10 GB, which repeats 100 MB."""
    base, size = torch.randn(rows, columns).bfloat16(), 2 * rows * columns * repeats
    entry = {"dtype": "BF16", "shape": [rows * repeats, columns], "data_offsets": [0, size]}
    header = json.dumps({"weight": entry}).encode().ljust(248)
    for name in ("base", *TUNINGS):
        part = base if name == "base" else tune(base)
        (folder / name).mkdir(parents=True, exist_ok=True)
        with (folder / name / "model.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            for _ in range(repeats):
                file.write(part.view(torch.int16).numpy())
