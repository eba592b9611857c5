"""Writes the benchmarks' GGUF and ONNX inputs."""

import gguf
import numpy as np
import onnx
from onnx import helper, numpy_helper

RANDOM = np.random.default_rng(0)


def write_gguf(path, arrays, kind=None, tokens=()):
    writer = gguf.GGUFWriter(path, "llama")
    if tokens:
        writer.add_token_list(tokens)
        writer.add_token_scores(RANDOM.normal(size=len(tokens)).tolist())
        writer.add_token_types([1] * len(tokens))
    for name, array in arrays.items():
        writer.add_tensor(name, array, raw_dtype=kind if array.dtype == "uint8" else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_with_vocabulary(path):
    """150,000 tokens with their scores and types, and 300 small tensors."""
    tokens = [f"{'▁' * (index % 2)}t{index}" for index in range(150_000)]
    arrays = {f"blk.{index}.weight": np.ones((64, 64), "float32") for index in range(300)}
    write_gguf(path, arrays, tokens=tokens)


def quantized_gguf(path, type_name):
    """500 million values. The package cannot quantize to Q4_K, so the codes are random."""
    kind = gguf.GGMLQuantizationType[type_name]
    values, nbytes = gguf.GGML_QUANT_SIZES[kind]
    scales = {"Q4_K": [1e-4, 7e-4], "Q8_0": [3e-4]}[type_name]  # weights of about 0.02
    arrays = {}
    for index in range(60):
        blocks = RANDOM.integers(0, 256, (4096, 2048 // values, nbytes), "uint8")
        blocks[..., : 2 * len(scales)] = np.array(scales, "float16").view("uint8")
        arrays[f"blk.{index}.weight"] = blocks.reshape(4096, -1)
    write_gguf(path, arrays, kind)


def write_onnx(path, arrays, nodes=()):
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    onnx.save(helper.make_model(helper.make_graph(nodes, "model", [], [], weights)), path)


def onnx_of_layers(path):
    """200 MB in 100 layers, each of a weight, a bias and three nodes."""
    arrays, nodes = {}, []
    for layer in range(100):
        name = f"layers.{layer}"
        arrays[f"{name}.weight"] = RANDOM.standard_normal((708, 708), "float32")
        arrays[f"{name}.bias"] = RANDOM.standard_normal(708, "float32")
        nodes += [
            helper.make_node("MatMul", [f"x{layer}", f"{name}.weight"], [f"{name}.product"]),
            helper.make_node("Add", [f"{name}.product", f"{name}.bias"], [f"{name}.sum"]),
            helper.make_node("Relu", [f"{name}.sum"], [f"x{layer + 1}"]),
        ]
    write_onnx(path, arrays, nodes)
