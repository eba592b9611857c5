"""Adapters that are one file, against their formulas in torch."""

import json
import tracemalloc
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ptfile
from tests.support import run

LINEAR, CONV = "blocks.0.attn.to_q", "blocks.0.conv_1"
FLAT = "lora_unet_blocks_0_attn_to_q"


@pytest.fixture(autouse=True)
def base():
    torch.manual_seed(0)
    tensors = {
        f"{LINEAR}.weight": torch.randn(6, 8),
        f"{LINEAR}.bias": torch.randn(6),
        f"{CONV}.weight": torch.randn(6, 4, 3, 3),
    }
    save_file(tensors, "base.safetensors")
    return tensors


def write(layer, pieces, path="a.safetensors", **metadata):
    save_file({layer + suffix: tensor for suffix, tensor in pieces.items()}, path, metadata)
    return path


def lora(outputs=6, inputs=8, alpha=3.0):
    """Return kohya's tensors for a layer, and the change that they stand for."""
    down, up = torch.randn(2, inputs), torch.randn(outputs, 2)
    pieces = {".lora_down.weight": down, ".lora_up.weight": up, ".alpha": torch.tensor(alpha)}
    return pieces, up @ down * alpha / 2


def folded(name=f"{LINEAR}.weight", source="base.safetensors", lora="a.safetensors", **options):
    return ptfile.load(source, lora=lora, framework="torch", **options)[name]


@pytest.mark.parametrize(
    ("layer", "down", "up"),
    [
        (FLAT, ".lora_down.weight", ".lora_up.weight"),
        (f"diffusion_model.{LINEAR}", ".lora_A.weight", ".lora_B.weight"),
        (f"transformer.{LINEAR}", ".lora_A.default.weight", ".lora_B.default.weight"),
        (LINEAR, ".lora_A", ".lora_B"),
        (f"unet.{LINEAR}", ".lora.down.weight", ".lora.up.weight"),
        ("unet.blocks.0.attn.processor.to_q", "_lora.down.weight", "_lora.up.weight"),
        (f"unet.{LINEAR}", ".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"),
    ],
)
@pytest.mark.parametrize("front", ["", "model.diffusion_model."])
def test_every_spelling_of_lora_is_folded(base, layer, down, up, front):
    save_file({front + name: tensor for name, tensor in base.items()}, "base.safetensors")
    a, b = torch.randn(2, 8), torch.randn(6, 2)
    write(layer, {down: a, up: b})
    torch.testing.assert_close(folded(f"{front}{LINEAR}.weight"), base[f"{LINEAR}.weight"] + b @ a)


def test_diffusers_metadata_gives_the_scale(base):
    a, b = torch.randn(4, 8), torch.randn(6, 4)
    config = {"unet.r": 4, "unet.lora_alpha": 1, "unet.alpha_pattern": {"to_q": 6}}
    config["unet.use_rslora"] = True
    pieces = {".lora_A.weight": a, ".lora_B.weight": b}
    write(f"unet.{LINEAR}", pieces, lora_adapter_metadata=json.dumps(config))
    torch.testing.assert_close(folded(), base[f"{LINEAR}.weight"] + 3 * b @ a)


CONVOLUTIONS = {
    "plain": (
        {"lora_down.weight": (2, 4, 3, 3), "lora_up.weight": (6, 2, 1, 1)},
        lambda down, up: up.flatten(1) @ down.flatten(1) * 1.5,
    ),
    "Tucker": (
        {
            "lora_down.weight": (2, 4, 1, 1),
            "lora_mid.weight": (2, 2, 3, 3),
            "lora_up.weight": (6, 2, 1, 1),
        },
        lambda down, mid, up: torch.einsum("jixy,rjhw,orxy->oihw", down, mid, up) * 1.5,
    ),
    "LoHa": (
        {"hada_w1_a": (6, 2), "hada_w1_b": (2, 36), "hada_w2_a": (6, 2), "hada_w2_b": (2, 36)},
        lambda a, b, c, d: (a @ b) * (c @ d) * 1.5,
    ),
    "LoKr": (
        {"lokr_w1": (2, 2), "lokr_w2_a": (3, 2), "lokr_w2_b": (2, 18)},
        lambda w1, a, b: torch.kron(w1[..., None, None], (a @ b).view(3, 2, 3, 3)) * 1.5,
    ),
    "LoKr without a rank": (
        {"lokr_w1": (2, 2), "lokr_w2": (3, 2, 3, 3)},
        lambda w1, w2: torch.kron(w1[..., None, None], w2),
    ),
    "difference": ({"diff": (6, 4, 3, 3)}, lambda difference: difference),
}


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_each_method_changes_a_convolution_by_its_formula(base, kind):
    shapes, formula = CONVOLUTIONS[kind]
    pieces = {f".{role}": torch.randn(shape) for role, shape in shapes.items()}
    write("lycoris_blocks_0_conv_1", {**pieces, ".alpha": torch.tensor(3)})
    wanted = base[f"{CONV}.weight"] - 0.5 * formula(*pieces.values()).view(6, 4, 3, 3)
    torch.testing.assert_close(folded(f"{CONV}.weight", strength=-0.5), wanted)


def test_a_bias_takes_its_difference_beside_a_lora(base):
    difference = torch.randn(6)
    write(FLAT, {**lora()[0], ".diff_b": difference})
    assert torch.equal(folded(f"{LINEAR}.bias"), base[f"{LINEAR}.bias"] + difference)


@pytest.mark.parametrize(("shape", "axis"), [((6, 1), 1), ((1, 8), 0)])
def test_dora_scales_the_sum_and_a_strength_blends_it_with_the_base(base, shape, axis):
    (pieces, change), norms, weight = lora(), torch.rand(shape), base[f"{LINEAR}.weight"]
    write(FLAT, {**pieces, ".dora_scale": norms})
    trained = (weight + change) * norms / (weight + change).norm(dim=axis, keepdim=True)
    torch.testing.assert_close(folded(strength=0.25), torch.lerp(weight, trained, 0.25))


def test_several_adapters_are_summed_and_rounded_once(base):
    weight = base[f"{LINEAR}.weight"].bfloat16()
    save_file({f"{LINEAR}.weight": weight}, "base.safetensors")
    one, two = torch.randn(2, 6, 8)
    write(FLAT, {".diff": one.clone()}, "1.safetensors")
    write(FLAT, {".diff": two.clone()}, "2.safetensors")
    flags = ["--lora", "1.safetensors", "--lora", "2.safetensors", "--strength", "-0.5,0.25"]
    run("convert", "base.safetensors", "out.safetensors", *flags)
    wanted = (weight.float() - 0.5 * one + 0.25 * two).bfloat16()
    assert torch.equal(load_file("out.safetensors")[f"{LINEAR}.weight"], wanted)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"strength": [1, 2]}, "2 numbers, for 1 adapter"),
        ({"strength": "much"}, "takes numbers"),
        ({"strength": float("nan")}, "finite"),
        ({"strength": 0}, "changes nothing"),
        ({"strength": 1, "lora": None}, "goes with"),
    ],
)
def test_strengths_are_checked(options, words):
    with pytest.raises(ptfile.UsageError, match=words):
        folded(**options)


def test_comfyui_fp8_is_decoded_first(base):
    codes, (pieces, change) = base[f"{LINEAR}.weight"].to(torch.float8_e4m3fn), lora()
    stored = {f"{LINEAR}.weight": codes, f"{LINEAR}.scale_weight": torch.tensor(0.25)}
    save_file({**stored, "scaled_fp8": torch.zeros(0, dtype=codes.dtype)}, "fp8.safetensors")
    ptfile.convert("fp8.safetensors", "out.safetensors", lora=write(FLAT, pieces), dtype="float32")
    torch.testing.assert_close(
        load_file("out.safetensors"), {f"{LINEAR}.weight": codes.float() * 0.25 + change}
    )


def test_each_part_of_a_pipeline_takes_its_own_layers(base):
    fc1 = "encoder.layers.0.fc1.weight"
    parts = {"unet": base, "vae": base, "text_encoder": {fc1: torch.randn(6, 8)}}
    parts["text_encoder_2"] = {f"text_model.{fc1}": torch.randn(6, 8)}
    for part, tensors in parts.items():
        ptfile.save(tensors, f"pipe/{part}/")
        Path(f"pipe/{part}/config.json").write_text("{}")
    index = {"_class_name": "Pipeline"} | {part: ["diffusers", "Model"] for part in parts}
    Path("pipe/model_index.json").write_text(json.dumps(index))
    pieces, change = lora()
    layers = (FLAT, "lora_te1_text_model_encoder_layers_0_fc1")
    write("", {layer + end: t.clone() for layer in layers for end, t in pieces.items()})
    run("convert", "pipe", "out/", "--lora", "a.safetensors")
    changed = {("unet", f"{LINEAR}.weight"), ("text_encoder", fc1)}
    for part, tensors in parts.items():
        wanted = {n: t + change if (part, n) in changed else t for n, t in tensors.items()}
        torch.testing.assert_close(ptfile.load(f"out/{part}", framework="torch"), wanted)
    said = run("convert", "pipe/unet", "unet/", "--lora", "a.safetensors", status=2)[1]
    assert "lora_te1_" in said and "whole pipeline" in said


@pytest.mark.parametrize(
    ("layer", "extra", "words"),
    [
        ("lora_unet_input_blocks_1_qkv", {}, "follow different namings"),
        ("lora_unet_blocks_7_attn_to_q", {}, "for another model"),
        ("lora_unet_blocks_0_conv_1", {}, "for another model"),
        (FLAT, {".surprise": torch.ones(1)}, "no known adapter method explains"),
        (FLAT, {".oft_blocks": torch.ones(1)}, "uses OFT"),
        (FLAT, {".diff": torch.ones(6, 8)}, "several updates"),
        (FLAT, {".alpha": torch.tensor(0.0)}, "alpha"),
        (FLAT, {".lora_up.weight": torch.ones(6, 3)}, "do not fit"),
        (FLAT, {".dora_scale": torch.ones(6)}, "neither of rows nor of columns"),
        (FLAT, {".dora_scale": torch.ones(5, 1)}, "5 norms"),
    ],
)
def test_what_fits_nothing_is_refused(layer, extra, words):
    write(layer, lora()[0] | extra)
    with pytest.raises(ptfile.Error, match=words):
        folded()


def test_an_encoder_in_openclip_s_naming_is_not_taken_for_another_model():
    first, second = "embedders.0.text_model.encoder.layers.0.fc1", "embedders.1.resblocks.0.c_fc"
    weight = torch.randn(6, 8)
    save_file({f"{first}.weight": weight, f"{second}.weight": torch.ones(7, 9)}, "base.safetensors")
    layers = {"te1": lora(), "te2": lora(7, 9)}
    name = "lora_{}_text_model_encoder_layers_0_fc1{}".format
    write("", {name(te, end): t for te, (own, _) in layers.items() for end, t in own.items()})
    with pytest.raises(ptfile.UsageError, match=r"OpenCLIP.*lora_te2_\*"):
        folded()
    ptfile.convert("a.safetensors", "b.safetensors", exclude="lora_te2_*")
    found = folded(f"{first}.weight", lora="b.safetensors")
    torch.testing.assert_close(found, weight + layers["te1"][1])


def test_a_flat_name_that_fits_two_tensors_is_refused(base):
    save_file({**base, "blocks.0.attn_to.q.weight": torch.ones(6, 8)}, "base.safetensors")
    with pytest.raises(ptfile.UsageError, match="may be any of"):
        folded(lora=write(FLAT, lora()[0]))


def test_a_convolution_s_update_is_never_held_whole():
    save_file({"conv.weight": torch.zeros(512, 1536, 3, 3, dtype=torch.half)}, "base.safetensors")
    shapes = {"a": (512, 2), "b": (2, 1536 * 9)}
    write("conv", {f".hada_w{n}_{x}": torch.ones(s) for n in (1, 2) for x, s in shapes.items()})
    tracemalloc.start()
    try:
        ptfile.convert("base.safetensors", "out.safetensors", lora="a.safetensors", threads=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 512 * 1536 * 9 * 4
    assert (load_file("out.safetensors")["conv.weight"] == 4).all()
