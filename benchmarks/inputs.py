"""Makes those of the benchmarks' inputs that a folder lacks, each with its format's own library."""

import shutil
from functools import partial

import expert_models
import exports
import porting
import quantized_models
import torch
import torch.distributed.checkpoint as dcp
import tuned_models

from tests.ranks import save_as_ranks


def small_llama(layers=19, dtype=torch.bfloat16):
    """Width 1280 and a vocabulary of 32,000: 1.0 GB in bfloat16 at 19 layers."""
    width, hidden, vocabulary = 1280, 4032, 32000
    shapes = {"model.embed_tokens.weight": (vocabulary, width)}
    for layer in range(layers):
        prefix = f"model.layers.{layer}."
        shapes |= {f"{prefix}self_attn.{name}_proj.weight": (width, width) for name in "qkvo"}
        shapes |= {f"{prefix}mlp.{name}_proj.weight": (hidden, width) for name in ("gate", "up")}
        shapes[f"{prefix}mlp.down_proj.weight"] = (width, hidden)
        for name in ("input", "post_attention"):
            shapes[f"{prefix}{name}_layernorm.weight"] = (width,)
    shapes |= {"model.norm.weight": (width,), "lm_head.weight": (vocabulary, width)}
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def experts(count):
    return {
        f"model.layers.{i // 768}.mlp.experts.{i // 3 % 256}.w{i % 3}.weight": torch.randn(16, 16)
        for i in range(count)
    }


def with_adapter(model, folder):
    """The model as a folder, and a PEFT adapter of rank 16 on every Linear of its layers."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 1280, "intermediate_size": 4032, "num_attention_heads": 20}
    config = LlamaConfig(num_hidden_layers=19, **sizes)
    base = LlamaForCausalLM.from_pretrained(None, config=config, state_dict=model, dtype="bfloat16")
    base.save_pretrained(folder / "base")
    settings = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    # Left to decide, PEFT would look for the base's config on the hub.
    get_peft_model(base, settings).save_pretrained(folder / "adapter", save_embedding_layers=False)


def torch_files(folder):
    (folder / "many").mkdir(exist_ok=True)
    model = small_llama()
    torch.save(model, folder / "llama.pt")
    torch.save(small_llama(8, torch.float32), folder / "float32.pt")
    torch.save(model, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    dcp.save({"model": model, "ema": model}, checkpoint_id=folder / "dcp", no_dist=True)
    torch.save({name: tensor * 1.01 for name, tensor in model.items()}, folder / "changed.pt")
    torch.save({"weight": torch.randn(16384, 16000).t()}, folder / "transposed.pt")
    torch.save({f"layer.{i}.weight": torch.randn(256, 256) for i in range(300)}, folder / "web.pt")
    torch.save({f"w{i}": torch.randn(512, 256) for i in range(8)}, folder / "many" / "0.pt")
    for index in range(1, 200):
        shutil.copy(folder / "many" / "0.pt", folder / "many" / f"{index}.pt")
    with_adapter(model, folder)
    (folder / "done").touch()


def float32_arrays():
    return {name: tensor.numpy() for name, tensor in small_llama(8, torch.float32).items()}


def port(path):
    """llama.pt under other names, transposed and in float16."""
    model = torch.load(path.with_name("llama.pt"), mmap=True)
    ported = {
        name.replace(".", "/"): value.t().half().contiguous() for name, value in model.items()
    }
    torch.save(ported, path)


def write_ranks(folder):
    save_as_ranks({f"layers.{i}.weight": torch.randn(1024, 1024) for i in range(60)}, folder, 256)


def write_odd_transposed(path):
    """1 GB in bfloat16, with lengths that no vector divides."""
    torch.save({"weight": torch.randn(23001, 22799, dtype=torch.bfloat16).t()}, path)


EXPORTS = {
    "port": lambda path: porting.write_port(path, small_llama),
    "ported.pt": port,
    "experts50000.pt": lambda path: torch.save(experts(50_000), path),
    "experts500000.pt": lambda path: torch.save(experts(500_000), path),
    "shards160": expert_models.write_models,
    "dcp-256-ranks": write_ranks,
    "transposed-bfloat16.pt": write_odd_transposed,
    "tokens.gguf": exports.gguf_with_vocabulary,
    "float32.gguf": lambda path: exports.write_gguf(path, float32_arrays()),
    "q4_k.gguf": partial(exports.quantized_gguf, type_name="Q4_K"),
    "q8_0.gguf": partial(exports.quantized_gguf, type_name="Q8_0"),
    "layers.onnx": exports.onnx_of_layers,
    "float32.onnx": lambda path: exports.write_onnx(path, float32_arrays()),
    "tuned": partial(tuned_models.write_llamas, small_llama),
    "tuned-10GB": tuned_models.write_one_tensor,
    **quantized_models.FOLDERS,
}


def make(folder, names):
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    if names - EXPORTS.keys() and not (folder / "done").exists():
        torch_files(folder)
    for name, write in EXPORTS.items():
        if name in names and not (folder / name).exists():
            write(unfinished := folder / f"unfinished-{name}")
            unfinished.rename(folder / name)
