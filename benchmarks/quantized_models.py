"""Writes the benchmarks' quantized model folders. Each stands for 1 GB of bfloat16, in random codes."""

import json
from functools import partial

import torch
from safetensors.torch import save_file

WIDTH, HIDDEN, LAYERS, GROUP = 2048, 5632, 10, 128
LINEARS = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"} | {
    "mlp.gate_proj": (HIDDEN, WIDTH),
    "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
}


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def random_words(rows, columns):
    return random_bytes(rows, 4 * columns).view(torch.int32)


def random_scales(*shape):
    return (torch.rand(shape) + 1) / 200


def dense(rows, columns, dtype=torch.bfloat16):
    return {"weight": torch.randn(rows, columns).to(dtype)}


def fp8(rows, columns):
    return {
        "weight": (torch.randn(rows, columns) * 64).clamp(-448, 448).to(torch.float8_e4m3fn),
        "weight_scale_inv": random_scales(rows // GROUP, columns // GROUP) / 64,
    }


def gptq(rows, columns, desc_act=False):
    order = torch.randperm(columns) if desc_act else torch.arange(columns)
    return {
        "qweight": random_words(columns // 8, rows),
        "qzeros": random_words(columns // GROUP, rows // 8) & 0x77777777,
        "scales": random_scales(columns // GROUP, rows).half(),
        "g_idx": (order // GROUP).int(),
    }


def awq(rows, columns):
    return {
        "qweight": random_words(columns, rows // 8),
        "qzeros": random_words(columns // GROUP, rows // 8),
        "scales": random_scales(columns // GROUP, rows).half(),
    }


def nf4(rows, columns):
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [rows, columns]}
    return {
        "weight": random_bytes(rows * columns // 2, 1),
        "weight.absmax": random_scales(rows * columns // 64),
        "weight.quant_map": torch.linspace(-1, 1, 16),  # the values do not change the time
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(
            list(json.dumps(state).encode()), dtype=torch.uint8
        ),
    }


def write_folder(folder, tensors, model_type, settings):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {"model_type": model_type, "dtype": "bfloat16"}
    if settings:
        config["quantization_config"] = settings
    (folder / "config.json").write_text(json.dumps(config))


def write_llama(make_parts, settings, folder):
    tensors = {
        f"model.layers.{layer}.{linear}.{part}": tensor
        for layer in range(LAYERS)
        for linear, shape in LINEARS.items()
        for part, tensor in make_parts(*shape).items()
    }
    write_folder(folder, tensors, "llama", settings)


def write_qlora(folder):
    """An NF4 base, and inside its folder an adapter of rank 16 on every layer."""
    write_llama(nf4, NF4, folder)
    factors = {
        f"base_model.model.model.layers.{layer}.{linear}.lora_{side}.weight": torch.randn(shape)
        / 50
        for layer in range(LAYERS)
        for linear, (rows, columns) in LINEARS.items()
        for side, shape in (("A", (16, columns)), ("B", (rows, 16)))
    }
    (adapter := folder / "adapter").mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 16, "lora_alpha": 16, "target_modules": "all-linear"}
    (adapter / "adapter_config.json").write_text(json.dumps(config))


def write_gpt_oss(folder):
    """Five layers of four experts, of gpt-oss's size."""
    tensors = {}
    for layer in range(5):
        for name, rows in (("gate_up_proj", 5760), ("down_proj", 2880)):
            prefix = f"model.layers.{layer}.mlp.experts.{name}"
            tensors[f"{prefix}_blocks"] = random_bytes(4, rows, 90, 16)
            tensors[f"{prefix}_scales"] = random_bytes(4, rows, 90) % 4 + 118
    write_folder(folder, tensors, "gpt_oss", {"quant_method": "mxfp4"})


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FOLDERS = {
    "dense": partial(write_llama, dense, None),
    "float16": partial(write_llama, partial(dense, dtype=torch.float16), None),
    "fp8": partial(write_llama, fp8, FP8),
    "gptq": partial(write_llama, gptq, GPTQ),
    "desc_act": partial(write_llama, partial(gptq, desc_act=True), GPTQ | {"desc_act": True}),
    "awq": partial(write_llama, awq, AWQ),
    "nf4": partial(write_llama, nf4, NF4),
    "qlora": write_qlora,
    "mxfp4": write_gpt_oss,
}
