"""A quantized template: FP8 and MXFP4 are encoded, and unchanged weights keep their bytes."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ptfile
from tests.models import quantizing
from tests.models.quantizing import E4M3, LAYER, as_json, describe_compressed, spread, write

WEIGHT = f"{LAYER}.weight"
BFLOAT16 = ml_dtypes.bfloat16


def make_values(seed, *shape):
    return (np.random.default_rng(seed).normal(size=shape) / 50).astype(BFLOAT16)


def find_largest(values, block):
    sizes = np.abs(values.astype(np.float32))
    for axis, size in enumerate(block, -2):
        sizes = np.maximum.reduceat(sizes, range(0, sizes.shape[axis], size), axis)
    return sizes


def round_fp8(values, block, adjust=lambda scales: scales):
    largest = find_largest(values, block)
    scales = adjust(np.where(largest > 0, largest / np.float32(448), np.float32(1)))
    return (values.astype(np.float32) / spread(scales, block, values.shape)).astype(E4M3), scales


def in_blocks(values, **options):
    codes, scales = round_fp8(values, (16, 24), **options)
    return {"weight": codes, "weight_scale_inv": scales}


def in_powers(values):
    return in_blocks(values, adjust=lambda scales: np.exp2(np.ceil(np.log2(scales))))


def by_tensor(values):
    codes, scale = round_fp8(values, values.shape)
    return {"weight": codes, "weight_scale": scale.reshape(())}


def by_channel_in_bfloat16(values):
    scales = (find_largest(values, (1, values.shape[1])) / 448).astype(BFLOAT16)
    return {"weight": (values / scales).clip(-448, 448).astype(E4M3), "weight_scale": scales}


def by_reciprocal(values):
    scale = (np.abs(values).max() / BFLOAT16(448)).astype(np.float32)
    codes = (values * (1 / scale).astype(BFLOAT16)).clip(-448, 448).astype(E4M3)
    note = as_json({"format": "float8_e4m3fn"})
    return {"weight": codes, "weight_scale": np.array(scale), "comfy_quant": note}


BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 24]}
CHANNELS = describe_compressed("float-quantized", type="float", strategy="channel")
SCHEMES = {
    "blocks": (in_blocks, BLOCKS),
    "ue8m0": (in_powers, BLOCKS | {"scale_fmt": "ue8m0"}),
    "modelopt": (by_tensor, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "compressed-tensors": (by_channel_in_bfloat16, CHANNELS),
    "comfyui": (by_reciprocal, None),
}


def read(folder):
    return Path(folder, "model.safetensors").read_bytes()


@pytest.mark.parametrize("shape", [(40, 50), (700, 900)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_fp8_is_encoded_as_its_library_does(scheme, shape):
    encode, settings = SCHEMES[scheme]
    old, new = make_values(0, *shape), make_values(1, *shape)
    new[:16, :24] = 0
    write(Path("old"), encode(old), settings)
    ptfile.convert({WEIGHT: new}, "new/", like="old")
    assert read("new") == read(write(Path("want"), encode(new), settings))
    ptfile.convert({WEIGHT: old}, "same/", like="old")
    assert read("same") == read("old")


def test_gpt_oss_s_experts_are_encoded_in_mxfp4():
    def encode(values):
        blocks = values.astype(np.float32).transpose(0, 2, 1).reshape(2, 6, 2, 32)
        exponents = np.ceil(np.log2(np.abs(blocks).max(-1) / 6))
        codes = (blocks / np.exp2(exponents)[..., None]).astype(ml_dtypes.float4_e2m1fn)
        packed = quantizing.pack(codes.view(np.uint8), 4, np.uint8)
        return {"up_proj_blocks": packed, "up_proj_scales": (exponents + 127).astype(np.uint8)}

    new = make_values(1, 2, 64, 6)
    for folder, values in (("old", make_values(0, 2, 64, 6)), ("want", new)):
        write(Path(folder), encode(values), {"quant_method": "mxfp4"}, layer="experts")
    ptfile.convert({"experts.up_proj": new}, "new/", like="old")
    assert read("new") == read("want")


@pytest.mark.parametrize(
    "make", [quantizing.make_awq, lambda: quantizing.make_gptq(4, shuffle=True)]
)
def test_a_scheme_that_needs_calibration_takes_only_unchanged_values(make):
    parts, settings, values = make()
    write(Path("old"), parts, settings, others={"norm.weight": np.zeros(3, "f2")})
    write(Path("want"), parts, settings, others={"norm.weight": np.ones(3, "f2")})
    for source in ("want", {WEIGHT: values.astype(BFLOAT16), "norm.weight": np.ones(3)}):
        ptfile.convert(source, "new/", like="old", force=True)
        assert read("new") == read("want")
    # Far less than a step, so rounding alone would lose all of it.
    tuned = {WEIGHT: values + make_values(0, *values.shape), "norm.weight": np.ones(3)}
    with pytest.raises(ptfile.UnsupportedError, match=r"up_proj.*changed.*write a dense model"):
        ptfile.convert(tuned, "bad/", like="old")


def test_the_original_of_a_scheme_that_is_not_encoded_keeps_its_bytes():
    values = make_values(0, 40, 50).astype(np.float32)
    scales = find_largest(values, (1, 50)) / 127
    parts = {"weight": np.rint(values / scales).astype(np.int8), "weight_scale": scales}
    write(Path("old"), parts, describe_compressed("int-quantized", strategy="channel"))
    ptfile.convert({WEIGHT: values}, "new/", like="old")
    assert read("new") == read("old")
    with pytest.raises(ptfile.UnsupportedError, match="cannot encode INT8"):
        ptfile.convert({WEIGHT: values * 1.01}, "bad/", like="old")


def test_calibrated_scales_of_activations_stay_only_if_accepted():
    parts = by_tensor(make_values(0, 8, 8)) | {"input_scale": np.array(0.3, "f4")}
    write(Path("old"), parts, SCHEMES["modelopt"][1])
    with pytest.raises(ptfile.UnsupportedError, match="input_scale"):
        ptfile.convert({WEIGHT: make_values(1, 8, 8)}, "new/", like="old")
    assert ptfile.convert(
        {WEIGHT: make_values(1, 8, 8)}, "new/", like="old", accept="incomplete"
    ).ok


def test_no_scale_fits_an_infinity():
    write(Path("old"), in_blocks(make_values(0, 8, 8)), BLOCKS)
    with pytest.raises(ptfile.UnsupportedError, match=r"up_proj.*infinity"):
        ptfile.convert({WEIGHT: np.full((8, 8), np.inf, "f4")}, "new/", like="old")
