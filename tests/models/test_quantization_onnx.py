"""The weights that `DequantizeLinear` takes equal what ONNX's reference evaluator makes of them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import ptfile
from tests.models.quantizing import assert_decodes, decode, make_codes, make_fp8, make_scales


def save_model(path, nodes, stored):
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in stored.items()]
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "graph", [], [output], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)])
    onnx.save(model, path)
    return model


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(
    ("scales", "attributes"),
    [
        ((), {}),
        ((7,), {}),
        ((7,), {"axis": 0}),
        ((3,), {"axis": -1}),
        ((7, 2, 3), {"block_size": 4}),
        ((4, 7, 3), {"axis": 0, "block_size": 2}),
    ],
)
def test_a_weight_decodes_by_tensor_axis_or_block(dtype, scales, attributes, tmp_path):
    stored = {
        "w_quantized": make_codes(4, 7, 7, 3).astype(dtype),
        "w_scale": make_scales(*scales),
        "w_zero": np.asarray(make_codes(3, *scales)).astype(dtype),
    }
    node = helper.make_node("DequantizeLinear", list(stored), ["y"], **attributes)
    model = save_model(tmp_path / "a.onnx", [node], stored)
    assert_decodes(tmp_path / "a.onnx", ReferenceEvaluator(model).run(None, {})[0], "w")


def test_scales_may_be_quantized_too_and_those_of_activations_go(tmp_path):
    stored = {"w": make_codes(4, 3, 32).astype(np.uint8).view(ml_dtypes.float4_e2m1fn)}
    stored |= {"small": make_fp8(3, 2), "global": np.float32(0.3), "step": np.float32(2)}
    nodes = [
        helper.make_node("DequantizeLinear", ["small", "global"], ["scale"]),
        helper.make_node("DequantizeLinear", ["w", "scale"], ["y"], block_size=16),
        helper.make_node("QuantizeLinear", ["y", "step"], ["z"]),
    ]
    model = save_model(tmp_path / "a.onnx", nodes, stored)
    assert_decodes(tmp_path / "a.onnx", ReferenceEvaluator(model).run(None, {})[0], "w")


def test_nodes_that_are_alike_are_all_found(tmp_path):
    stored = {f"w{i}": np.full((2, 2), i, np.int8) for i in range(5)}
    nodes = [helper.make_node("DequantizeLinear", [name, "s"], [f"y{name}"]) for name in stored]
    save_model(tmp_path / "a.onnx", nodes, stored | {"s": np.float32(2)})
    dense = decode(tmp_path / "a.onnx")
    assert {name: value[0, 0] for name, value in dense.items()} == {
        f"w{i}": 2 * i for i in range(5)
    }


@pytest.mark.parametrize(
    ("words", "nodes"),
    [
        ("MatMulInteger", [("MatMulInteger", ["x", "w"])]),
        ("computed by the graph", [("DequantizeLinear", ["w", "x"])]),
        ("different ways", [("DequantizeLinear", ["w", "s"]), ("DequantizeLinear", ["w", "t"])]),
    ],
)
def test_what_no_single_stored_scale_decodes_is_refused(words, nodes, tmp_path):
    stored = {"w": np.ones((2, 2), np.int8), "s": np.float32(2), "t": np.float32(3)}
    save_model(tmp_path / "a.onnx", [helper.make_node(*node, ["y"]) for node in nodes], stored)
    with pytest.raises(ptfile.UnsupportedError, match=words):
        decode(tmp_path / "a.onnx")


def test_a_long_chain_of_quantized_scales_is_refused(tmp_path):
    stored = {"s0": np.float32(1)} | {f"c{n}": np.ones(1, np.int8) for n in range(600)}
    nodes = [
        helper.make_node("DequantizeLinear", [f"c{n}", f"s{n}", f"s{n}"], [f"s{n + 1}"])
        for n in range(600)
    ]
    save_model(tmp_path / "a.onnx", nodes, stored)
    with pytest.raises(ptfile.UnsupportedError, match="computed by the graph"):
        decode(tmp_path / "a.onnx")
