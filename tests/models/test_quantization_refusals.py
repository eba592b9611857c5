"""What is not understood is refused by name, and its codes are never given as weights."""

import numpy as np
import pytest

import ptfile
from ptfile.models.quantization import find_quantization
from tests.models.quantizing import (
    LAYER,
    as_json,
    decode,
    make_awq,
    make_block_fp8,
    make_comfy_nvfp4,
    make_fp8,
    make_gptq,
    make_nf4,
    make_packed,
    make_scales,
    write,
)

FP8, GPTQ, AWQ, PACKED, NF4 = make_block_fp8(), make_gptq(4), make_awq(), make_packed(4), make_nf4()
COMFY, STATE = make_comfy_nvfp4(), "weight.quant_state.bitsandbytes__nf4"
HUGE = as_json({"quant_type": "nf4", "blocksize": 2**60, "shape": [2**20, 2**20]})
FP8_NOTE = as_json({"format": "float8_e4m3fn"})
# The words of the refusal, a sound layer, and the changes to its parts and to its settings.
FAULTS = [
    ("pre_quant_scale", FP8, {"pre_quant_scale": make_scales(13)}, {}),
    ("_pre_quant_scale", FP8, {"input_quantizer._pre_quant_scale": make_scales(13)}, {}),
    ("rotation.weight", FP8, {"rotation.weight": make_scales(13, 13)}, {}),
    ("weight_scale_inv is missing", FP8, {"weight_scale_inv": None}, {}),
    ("weight is missing", FP8, {"weight": None}, {}),
    ("weight is float32", FP8, {"weight": make_scales(20, 13)}, {}),
    ("blocks need", FP8, {}, {"weight_block_size": [4, 4]}),
    ("one scale", FP8, {"weight_scale_inv": make_scales(1)}, {}),
    ("size of a block", FP8, {}, None),
    ("do not describe", FP8, {}, {"weight_block_size": 128}),
    ("quant_method is 'quark'", FP8, {}, {"quant_method": "quark"}),
    ("no config says how", GPTQ, {}, None),
    ("'marlin'", GPTQ, {}, {"checkpoint_format": "marlin"}),
    ("'gptq_p'", GPTQ, {}, {"checkpoint_format": "gptq_p"}),
    ("bits is 5", GPTQ, {}, {"bits": 5}),
    ("codes of 8 bits", GPTQ, {}, {"bits": 8}),
    ("rotation", GPTQ, {}, {"rotation": "hadamard"}),
    ("g_idx is missing", GPTQ, {"g_idx": None}, {"desc_act": True}),
    ("too long", GPTQ, {}, {"dynamic": {"(a+)+b": {}}}),
    ("must be 8", make_gptq(4, zeros=8), {}, {"sym": True, "checkpoint_format": "gptq_v2"}),
    ("'gemv'", AWQ, {}, {"version": "gemv"}),
    ("qweight is missing", AWQ, {"qweight": None, "qzeros": None}, {}),
    ("no config says how", PACKED, {}, None),
    ("transform_config", PACKED, {}, {"transform_config": {"config_groups": {"u": {}}}}),
    ("sparse-24-bitmask", PACKED, {}, {"sparsity_config": {"format": "sparse-24-bitmask"}}),
    ("marlin-24", PACKED, {}, {"format": "marlin-24"}),
    ("does not hold", PACKED, {"weight_shape": np.array([45, 2**40])}, {}),
    ("weight_shape", PACKED, {"weight_shape": np.array([2**40, 200])}, {}),
    ("up_proj.weight. lies beside", PACKED, {"weight": make_scales(45, 200)}, {}),
    ("zero_point is missing", make_packed(4, False), {"weight_zero_point": None}, {}),
    ("both of the ways", make_packed(3, columns=20), {}, {}),
    ("does not hold", NF4, {STATE: HUGE}, None),
    ("not valid JSON", NF4, {STATE: np.zeros(3, np.uint8)}, None),
    ("quant_map is missing", NF4, {"weight.quant_map": None}, None),
    ("convrot", COMFY, {"comfy_quant": as_json({"format": "nvfp4", "convrot": True})}, None),
    ("padded", make_comfy_nvfp4(columns=70), {}, None),
    ("padded", make_comfy_nvfp4(rows=140), {}, None),
    (
        "no config",
        ({"codes": np.ones((4, 4), np.int16), "codebooks": make_scales(4)}, None),
        {},
        None,
    ),
    (
        "no config",
        ({"weight": np.ones((4, 4), np.int8), "weight_scale": make_scales(1)}, None),
        {},
        None,
    ),
    ("is missing", ({"up_proj": np.ones((2, 4, 4), np.int8)}, FP8[1]), {}, {}),
    ("is missing", ({"up_proj": make_fp8(2, 4, 4)}, FP8[1]), {}, {}),
    ("torchao's types", ({"_weight_qdata": make_fp8(4, 4)}, None), {}, None),
    ("input_scale. lies beside", GPTQ, {"input_scale": make_scales(96)}, {}),
    ("qweight is missing", GPTQ, {"qweight": None, "qzeros": None, "g_idx": None}, {}),
    ("method is 'qqq'", GPTQ, {}, {"method": "qqq"}),
    ("weight is float32", make_block_fp8("scale"), {"weight": make_scales(20, 13)}, {}),
    ("must be 0", PACKED, {"weight_zero_point": np.full((45, 7), 3, np.int8)}, {}),
    ("divides an activation", ({"scales": make_scales(8)}, AWQ[1]), {}, {}),
    ("scale is missing", ({"weight": make_fp8(4, 4), "comfy_quant": FP8_NOTE}, None), {}, None),
    ("'spinquant'", ({"weight": make_scales(4, 4)}, {"quant_method": "spinquant"}), {}, {}),
]


@pytest.mark.parametrize(
    ("words", "layer", "parts", "settings"), FAULTS, ids=[f[0] for f in FAULTS]
)
def test_a_fault_is_named(words, layer, parts, settings, tmp_path):
    parts = {part: value for part, value in (layer[0] | parts).items() if value is not None}
    write(tmp_path, parts, None if settings is None else layer[1] | settings)
    with pytest.raises(ptfile.Error, match=words):
        decode(tmp_path)


def test_a_refused_layer_cannot_be_read_and_leaves_the_others_readable(tmp_path):
    write(tmp_path, FP8[0], FP8[1], others={"broken.weight": make_fp8(4, 4)})
    with ptfile.open(tmp_path) as checkpoint:
        layers = find_quantization(checkpoint).layers
        np.testing.assert_array_equal(layers[f"{LAYER}.weight"].tensor.numpy(), FP8[2])
        with pytest.raises(ptfile.CorruptError, match=r"'broken.weight'.* is missing"):
            layers["broken.weight"].tensor.numpy()


def test_a_broken_config_is_the_cause_that_is_named(tmp_path):
    (write(tmp_path, GPTQ[0]) / "config.json").write_text("{")
    with pytest.raises(ptfile.CorruptError, match="not valid JSON") as caught:
        decode(tmp_path / "model.safetensors")
    assert LAYER not in str(caught.value)


def test_a_view_cannot_repeat_a_few_codes_into_a_huge_weight(tmp_path):
    import torch

    codes = torch.zeros(1, dtype=torch.int8).expand(2**20, 2**20)
    torch.save({"a.weight": codes, "a.SCB": torch.ones(1).expand(2**20)}, tmp_path / "a.pt")
    with pytest.raises(ptfile.LimitError):
        ptfile.open(tmp_path / "a.pt", densify=True)


def test_two_files_that_give_different_formats_are_refused(tmp_path):
    (write(tmp_path, *GPTQ[:2]) / "quantize_config.json").write_text(
        '{"checkpoint_format": "gptq_v2"}'
    )
    with pytest.raises(ptfile.CorruptError, match="differ in checkpoint_format"):
        decode(tmp_path)


def test_towers_with_different_quantizers_are_refused(tmp_path):
    def write_towers(**changes):
        settings = {"text_config": GPTQ[1], "vision_config": GPTQ[1] | changes}
        towers = {key: {"quantization_config": each} for key, each in settings.items()}
        return write(tmp_path, GPTQ[0], config=towers)

    assert decode(write_towers(modules_to_not_convert=["head"]))
    with pytest.raises(ptfile.UnsupportedError, match="quantizers that differ"):
        decode(write_towers(checkpoint_format="gptq_v2"))


@pytest.mark.parametrize("parts", [PACKED[0], {"weight": make_scales(4, 4)}], ids=["codes", "none"])
def test_no_filter_gets_past_a_rotation(parts, tmp_path):
    settings = PACKED[1] | {"transform_config": {"config_groups": {"u": {}}}}
    write(tmp_path, parts, settings, others={"z.weight": make_scales(4, 4)})
    with pytest.raises(ptfile.UnsupportedError, match="rotated"):
        ptfile.load(tmp_path, densify=True, include="z.weight")


def test_codes_beside_a_sibling_of_unknown_name_are_neither_decoded_nor_cast(tmp_path):
    write(tmp_path, make_block_fp8("weight_sf")[0])
    with pytest.raises(ptfile.UnsupportedError, match="unknown quantizer"):
        ptfile.load(tmp_path, densify=True)
    assert ptfile.load(tmp_path, dtype="bfloat16")[f"{LAYER}.weight"].dtype.itemsize == 1


def test_a_weight_format_in_text_is_checked_and_left_out(tmp_path):
    import torch

    layer = torch.nn.Linear(2, 2, bias=False).state_dict()
    layer.update(weight=torch.ones(2, 2, dtype=torch.int8), SCB=torch.ones(2), weight_format="row")
    torch.save(layer, tmp_path / "a.pt")
    assert list(ptfile.load(tmp_path / "a.pt", densify=True)) == ["weight"]
    layer["weight_format"] = "col_ampere"
    torch.save(layer, tmp_path / "a.pt")
    with pytest.raises(ptfile.UnsupportedError, match="col_ampere"):
        ptfile.load(tmp_path / "a.pt", densify=True)
