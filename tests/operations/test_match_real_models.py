"""`match` on models from the Hugging Face hub, and on GGUF files that the gguf package wrote."""

import gguf
import numpy as np
import onnx
import pytest
import torch
from flax import linen, serialization, traverse_util
from huggingface_hub import hf_hub_download
from onnx import numpy_helper

import ptfile


def fetched(repository, name):
    try:
        return hf_hub_download(repository, name)
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")


def test_all_the_weights_of_minilm_are_found_in_its_onnx_export():
    weights = fetched("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    export = fetched("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    report = ptfile.match(weights, export, write="map.json")
    expected = {t.name: numpy_helper.to_array(t) for t in onnx.load(export).graph.initializer}
    assert len(expected) == 102 and not set(expected) & set(report.unexplained)
    assert len(report.rules) <= 8
    assert report.ok and len(report.constants) == 147
    ptfile.convert(weights, "out.safetensors", map="map.json")
    found = ptfile.load("out.safetensors")
    del expected["embeddings.position_ids"]  # the graph's own, since newer checkpoints lack it
    assert all(np.array_equal(found[name], value) for name, value in expected.items())


def resnet_in_flax(state):
    """As a porter's script does it, with the names that linen gives unnamed layers."""
    tree, blocks = {}, sorted({name[:8] for name in state if name.startswith("layer")})
    roles = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}
    layers = {"conv1": "Conv_0", "conv2": "Conv_1", "bn1": "BatchNorm_0", "bn2": "BatchNorm_1"}
    layers |= {"downsample.0": "conv_proj", "downsample.1": "norm_proj", "fc": "Dense_0"}
    for name, value in state.items():
        layer, _, role = name.rpartition(".")
        block = (f"Block_{blocks.index(name[:8])}",) if name[:8] in blocks else ()
        if value.ndim > 1:
            role, value = "kernel", value.transpose((2, 3, 1, 0) if value.ndim == 4 else (1, 0))
        if role != "num_batches_tracked":
            kind = "batch_stats" if "running" in role else "params"
            tree[kind, *block, layers[layer[9:] if block else layer], roles.get(role, role)] = value
    return traverse_util.unflatten_dict(tree)


def test_a_port_of_resnet_to_flax_is_learnt_and_converts_a_tuned_one():
    weights = fetched("timm/resnet18.a1_in1k", "model.safetensors")
    state = ptfile.load(weights)
    with open("port.msgpack", "wb") as file:
        file.write(serialization.msgpack_serialize(resnet_in_flax(state)))
    report = ptfile.match(weights, "port.msgpack", write="map.json")
    assert {origin.status for origin in report.tensors} == {"exact"}
    tuned = {name: value + value for name, value in state.items()}
    ptfile.convert(tuned, "tuned.msgpack", map="map.json")
    with open("tuned.msgpack", "rb") as file:
        found = serialization.msgpack_restore(file.read())
    np.testing.assert_equal(found, resnet_in_flax(tuned))
    image = np.random.default_rng(0).normal(size=(1, 16, 16, 3)).astype("f4")
    stem = linen.Conv(64, (7, 7), padding="VALID", use_bias=False)
    ours = stem.apply({"params": found["params"]["Conv_0"]}, image)
    theirs = torch.conv2d(
        torch.tensor(image).permute(0, 3, 1, 2), torch.tensor(tuned["conv1.weight"])
    )
    np.testing.assert_allclose(ours, theirs.permute(0, 2, 3, 1), atol=1e-3)


@pytest.mark.parametrize(("kind", "most"), [("Q8_0", 0.01), ("Q4_0", 0.12)])
def test_a_quantized_gguf_is_paired_with_its_source_and_shown_with_its_error(kind, most):
    chance, quantizer = np.random.default_rng(0), gguf.GGMLQuantizationType[kind]
    names = [f"layers.{n}.{part}" for n in range(2) for part in "qo"]
    old = {name: chance.normal(size=(64, 64)).astype("f4") for name in names}
    new = {f"blk.{name[7:]}": value for name, value in old.items()}
    for name in ("blk.0.q", "blk.1.q"):
        new[name] = new[name].reshape(4, 2, 8, 64).swapaxes(1, 2).reshape(64, 64)
    writer = gguf.GGUFWriter("b.gguf", "llama")
    for name, value in (new | {"other": chance.normal(size=(64, 64)).astype("f4")}).items():
        writer.add_tensor(name, gguf.quantize(value, quantizer), raw_dtype=quantizer)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    report = ptfile.match(old, "b.gguf", write="map.json")
    assert [t.sources for t in report.tensors] == [*((name,) for name in names), ()]
    assert all(0 < rule.error < most and kind in rule.how for rule in report.rules)
    with pytest.raises(ptfile.UnsupportedError, match="lacks 'other'"):
        ptfile.convert(old, "out.npz", map="map.json")
    ptfile.convert(old, "out.npz", map="map.json", accept="incomplete")
    np.testing.assert_equal(dict(np.load("out.npz")), new)
