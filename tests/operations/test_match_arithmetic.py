"""`match` learns what exporters calculate, and trusts only what varied in its example."""

import gguf
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import fusion

import ptfile


def draw(seed, shapes, dtype=torch.float32):
    """Vectors are near 1, as norms and variances are."""
    chance = torch.Generator().manual_seed(seed)
    drawn = {name: torch.randn(shape, generator=chance) for name, shape in shapes.items()}
    return {n: (1 + v / 8 if v.ndim == 1 else v / 8).to(dtype) for n, v in drawn.items()}


def reorder(tensor, order):
    return torch.cat([tensor.chunk(len(order))[at] for at in order])


def statuses(old, new):
    return {origin.name: origin.status for origin in ptfile.match(old, new).tensors}


def assert_learnt(make, port, tolerance=0.0):
    report = ptfile.match(make(0), port(make(0)), write="map.json")
    assert report.ok, [each for each in report.tensors if each.status != "exact"]
    ptfile.convert(make(1), "out.pt", map="map.json")
    expected = {name: value.detach() for name, value in port(make(1)).items()}
    torch.testing.assert_close(torch.load("out.pt"), expected, rtol=tolerance, atol=tolerance)
    return report


LAYER = {"q": (24, 24), "k": (24, 24), "qkv": (48, 24), "norm": (24,), "up": (8, 4, 3, 3)}
LSTM = {
    f"{kind}_l0{side}": shape
    for side in ("", "_reverse")
    for kind, shape in (("weight_ih", (20, 6)), ("bias_ih", (20,)), ("bias_hh", (20,)))
}
SIDES = ("l0", "l0_reverse")


def in_onnx_order(tree, name):
    return reorder(tree[name], (0, 3, 1, 2))


def lstm_to_onnx(t):
    biases = [torch.cat([in_onnx_order(t, f"bias_{k}_{s}") for k in ("ih", "hh")]) for s in SIDES]
    weights = [in_onnx_order(t, f"weight_ih_{side}") for side in SIDES]
    return {"W": torch.stack(weights), "B": torch.stack(biases)}


def add_biases(t):
    return t["bias_ih_l0"] + t["bias_hh_l0"]


PORTS = {
    "offset": (LAYER, lambda t: {"norm": t["norm"].float() + 1}),
    "factor": (LAYER, lambda t: {"a": (t["q"] * 24**-0.5).T.reshape(24, 4, 6), "b": t["k"] * -4}),
    "factor and cast": (LAYER, lambda t: {"a": (t["q"].float() * 0.3).half()}),
    "factor and offset": (LAYER, lambda t: {"a": t["q"].float() * 2 - 1}),
    "factor of a slice": (LAYER, lambda t: {"a": t["qkv"][:24].T * 0.5, "b": t["qkv"][24:].T}),
    "factor in a join": (LAYER, lambda t: {"a": torch.cat([t["q"] * 0.125, t["k"]]).T}),
    "exponential": (
        {"A_log": (8, 4)},
        lambda t: {"a": -torch.tensor(np.exp(t["A_log"].float().numpy()))},
    ),
    "sum of matrices": (LAYER, lambda t: {"a": (t["q"] + t["k"]).T}),
    "flip": (LAYER, lambda t: {"a": t["up"].flip(2, 3).permute(2, 3, 0, 1).half()}),
    "flip and factor": (LAYER, lambda t: {"a": t["up"].flip(2, 3).permute(2, 3, 0, 1) * 2}),
    "flatten": (LAYER, lambda t: {"a": t["qkv"].reshape(48, 4, 6).permute(2, 1, 0).flatten(0, 1)}),
    "gates, joined": (LSTM, lstm_to_onnx),
    "sum, reordered": (LSTM, lambda t: {"b": reorder(add_biases(t), (2, 0, 3, 1))}),
    "sum, split": (LSTM, lambda t: dict(zip("ifgo", add_biases(t).chunk(4), strict=True))),
    "forget bias": (
        LSTM,
        lambda t: {"b": reorder(t["bias_ih_l0"] - (torch.arange(20) // 5 == 1) * 1, (0, 2, 1, 3))},
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", PORTS)
def test_arithmetic_is_learnt_bit_for_bit(name, dtype):
    shapes, port = PORTS[name]
    assert_learnt(lambda seed: draw(seed, shapes, dtype), port)


def test_joined_gates_are_taken_apart_again():
    trees = {seed: draw(seed, LSTM) for seed in (0, 1)}
    assert ptfile.match(lstm_to_onnx(trees[0]), trees[0], write="map.json").ok
    ptfile.convert(lstm_to_onnx(trees[1]), "out.pt", map="map.json")
    torch.testing.assert_close(torch.load("out.pt"), trees[1], rtol=0, atol=0)


def make_layers(eps):
    layers = [
        nn.Conv2d(3, 8, 3, bias=False),
        nn.Conv2d(8, 8, 3, groups=8),
        nn.ConvTranspose2d(8, 8, 2),
        nn.Conv2d(8, 8, 1),
    ]
    pairs = ((layer, nn.BatchNorm2d(8, eps, affine=layer is not layers[3])) for layer in layers)
    return nn.Sequential(*(each for pair in pairs for each in pair)).eval()


def fuse(model, state):
    model.load_state_dict(state, strict=False)
    fused = (
        fusion.fuse_conv_bn_eval(layer, norm, isinstance(layer, nn.ConvTranspose2d))
        for layer, norm in zip(model[::2], model[1::2], strict=True)
    )
    tensors = (tensor.detach() for layer in fused for tensor in (layer.weight, layer.bias))
    return {f"onnx::Conv_{at}": tensor for at, tensor in enumerate(tensors)}


def list_shapes(model):
    return {n: v.shape for n, v in model.state_dict().items() if v.is_floating_point()}


@pytest.mark.parametrize("eps", [1e-5, 1e-3, 2e-5, 1e-6, 0.03])
def test_a_folded_batch_norm_is_learnt_with_its_eps(eps):
    model = make_layers(eps)
    shapes = list_shapes(model)
    report = assert_learnt(lambda seed: draw(seed, shapes), lambda t: fuse(model, t), 1e-6)
    assert all(rule.how.endswith(f"eps {eps:g}") for rule in report.rules)


def test_a_fresh_batch_norm_that_a_cast_hides_makes_its_weight_a_guess():
    model = make_layers(1e-5).half()
    fresh = {name: value.clone() for name, value in model.state_dict().items()}
    fused = {name: value.half() for name, value in fuse(model.float(), fresh).items()}
    assert "exact" not in [statuses(fresh, fused)[f"onnx::Conv_{at}"] for at in (0, 2, 4, 6)]


def test_a_fold_may_be_permuted_and_cast():
    model = make_layers(1e-3)

    def port(state):
        fused = fuse(model, state).items()
        return {n: (v.permute(2, 3, 1, 0) if v.ndim > 1 else v).half() for n, v in fused}

    assert_learnt(lambda seed: draw(seed, list_shapes(model)), port, 1e-3)


def test_a_fold_into_a_transposed_convolution_in_groups_is_learnt():
    shapes = {"up.weight": (8, 3, 2, 2)} | {
        f"bn.{n}": (6,) for n in ("running_mean", "running_var")
    }

    def port(t):
        factors = (t["bn.running_var"] + 1e-5).rsqrt().reshape(2, 1, 3, 1, 1)
        return {"w": (t["up.weight"].unflatten(0, (2, 4)) * factors).flatten(0, 1)}

    assert_learnt(lambda seed: draw(seed, shapes), port, 1e-6)


@pytest.mark.parametrize(("rows", "dim"), [(8, 0), (1, 0), (8, 2)])
def test_a_removed_weight_norm_is_learnt_and_never_taken_for_a_factor(rows, dim):
    shapes = {"c.weight_v": (rows, 6, 5), "c.weight_g": (1, 1, 5) if dim else (rows, 1, 1)}

    def port(tree):
        return {"kernel": torch._weight_norm(*tree.values(), dim).permute(2, 1, 0)}

    assert_learnt(lambda seed: draw(seed, shapes), port, 1e-6)
    fresh = draw(0, shapes)
    fresh["c.weight_g"] = torch.norm_except_dim(fresh["c.weight_v"], 2, dim)
    assert statuses(fresh, port(fresh)) == {"kernel": "ambiguous"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_slightly_tuned_tensor_is_not_taken_for_arithmetic(dtype):
    old = draw(0, {"w": (64, 400), "norm": (64,)}, dtype)
    last = old["w"] * 2
    last[-1, -1] *= 1.02
    new = {
        "noisy": (old["w"] + 1e-4 * torch.randn(64, 400)).to(dtype) * 2,
        "decayed": old["w"] * 0.995,
        "stepped": old["norm"] + 0.005,
        "one element": last,
    }
    assert set(statuses(old, new).values()) == {"unexplained"}


def test_a_factor_that_may_come_from_the_weights_is_a_guess():
    old = draw(0, LAYER)
    assert statuses(old, {"w": old["q"] / old["q"].norm()}) == {"w": "ambiguous"}
    assert ptfile.match(old, {name: old[name] * np.e for name in "qk"}).ok


def write_gguf(tree, path, kind):
    writer, quantizer = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[kind]
    for name, value in tree.items():
        writer.add_tensor(name, gguf.quantize(value.numpy(), quantizer), raw_dtype=quantizer)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(("kind", "error"), [("Q8_0", 0.005), ("Q4_0", 0.08)])
def test_quantized_tensors_may_be_sliced_stacked_and_shuffled_on_either_side(kind, error):
    shapes = {"qkv": (96, 64), "o": (64, 64)} | {f"e.{n}": (64, 32) for n in range(12)}

    def port(t):
        parts = dict(zip("qkv", t["qkv"].split([64, 16, 16]), strict=True))
        turned = t["o"].unflatten(0, (4, 2, 8)).transpose(1, 2).flatten(0, 2)
        return parts | {"turned": turned, "all": torch.stack([t[f"e.{n}"].T for n in range(12)])}

    first, other = draw(0, shapes), draw(1, shapes)
    write_gguf(port(first), "b.gguf", kind), write_gguf(port(other), "other.gguf", kind)
    assert ptfile.match(first, "b.gguf", write="there.json").ok
    ptfile.convert(other, "there.pt", map="there.json")
    torch.testing.assert_close(torch.load("there.pt"), port(other), rtol=0, atol=0)
    assert ptfile.match("b.gguf", first, write="back.json").ok
    ptfile.convert("other.gguf", "back.pt", map="back.json")
    torch.testing.assert_close(torch.load("back.pt"), other, rtol=0, atol=error)


def test_a_source_that_torch_quantized_is_paired_with_the_dense_weight():
    dense = draw(0, LAYER)["qkv"]
    torch.save({"w": torch.quantize_per_tensor(dense, 0.005, 0, torch.qint8)}, "a.pt")
    assert ptfile.match("a.pt", {"kernel": dense.T}, write="map.json").ok
    with pytest.raises(ptfile.Error, match="not dense"):
        ptfile.convert("a.pt", "out.pt", map="map.json")
    ptfile.convert("a.pt", "out.pt", map="map.json", densify=True)
    torch.testing.assert_close(torch.load("out.pt")["kernel"], dense.T, rtol=0, atol=0.003)


TRAINED = {f"h.{n}.{part}": LAYER[part] for n in range(3) for part in ("q", "norm")}


def test_zeros_and_ones_confirm_no_source_and_no_order():
    old = draw(0, TRAINED) | {"h.0.bias": torch.zeros(24), "h.1.scale": torch.ones(24)}
    found = statuses(old, {name.upper(): value for name, value in old.items()})
    assert [name for name in found if found[name] != "exact"] == ["H.0.BIAS", "H.1.SCALE"]


def test_equal_tensors_and_equal_halves_confirm_nothing():
    old = draw(0, TRAINED)
    old |= {"h.1.q": old["h.0.q"].clone(), "gates": torch.randn(20, 9).repeat(2, 1)}
    found = statuses(old, {name.upper(): value for name, value in old.items()})
    assert [name for name in found if found[name] != "exact"] == ["H.0.Q", "H.1.Q", "GATES"]


def test_zeros_that_are_left_out_may_be_a_term_of_a_sum():
    old = draw(0, {"rnn.bias_ih": (20,)}) | {"rnn.bias_hh": torch.zeros(20)}
    assert statuses(old, {"bias": old["rnn.bias_ih"]}) == {"bias": "ambiguous"}


def test_a_trained_pair_may_keep_a_frozen_tensor_unless_its_layer_is_changed():
    old = draw(0, TRAINED) | {"h.0.bias": torch.zeros(24)}
    assert ptfile.match(old, {name: value.half() for name, value in old.items()}).ok
    swapped = old | {"h.0.q": reorder(old["h.0.q"], (1, 0))}
    assert statuses(old, swapped)["h.0.bias"] == "ambiguous"


def test_a_head_that_was_saved_as_a_copy_of_the_embedding_is_no_guess():
    old = draw(0, TRAINED | {"model.embed_tokens.weight": (50, 24)})
    old["lm_head.weight"] = old["model.embed_tokens.weight"].clone()
    report = ptfile.match(old, dict.fromkeys(["output", "token_embd"], old["lm_head.weight"]))
    assert report.ok
    assert [t.sources for t in report.tensors] == [("lm_head.weight",), (list(old)[-2],)]
