"""Writes a Llama's folder, the Q8_0 GGUF of its base, and the map that `match` learns for it."""

import json
import struct

import exports
import gguf
from safetensors.torch import save_file

import ptfile

HEADS, LAYERS, VOCABULARY = 20, 19, 32000
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 1280,
    "intermediate_size": 4032,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCABULARY,
}
TOKENS = ["<unk>", *(f"t{index}" for index in range(1, VOCABULARY))]


def write_sentencepiece(path):
    """Each piece is a protobuf message of its text, score and type. The first is the unknown one."""
    with path.open("wb") as file:
        for index, text in enumerate(TOKENS):
            piece = struct.pack("<BB", 10, len(text)) + text.encode()
            piece += struct.pack("<BfBB", 21, -index, 24, 1 if index else 2)
            file.write(bytes([10, len(piece)]) + piece)


def write_template(path, model):
    """Lay a model out as llama.cpp's converter does, with the rows of q and k interleaved."""
    names, arrays = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS), {}
    for name, tensor in model.items():
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.unflatten(0, (HEADS, 2, -1)).transpose(1, 2).flatten(0, 2)
        array = tensor.float().numpy()
        array = gguf.quantize(array, gguf.GGMLQuantizationType.Q8_0) if array.ndim > 1 else array
        arrays[names.get_name(name, [".weight"])] = array
    exports.write_gguf(path, arrays, gguf.GGMLQuantizationType.Q8_0, TOKENS)


def write_port(folder, make_model):
    (folder / "model").mkdir(parents=True)
    base = make_model()
    write_template(folder / "template.gguf", base)
    ptfile.match(base, folder / "template.gguf", write=folder / "map.json")
    tuned = {name: tensor * 1.05 for name, tensor in base.items()}
    save_file(tuned, folder / "model" / "model.safetensors")
    (folder / "model" / "config.json").write_text(json.dumps(CONFIG))
    write_sentencepiece(folder / "model" / "tokenizer.model")
