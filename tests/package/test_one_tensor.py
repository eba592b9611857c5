"""The path that docs/architecture.md follows: a quantized URL, an adapter, and a template."""

import json
from pathlib import Path

import gguf
import numpy as np

import ptfile
from tests.models.quantizing import LAYER, make_fp8, make_scales, spread, write
from tests.webserver import WebServer

Q8_0, NAME = gguf.GGMLQuantizationType.Q8_0, "blk.0.ffn_up.weight"
SHAPE, BLOCK = (48, 64), (16, 32)


def write_gguf(path, values):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor(NAME, gguf.quantize(values, Q8_0), raw_dtype=Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def write_adapter(folder, down, up, alpha):
    factors = {"lora_A": down, "lora_B": up}
    tensors = {f"base_model.model.{LAYER}.{name}.weight": each for name, each in factors.items()}
    folder.mkdir()
    ptfile.save(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": alpha, "target_modules": ["up_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def test_an_fp8_weight_at_a_url_is_folded_and_rounded_once_into_a_gguf_template():
    codes, scales = make_fp8(*SHAPE), make_scales(3, 2)
    settings = {"quant_method": "fp8", "weight_block_size": BLOCK}
    parts = {"weight": codes, "weight_scale_inv": scales}
    write(Path("base"), parts, settings, config={"dtype": "bfloat16"})
    random = np.random.default_rng(0)
    down, up = (random.integers(-4, 5, shape).astype("f4") for shape in ((2, 64), (48, 2)))
    write_adapter(Path("adapter"), down, up, alpha=4)
    base = codes.astype("f4") * spread(scales, BLOCK, SHAPE)
    port = {"version": 1, "tensors": [{"to": NAME, "from": f"{LAYER}.weight"}]}

    with WebServer(".") as server:
        template = write_gguf("base.gguf", base)
        ptfile.convert(f"{server.url}/base/", "tuned.gguf", lora="adapter", map=port, like=template)

    expected = write_gguf("expected.gguf", base + 2 * (up @ down))
    assert Path("tuned.gguf").read_bytes() == expected.read_bytes() != template.read_bytes()
