"""What every command makes of a quantized model."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ptfile
from tests.support import put, run
from tests.webserver import WebServer

UP, DOWN = "model.layers.0.up.weight", "model.layers.0.down.weight"
HEAD, NORM = "lm_head.weight", "model.norm.weight"
FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": False}


def fp8_layer(name, weight):
    scale = weight.reshape(-1, 16, 2, 16).abs().amax((1, 3)) / 448
    spread = scale.repeat_interleave(16, 0).repeat_interleave(16, 1)
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scale}, codes.float() * spread


def gptq_layer(name, weight):
    scales = (weight.abs().amax(1) / 7).half()
    codes = (weight / scales[:, None]).round().long() + 8
    words = (codes.reshape(len(codes), -1, 8) << torch.arange(0, 32, 4)).sum(2)
    parts = {
        "qweight": words.int().T.contiguous(),
        "qzeros": torch.full((1, len(codes) // 8), 0x77777777, dtype=torch.int32),
        "scales": scales[None],
        "g_idx": torch.zeros(32, dtype=torch.int32),
    }
    layer = name.removesuffix("weight")
    return {layer + leaf: t for leaf, t in parts.items()}, (codes - 8) * scales.float()[:, None]


def original(seed=0, rows=48):
    random = torch.Generator().manual_seed(seed)
    shapes = {UP: (rows, 32), DOWN: (16, 32), HEAD: (8, 32), NORM: (32,)}
    return {name: torch.randn(shape, generator=random).bfloat16() for name, shape in shapes.items()}


def write_model(folder, tensors, settings=None, **config):
    config = {"model_type": "tiny", "dtype": "bfloat16", **config}
    config |= {"quantization_config": settings} if settings else {}
    put(f"{folder}/config.json", json.dumps(config).encode())
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})


def quantized(folder="q", settings=FP8, seed=0, rows=48, more=None):
    """Write a quantized model, and return the float32 weights that it stands for."""
    stored, exact = original(seed, rows), {}
    for name in (UP, DOWN):
        make = gptq_layer if settings is GPTQ else fp8_layer
        parts, exact[name] = make(name, stored.pop(name).float())
        stored |= parts
    write_model(folder, stored | (more or {}), settings)
    return exact | {name: stored[name].float() for name in (HEAD, NORM)}


def assert_holds(found, exact, dtype=torch.bfloat16):
    found = load_file(found) if isinstance(found, str) else dict(found)
    torch.testing.assert_close(found, {n: t.to(dtype) for n, t in exact.items()}, rtol=0, atol=0)


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def write_adapter(module, rows):
    up, down = torch.full((rows, 2), 0.013), torch.full((2, 32), 0.17)
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": [module]}
    put("lora/adapter_config.json", json.dumps(settings).encode())
    prefix = f"base_model.model.{module}"
    factors = {f"{prefix}.lora_A.weight": down, f"{prefix}.lora_B.weight": up}
    save_file(factors, "lora/adapter_model.safetensors")
    return up @ down


both_schemes = pytest.mark.parametrize("settings", [FP8, GPTQ], ids=["fp8", "gptq"])


@both_schemes
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.float32])
def test_the_dense_model_is_rounded_once_and_names_no_quantizer(settings, dtype):
    exact = quantized(settings=settings, more={"model.layers.0.up.input_scale": torch.ones(())})
    put("q/quantize_config.json", json.dumps(settings).encode())
    ptfile.convert("q", "out/", densify=True, dtype=dtype)
    assert_holds("out/model.safetensors", exact, dtype or torch.bfloat16)
    name = str(dtype or torch.bfloat16).removeprefix("torch.")
    assert config_of("out") == {"model_type": "tiny", "dtype": name}
    assert {path.name for path in Path("out").iterdir()} == {"config.json", "model.safetensors"}


@both_schemes
def test_the_other_options_take_the_dense_names(settings):
    exact = quantized(settings=settings)
    options = {"densify": True, "framework": "torch"}
    assert_holds(ptfile.load("q", **options), exact)
    assert_holds(ptfile.load("q", include=UP, **options), {UP: exact[UP]})
    found = ptfile.load("q", key="model.layers.0", exclude="down.weight", rename="up=u", **options)
    assert_holds(found, {"u.weight": exact[UP]})
    report = ptfile.convert("q", "up.pt", key="model.layers.0.up", densify=True, transpose="*")
    assert_holds(torch.load("up.pt"), {"weight": exact[UP].T})
    assert not [name for name in report.excluded if ".up." in name]


def test_layers_are_decoded_where_they_lie_in_a_tree():
    exact = quantized(settings=GPTQ)
    torch.save({"model": load_file("q/model.safetensors"), "step": 7}, "q/pytorch_model.bin")
    tree = ptfile.load("q/pytorch_model.bin", densify=True, framework="torch")
    assert tree["step"] == 7
    assert_holds(tree["model"], exact)


@both_schemes
def test_an_open_checkpoint_is_the_dense_model_to_every_call(settings):
    exact = quantized(settings=settings)
    with ptfile.open("q", densify=True) as dense, ptfile.open("q") as stored:
        assert_holds({name: tensor.torch() for name, tensor in dense.items()}, exact)
        assert (dense[UP].dequantize() == exact[UP].numpy()).all()
        with pickle.loads(pickle.dumps(dense)) as again:
            assert (again[UP][3:19, 5] == dense[UP].numpy()[3:19, 5]).all()
        ptfile.convert(dense, "a/")
        ptfile.convert(stored, "b/", densify=True)
        assert stored.keys() == load_file("q/model.safetensors").keys()
        assert ptfile.diff(stored, dense).ok
    for folder in "ab":
        assert_holds(f"{folder}/model.safetensors", exact)
        assert "quantization_config" not in config_of(folder)
    assert {row["name"] for row in json.loads(run("ls", "q", "--densify", "--json")[0])} == {*exact}


def test_a_saved_dense_model_keeps_all_metadata_but_the_quantizers():
    parts, _ = fp8_layer("fc.weight", original()[UP].float())
    stored = {"fc.weight": parts["fc.weight"], "fc.weight_scale": torch.tensor(0.5)}
    layers = json.dumps({"layers": {"fc": {"format": "float8_e4m3fn"}}})
    save_file(stored, "comfy.safetensors", {"_quantization_metadata": layers, "author": "me"})
    ptfile.convert("comfy.safetensors", "a.safetensors", densify=True)
    with ptfile.open("comfy.safetensors", densify=True) as dense:
        ptfile.save(dense, "b.safetensors")
        ptfile.save(dict(dense), "c.safetensors")
    for file in ("a.safetensors", "b.safetensors", "c.safetensors"):
        assert ptfile.info(file).metadata.keys() - {"format"} == {"author"}
        assert_holds(file, {"fc.weight": stored["fc.weight"].float() / 2}, torch.float32)


def test_an_open_onnx_model_is_decoded_as_its_file_is():
    from onnx import helper, numpy_helper

    parts = {"w": torch.tensor([[1, 4]], dtype=torch.int8), "s": torch.tensor(0.5)}
    stored = [numpy_helper.from_array(tensor.numpy(), name) for name, tensor in parts.items()]
    node = helper.make_node("DequantizeLinear", ["w", "s"], ["y"])
    graph = helper.make_graph([node], "g", [], [], stored)
    put("m.onnx", helper.make_model(graph).SerializeToString())
    with ptfile.open("m.onnx") as opened:
        assert [row.max for row in ptfile.stats(opened).tensors] == [2]


def test_open_makes_sparse_tensors_dense_too():
    torch.save({"w": torch.eye(3).to_sparse()}, "sparse.pt")
    with ptfile.open("sparse.pt", densify=True) as dense:
        assert dense["w"].layout == "strided" and dense["w"][1].tolist() == [0, 1, 0]


def test_a_slice_from_a_url_fetches_only_what_it_touches():
    exact = quantized(rows=1 << 18)
    with (
        WebServer(".") as server,
        ptfile.open(f"{server.url}/q/model.safetensors", densify=True) as dense,
    ):
        found = dense[UP][100_000:100_002].astype("f4")
        assert server.sent < 1 << 20
    assert (found == exact[UP][100_000:100_002].bfloat16().float().numpy()).all()


@both_schemes
def test_info_stats_and_diff_tell_of_the_weights(settings):
    exact, before = quantized(settings=settings), original()
    write_model("wide", before)
    report = ptfile.info("q")
    assert report.packed == (settings["quant_method"],)
    assert report.parameters == ptfile.info("wide").parameters
    assert ptfile.stats("q", include=UP).tensors[0].max == exact[UP].bfloat16().max()
    report = ptfile.diff("wide", "q", sort="rel_norm")
    assert not (report.added or report.removed) and len(report.changed) == 2
    for row in report.changed:
        weight = exact[row.name].bfloat16().double()
        assert row.rel_norm == pytest.approx((before[row.name] - weight).norm() / weight.norm())
    ptfile.convert("q", "exact/", densify=True, dtype="float32")
    assert ptfile.diff("q", "exact", ignore_dtype=True).ok


def test_diff_compares_the_scales_of_activations_that_both_sides_have():
    for folder, value in (("a", 1.0), ("b", 2.0)):
        quantized(folder, more={"model.layers.0.up.input_scale": torch.tensor(value)})
    assert [row.name for row in ptfile.diff("a", "b").changed] == ["model.layers.0.up.input_scale"]


@both_schemes
def test_match_pairs_decoded_weights_on_either_side(settings):
    quantized(settings=settings)
    renamed = {f"t{at}": tensor for at, tensor in enumerate(original().values())}
    found = {origin.name: origin.sources for origin in ptfile.match(renamed, "q").tensors}
    assert (found[UP], found[DOWN]) == (("t0",), ("t1",))
    found = {o.name: o.sources for o in ptfile.match("q", renamed, write="map.json").tensors}
    assert (found["t0"], found["t1"]) == ((UP,), (DOWN,))
    assert ptfile.load("q", map="map.json", densify=True)["t0"].shape == (48, 32)
    with pytest.raises(ptfile.Error, match="densify" if settings is FP8 else "weight"):
        ptfile.load("q", map="map.json")


def test_a_merge_of_quantized_models_is_dense():
    a, b = quantized("a", FP8), quantized("b", GPTQ, seed=1)
    ptfile.merge(["a", "b"], "out/")
    assert_holds("out/model.safetensors", {name: a[name] / 2 + b[name] / 2 for name in a})
    assert config_of("out") == {"model_type": "tiny", "dtype": "bfloat16"}


@both_schemes
def test_an_adapter_on_a_quantized_layer_gives_a_dense_model(settings):
    exact = quantized(settings=settings)
    exact[UP] += write_adapter("model.layers.0.up", 48)
    ptfile.convert("q", "out/", lora="lora")
    assert_holds("out/model.safetensors", exact)
    assert "quantization_config" not in config_of("out")


@both_schemes
def test_an_adapter_on_plain_layers_leaves_the_rest_as_it_is_stored(settings):
    head = quantized(settings=settings)[HEAD] + write_adapter("lm_head", 8)
    ptfile.convert("q", "out/", lora="lora")
    wanted = load_file("q/model.safetensors") | {HEAD: head.bfloat16()}
    assert ptfile.hash("out").digest == ptfile.hash(wanted).digest
    assert config_of("out") == config_of("q")


def test_each_part_of_a_pipeline_is_decoded_by_its_own_config():
    exact = {"unet": quantized("p/unet", FP8), "text": quantized("p/text", GPTQ, seed=1)}
    put("p/model_index.json", json.dumps({part: ["library", "Class"] for part in exact}).encode())
    ptfile.convert("p", "out/", densify=True)
    for part, weights in exact.items():
        assert_holds(f"out/{part}/model.safetensors", weights)
        assert "quantization_config" not in config_of(f"out/{part}")
    report = ptfile.diff("p", "out")
    assert report.ok and report.compared == 8
    assert [row.name for row in ptfile.stats("p", key="text/model.layers.0.up").tensors] == [
        "weight"
    ]


def test_a_layer_that_is_not_understood_is_never_taken_for_weights():
    quantized(more={"model.layers.0.up.rotation": torch.ones(32)})
    write_model("wide", original())
    write_adapter("model.layers.0.up", 48)
    for call in (
        lambda: ptfile.open("q", densify=True),
        lambda: ptfile.load("q", densify=True, include=UP),
        lambda: ptfile.convert("q", "out/", densify=True),
        lambda: ptfile.convert("q", "out/", lora="lora"),
        lambda: ptfile.merge(["q", "wide"], "out/"),
        lambda: ptfile.stats("q"),
        lambda: ptfile.match("wide", "q"),
        lambda: ptfile.diff("wide", "q"),
        lambda: ptfile.diff("q", "q", atol=1),
        lambda: ptfile.diff("q", "q", include="*.weight"),
    ):
        with pytest.raises(ptfile.UnsupportedError, match="rotation"):
            call()
    assert not Path("out").exists()
    assert ptfile.load("q", densify=True, include=DOWN)[DOWN].dtype.name == "bfloat16"
    quantized("other", more={"model.layers.0.up.rotation": -torch.ones(32)})
    assert ptfile.diff("q", "q").ok and not ptfile.diff("q", "other").ok


@pytest.mark.parametrize(
    "codes, scale, is_known",
    [("n_7_quantized", "n_7_scale", True), ("fc.vars.0", "fc.vars.2", True), ("a", "b", False)],
)
def test_an_unknown_quantizers_tensors_are_not_summed(codes, scale, is_known):
    models = [
        {codes: torch.full((4, 4), n, dtype=torch.int8), scale: torch.ones(4)} for n in (1, 2)
    ]
    with pytest.raises(ptfile.UnsupportedError, match="quantized"):
        ptfile.merge(models, "out.pt")
    if is_known:
        ptfile.convert(models[0], "cast.pt", dtype="float16")
        assert torch.load("cast.pt")[scale].dtype == torch.float32
