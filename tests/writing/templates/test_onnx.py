"""ONNX templates. The onnx package checks, loads and runs the output."""

import hashlib
import io
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import ptfile
from ptfile.formats.foreign.onnx.editing import encode_field
from tests.support import files_here, quiet

X = np.linspace(-1, 1, 12).reshape(2, 6)


def make_weights(seed, dtype="f4"):
    random = np.random.default_rng(seed)
    shapes = {"fc.weight": (6, 40), "fc.bias": (40,)}
    return {name: random.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def make_model(weights, raw=True, place="initializers"):
    kind = helper.np_dtype_to_tensor_dtype(weights["fc.bias"].dtype)
    tensors = [
        helper.make_tensor(name, kind, array.shape, array.tobytes() if raw else array, raw)
        for name, array in weights.items()
    ]
    nodes = [
        helper.make_node("Gemm", ["x", *weights], ["sum"]),
        helper.make_node("Constant", [], ["flat"], value=numpy_helper.from_array(np.array([-1]))),
        helper.make_node("Reshape", ["sum", "flat"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(n, kind, s) for n, s in (("x", X.shape), ("y", [80])))
    if place == "nodes":
        nodes[:0], tensors = (
            [helper.make_node("Constant", [], [t.name], value=t) for t in tensors],
            [],
        )
    if place == "subgraph":
        then = helper.make_graph(nodes, "then", [], [y], tensors)
        other = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "else", [], [y])
        y = helper.make_tensor_value_info("z", kind, [80])
        nodes = [helper.make_node("If", ["true"], ["z"], "if", then_branch=then, else_branch=other)]
        tensors = [numpy_helper.from_array(np.array(True), "true")]
    return helper.make_model(helper.make_graph(nodes, "model", [x], [y], tensors))


def assert_computes(file, weights):
    onnx.checker.check_model(file)
    x = X.astype(weights["fc.bias"].dtype)
    outputs = [
        ReferenceEvaluator(m).run(None, {"x": x}) for m in (onnx.load(file), make_model(weights))
    ]
    np.testing.assert_equal(*outputs)


def refuse(match, *arguments, **options):
    before = files_here()
    with pytest.raises(ptfile.Error, match=match):
        ptfile.convert(*arguments, **options)
    assert files_here() == before


@pytest.mark.parametrize("place", ["initializers", "nodes", "subgraph"])
@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("dtype", ["f4", "f2", "f8"])
def test_weights_are_replaced_however_the_template_stores_them(dtype, raw, place):
    onnx.save(make_model(make_weights(0, dtype), raw, place), "old.onnx")
    prefix = "^=if.then_branch." if place == "subgraph" else None
    ptfile.convert(make_weights(1, dtype), "new.onnx", like="old.onnx", rename=prefix)
    assert_computes("new.onnx", make_weights(1, dtype))
    ptfile.convert(make_weights(0, dtype), "same.onnx", like="old.onnx", rename=prefix)
    assert Path("same.onnx").read_bytes() == Path("old.onnx").read_bytes()


def test_floats_that_are_not_packed_are_replaced():
    model, bias = make_model(make_weights(0)), make_weights(0)["fc.bias"]
    del model.graph.initializer[1]
    tensor = TensorProto(name="fc.bias", data_type=TensorProto.FLOAT, dims=[40]).SerializeToString()
    tensor += b"".join(b"\x25" + value.tobytes() for value in bias)
    graph = model.graph.SerializeToString() + encode_field(0x2A, tensor)
    model.ClearField("graph")
    Path("old.onnx").write_bytes(model.SerializeToString() + encode_field(0x3A, graph))
    ptfile.convert(make_weights(1), "new.onnx", like="old.onnx")
    assert_computes("new.onnx", make_weights(1))


@pytest.mark.parametrize(
    ("location", "target", "written"),
    [
        (
            "old.onnx.data",
            "a much longer name" * 8 + ".onnx",
            ["a much longer name" * 8 + ".onnx.data"],
        ),
        ("old.onnx_data", "new.onnx", ["new.onnx_data"]),
        ("old.onnx_data", "out/old.onnx", ["out/old.onnx_data"]),
        ("weights.bin", "new.onnx", ["new.onnx.data"]),
        ("new.onnx.data", "new.onnx", ["new.onnx.1.data"]),
        (None, "new.onnx", ["new.onnx.data", "new.onnx.1.data"]),
    ],
    ids=["longer", "its ending", "elsewhere", "other name", "clash", "a file a tensor"],
)
@pytest.mark.parametrize("place", ["initializers", "nodes"])
def test_external_data_is_written_beside_the_target(location, target, written, place):
    onnx.save(
        make_model(make_weights(0), place=place),
        "old.onnx",
        save_as_external_data=True,
        location=location,
        all_tensors_to_one_file=bool(location),
        size_threshold=100,
        convert_attribute=True,
    )
    Path("out").mkdir()
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    ptfile.convert(make_weights(1), target, like="old.onnx")
    after = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    assert after.keys() - before.keys() == set(map(Path, [target, *written]))
    assert before.items() <= after.items()
    for file in before:
        file.unlink()
    assert_computes(target, make_weights(1))


def test_hashes_of_the_old_data_are_left_out_and_a_stream_is_refused():
    model = make_model(make_weights(0))
    helper.set_model_props(model, {"weights_sha256": "0" * 64, "author": "me"})
    onnx.save(model, "old.onnx", save_as_external_data=True, location="data", size_threshold=100)
    digest = hashlib.sha1(Path("data").read_bytes()).hexdigest()
    for tensor in model.graph.initializer:
        tensor.external_data.add(key="checksum", value=digest)
    Path("old.onnx").write_bytes(model.SerializeToString())
    report = ptfile.convert(make_weights(1), "new.onnx", like="old.onnx")
    assert [c.name for c in report.changes if c.reason == "stale"] == ["weights_sha256", "checksum"]
    assert ptfile.verify("new.onnx").ok
    assert [entry.key for entry in onnx.load("new.onnx").metadata_props] == ["author"]
    assert_computes("new.onnx", make_weights(1))
    refuse("several files", make_weights(1), io.BytesIO(), like="old.onnx")


def test_position_ids_belong_to_the_graph_whether_or_not_a_source_has_saved_them():
    model, positions = make_model(make_weights(0)), {"position_ids": np.arange(32)}
    model.graph.initializer.append(numpy_helper.from_array(np.arange(32), "position_ids"))
    onnx.save(model, "old.onnx")
    assert ptfile.match(make_weights(0) | positions, "old.onnx", write="map.json").ok
    for source in (make_weights(1), make_weights(1) | positions):
        ptfile.convert(source, "new.onnx", like="old.onnx", map="map.json", force=True)
        assert_computes("new.onnx", make_weights(1))


def export_twins(fresh):
    """Export two layers with one bias in value, which the exporter stores once."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(20, 20), torch.nn.Linear(20, 20))
    model[0].bias.data.mul_(not fresh).abs_()
    model[1].bias.data.copy_(model[0].bias)
    with quiet():
        torch.onnx.export(model, (torch.ones(1, 20),), "old.onnx", dynamo=False)
    assert "1.bias" not in ptfile.open("old.onnx")
    base = model.state_dict()
    return base, {name: tensor + torch.rand_like(tensor) for name, tensor in base.items()}


@pytest.mark.parametrize("fresh", [True, False])
def test_tensors_that_the_exporter_merged_are_never_given_one_of_their_values(fresh):
    base, tuned = export_twins(fresh)
    refuse("ties '1.bias' to '0.bias'", tuned, "new.onnx", like="old.onnx")
    ptfile.convert(base, "same.onnx", like="old.onnx")
    assert Path("same.onnx").read_bytes() == Path("old.onnx").read_bytes()
    ptfile.match(base, "old.onnx", write="map.json")
    refuse("bias", tuned, "new.onnx", like="old.onnx", map="map.json")


def test_a_constant_that_was_merged_into_a_weight_is_not_changed_with_it():
    model = make_model(make_weights(0) | {"fc.bias": np.zeros(40, "f4")})
    model.graph.node.insert(1, helper.make_node("Max", ["sum", "fc.bias"], ["positive"]))
    onnx.save(model, "old.onnx")
    refuse("'fc.bias'.* all 0 and has 2 uses", make_weights(1), "new.onnx", like="old.onnx")


def test_int8_weights_and_measured_scales_are_kept_only_if_nothing_changed():
    codes, bias = np.arange(-120, 120, dtype="i1").reshape(6, 40), make_weights(0)["fc.bias"]
    arrays = {"w": codes, "w_scale": np.float32(0.5), "x_scale": np.float32(0.013), "b": bias}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "x_scale"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "x_scale"], ["rounded"]),
        helper.make_node("DequantizeLinear", ["w", "w_scale"], ["weight"]),
        helper.make_node("Gemm", ["rounded", "weight", "b"], ["y"]),
    ]
    tensors = [numpy_helper.from_array(np.array(array), name) for name, array in arrays.items()]
    onnx.save(helper.make_model(helper.make_graph(nodes, "model", [], [], tensors)), "old.onnx")
    same = {"w": codes.astype("f4") / 2, "b": bias}
    ptfile.convert(same, "same.onnx", like="old.onnx")
    assert Path("same.onnx").read_bytes() == Path("old.onnx").read_bytes()
    refuse("'w'.* onnxruntime's quantizer", same | {"w": same["w"] + 1}, "a.onnx", like="old.onnx")
    refuse("x_scale", same | {"b": bias + 1}, "a.onnx", like="old.onnx")
