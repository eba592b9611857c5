"""Each scheme's tensors decode to the weights that they stand for."""

import json

import numpy as np
import pytest

import ptfile
from ptfile.models.quantization import find_quantization
from tests.models.quantizing import (
    E2M1,
    E4M3,
    LAYER,
    as_json,
    assert_decodes,
    decode,
    describe_compressed,
    make_awq,
    make_block_fp8,
    make_codes,
    make_comfy_nvfp4,
    make_fp8,
    make_gptq,
    make_nf4,
    make_packed,
    make_scales,
    pack,
    spread,
    write,
)

EXPERTS = "model.layers.0.mlp.experts"
ONE = np.array(1.5, np.float32)
LAYOUTS = [
    *((make_gptq, bits, 32, format) for bits in (2, 3, 4, 8) for format in ("gptq", "gptq_v2")),
    (make_gptq, 4, -1),
    (make_gptq, 4, 64),
    (make_gptq, 4, 16, "gptq", True),
    (make_awq,),
    *((make_block_fp8, name) for name in ("weight_scale_inv", "scale", "qscale_weight")),
    *((make_packed, bits, symmetric) for bits in range(2, 9) for symmetric in (True, False)),
    *((make_packed, bits, False, True) for bits in (3, 5, 6, 7)),
    (make_nf4,),
    (make_nf4, True),
    (make_comfy_nvfp4,),
]


@pytest.mark.parametrize("case", LAYOUTS, ids=lambda case: f"{case[0].__name__}{case[1:]}")
def test_a_layout_decodes_to_its_values(case, tmp_path):
    parts, settings, values = case[0](*case[1:])
    assert_decodes(write(tmp_path, parts, settings), values)


@pytest.mark.parametrize("shape", [(), (1,), (6,), (6, 1)])
@pytest.mark.parametrize(
    "settings", [None, {"quant_method": "fp8"}, {"quant_method": "fbgemm_fp8"}]
)
def test_fp8_by_tensor_or_channel_needs_no_block_size(shape, settings, tmp_path):
    codes, scale = make_fp8(6, 6), np.asarray(make_scales(*shape))
    write(tmp_path, {"weight": codes, "weight_scale": scale, "input_scale": ONE}, settings)
    assert_decodes(tmp_path, codes.astype(np.float32) * scale.reshape(-1, 1))


def test_stacked_experts_each_have_their_own_blocks(tmp_path):
    codes, scales, bias = make_fp8(3, 20, 13), make_scales(3, 2, 2), make_scales(3, 20)
    parts = {"up_proj": codes, "up_proj_scale_inv": scales, "up_proj_bias": bias}
    parts |= {"up_proj_activation_scale": make_scales(3), "gate_up_proj": bias}
    dense = decode(write(tmp_path, parts, make_block_fp8()[1], layer=EXPERTS))
    assert {name.rpartition(".")[2] for name in dense} == {
        "up_proj",
        "up_proj_bias",
        "gate_up_proj",
    }
    wanted = codes.astype(np.float32) * spread(scales, (16, 8), codes.shape)
    np.testing.assert_array_equal(dense[f"{EXPERTS}.up_proj"], wanted)


def test_gpt_oss_experts_equal_those_of_transformers(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = make_codes(8, 3, 5, 2, 16).astype(np.uint8)
    scales = make_codes(3, 3, 5, 2).astype(np.uint8) + 123
    wanted = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
    parts = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    write(tmp_path, parts, {"quant_method": "mxfp4"}, layer=EXPERTS)
    assert_decodes(tmp_path, wanted.float().numpy(), f"{EXPERTS}.down_proj")


@pytest.mark.parametrize(
    ("mode", "bits", "size"),
    [
        *(("affine", bits, 32) for bits in (2, 3, 5, 6, 8)),
        ("mxfp4", 4, 32),
        ("mxfp8", 8, 32),
        ("nvfp4", 4, 16),
    ],
)
def test_stacked_mlx_layers_with_their_own_settings_equal_those_of_mlx(mode, bits, size, tmp_path):
    mx = pytest.importorskip("mlx.core")
    own = {"group_size": size, "bits": bits, "mode": mode}
    stored = mx.quantize(mx.array(make_scales(2, 5, 96) - 1), **own)
    parts = dict(zip(("weight", "scales", "biases"), map(np.array, stored), strict=False))
    write(tmp_path, parts, config={"quantization": {"group_size": 64, "bits": 4, LAYER: own}})
    wanted = np.array(mx.dequantize(*stored, **own, dtype=mx.float32))
    np.testing.assert_allclose(decode(tmp_path)[f"{LAYER}.weight"], wanted, rtol=0, atol=2e-7)


def test_nvfp4_divides_in_compressed_tensors_and_multiplies_in_modelopt(tmp_path):
    codes, scales = make_codes(4, 5, 48), make_scales(5, 3, dtype=E4M3)
    packed, wide = pack(codes, 4, np.uint8), spread(scales, (1, 16), codes.shape)
    parts = {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": ONE}
    settings = describe_compressed("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16)
    assert_decodes(write(tmp_path / "a", parts, settings), E2M1[codes] * (wide / ONE))
    folder = write(
        tmp_path / "b", {"weight": packed, "weight_scale": scales, "weight_scale_2": ONE}
    )
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert_decodes(folder, E2M1[codes] * (wide * ONE))


def test_integer_codes_beside_fp8_are_mxfp4(tmp_path):
    codes, powers = make_codes(4, 5, 64), make_codes(3, 5, 2)
    parts = {"weight": pack(codes, 4, np.int8), "scale": (powers + 127).astype(np.uint8)}
    write(tmp_path, parts, make_block_fp8()[1])
    assert_decodes(tmp_path, E2M1[codes] * spread(2.0**powers, (1, 32), codes.shape))


def test_a_compressed_layer_follows_its_group_index(tmp_path):
    parts, settings, _ = make_packed(4, columns=64)
    groups = np.random.default_rng(0).permutation(np.arange(64, dtype=np.int32) // 32)
    write(tmp_path, parts | {"weight_g_idx": groups}, settings)
    assert_decodes(tmp_path, (make_codes(4, 45, 64) - 8) * parts["weight_scale"][:, groups])


@pytest.mark.parametrize(("version", "whole_codes"), [("0.12.2", True), ("0.21.0", False)])
def test_the_version_decides_where_both_packings_fit(version, whole_codes, tmp_path):
    parts, settings, values = make_packed(3, True, whole_codes, columns=20)
    assert_decodes(write(tmp_path, parts, settings | {"version": version}), values)


@pytest.mark.parametrize("target", [LAYER, r"re:.*layers\.\d+\.mlp\.(up|down)_proj$"])
def test_a_name_or_a_pattern_goes_before_a_class(target, tmp_path):
    parts, settings, values = make_packed(4)
    own = settings["config_groups"]["g"] | {"targets": [target]}
    settings["config_groups"] = {**make_packed(8)[1]["config_groups"], "own": own}
    assert_decodes(write(tmp_path, parts, settings), values)


def test_gptq_reads_its_own_file_and_its_overrides(tmp_path):
    parts, _, values = make_gptq(8)
    dynamic = {"-:.*down_proj": {}, r"+:.*\.0\..*up_proj": {"bits": 8, "group_size": 32}}
    settings = {"bits": 4, "group_size": 128, "dynamic": dynamic}
    (write(tmp_path, parts) / "quantize_config.json").write_text(json.dumps(settings))
    assert_decodes(tmp_path, values)


@pytest.mark.parametrize(
    ("packing", "case"),
    [
        ("auto_round:auto_gptq", (make_gptq, 4)),
        ("auto_round", (make_gptq, 4, 32, "gptq_v2")),
        ("auto_round:auto_awq", (make_awq,)),
    ],
)
def test_auto_round_follows_its_packing_format(packing, case, tmp_path):
    parts, _, values = case[0](*case[1:])
    parts.pop("g_idx", None)
    settings = {
        "quant_method": "auto-round",
        "packing_format": packing,
        "bits": 2,
        "group_size": 32,
    }
    assert_decodes(
        write(tmp_path, parts, settings | {"extra_config": {LAYER: {"bits": 4}}}), values
    )


def test_gpt2_gets_its_conv1d_layout_back(tmp_path):
    parts, settings, values = make_gptq(4)
    write(tmp_path, parts, settings, layer="h.0.mlp.c_fc", config={"model_type": "gpt2"})
    assert_decodes(tmp_path, values.T, "h.0.mlp.c_fc.weight")


def test_bitsandbytes_int8_needs_no_config(tmp_path):
    codes, rows = make_codes(8, 4, 9).astype(np.int8), make_scales(4)
    write(tmp_path, {"weight": codes, "SCB": rows, "weight_format": np.zeros((), np.uint8)})
    assert_decodes(tmp_path, codes * rows[:, None] * np.float32(1 / 127))


def test_torchao_is_read_from_the_metadata_which_then_goes(tmp_path):
    codes, zeros = make_codes(4, 4, 8).astype(np.int8), make_codes(4, 4, 2).astype(np.int8)
    parts = {
        "_weight_qdata": codes,
        "_weight_scale": make_scales(4, 2),
        "_weight_zero_point": zeros,
    }
    entry = {"_type": "Int8Tensor", "_data": {"block_size": [1, 4]}}
    entry["_tensor_data_names"] = ["qdata", "scale", "zero_point"]
    metadata = {f"{LAYER}.weight": json.dumps(entry), "tensor_names": "[]"}
    write(tmp_path, parts, metadata=metadata | {"author": "me"})
    assert_decodes(tmp_path, (codes - zeros.repeat(4, 1)) * make_scales(4, 2).repeat(4, 1))
    with ptfile.open(tmp_path) as checkpoint:
        assert set(find_quantization(checkpoint).metadata_keys) == set(metadata)


def test_comfyui_drops_its_marker_and_cuts_padding_that_a_bias_shows(tmp_path):
    codes = make_fp8(4, 4)
    parts = {"weight": codes, "scale_weight": ONE, "scale_input": ONE}
    write(tmp_path / "a", parts, others={"model.scaled_fp8": np.zeros(0, E4M3)})
    assert_decodes(tmp_path / "a", codes.astype(np.float32) * ONE)
    parts, _, values = make_comfy_nvfp4(rows=140)
    dense = decode(write(tmp_path / "b", parts | {"bias": make_scales(140)}))
    np.testing.assert_array_equal(dense[f"{LAYER}.weight"], values[:140])


def test_parts_may_lie_in_different_shards(tmp_path):
    parts, settings, values = make_gptq(4)
    files = {f"{LAYER}.{p}": f"model-0000{i}-of-00004.safetensors" for i, p in enumerate(parts, 1)}
    for (name, file), value in zip(files.items(), parts.values(), strict=True):
        ptfile.save({name: value}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    assert_decodes(tmp_path, values)


@pytest.mark.parametrize(
    ("key", "name"), [("model.layers", "0.mlp.up_proj.weight"), (LAYER, "weight")]
)
def test_a_key_shortens_the_names_but_not_the_search(key, name, tmp_path):
    parts, settings, values = make_gptq(8)
    settings |= {"bits": 4, "dynamic": {"model.layers.0": {"bits": 8}}}
    assert_decodes(write(tmp_path, parts, settings), values, name, key=key)


def test_a_key_may_end_at_the_codes(tmp_path):
    parts, settings, values = make_block_fp8()
    (found,) = decode(write(tmp_path, parts, settings), key=f"{LAYER}.weight").values()
    np.testing.assert_array_equal(found, values)


def test_it_tells_what_a_dense_copy_leaves_out(tmp_path):
    parts, settings, _ = make_block_fp8()
    others = {"attn.k_scale": ONE, "attn.q_scale": make_scales(8), "norm.scale": make_scales(8)}
    text = {"dtype": "bfloat16", "quantization_config": settings}
    write(tmp_path, parts | {"input_scale": ONE}, others=others, config={"text_config": text})
    with ptfile.open(tmp_path) as checkpoint:
        found = find_quantization(checkpoint)
    assert (found.scheme, found.dtype) == ("fp8", "bfloat16")
    assert set(found.dropped) == {"attn.k_scale", f"{LAYER}.input_scale"}
    assert found.config_keys == ("text_config.quantization_config",)


@pytest.mark.parametrize(
    "parts",
    [
        {"weight": make_scales(4, 4), "weight_scale": ONE, "k_scale": ONE, "scales": ONE},
        {"weight": make_scales(4), "scale": make_scales(4), "logit_scale": ONE},
        {"mask": np.ones((4, 4), np.uint8), "scale": ONE, "ids": np.ones((4, 4), np.int32)},
        {"scale": ONE, "zero_point": np.zeros(1, np.int32)},
        {"weight": make_fp8(4, 4), "bias": make_scales(4)},
        {"state1": np.ones((4, 4), np.uint8), "absmax1": ONE, "qmap1": make_scales(256)},
        {"exp_avg.codes": np.ones((4, 4), np.uint8), "exp_avg.scale": ONE},
        {"note": as_json({}), "weight": make_scales(4, 4), "weight_scale": ONE},
    ],
    ids=", ".join,
)
def test_names_that_only_resemble_a_quantizers_are_left_alone(parts, tmp_path):
    with ptfile.open(write(tmp_path, parts, config={"dtype": "float32"})) as checkpoint:
        assert find_quantization(checkpoint) is None
