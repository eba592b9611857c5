"""Small encoders that pack codes as the quantizers do, written apart from the product's decoders."""

import json

import ml_dtypes
import numpy as np

import ptfile
from ptfile.models.quantization import find_quantization

LAYER = "model.layers.0.mlp.up_proj"
E4M3 = ml_dtypes.float8_e4m3fn
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def make_codes(bits, *shape):
    return np.random.default_rng([bits, *shape]).integers(0, 2**bits, shape)


def make_scales(*shape, dtype=np.float32):
    return np.random.default_rng([9, *shape]).uniform(0.5, 2, shape).astype(dtype)


def make_fp8(*shape):
    return (np.random.default_rng(shape).normal(size=shape) * 50).astype(E4M3)


def pack(codes, bits, dtype=np.int32, axis=-1, whole_codes=False):
    """Pack each row as one little-endian integer."""
    rows, size = np.moveaxis(codes, axis, -1), np.dtype(dtype).itemsize
    each = 32 // bits
    places = [
        i // each * 32 + i % each * bits if whole_codes else i * bits for i in range(rows.shape[-1])
    ]
    length = -(-(places[-1] + bits) // (8 * size)) * size
    data = b"".join(
        sum(int(code) << at for code, at in zip(row, places, strict=True)).to_bytes(
            length, "little"
        )
        for row in rows.reshape(-1, rows.shape[-1])
    )
    words = np.frombuffer(data, dtype).reshape(*rows.shape[:-1], -1)
    return np.ascontiguousarray(np.moveaxis(words, -1, axis))


def spread(scales, block, shape):
    """Give every element the scale of its block."""
    rows, columns = np.arange(shape[-2]) // block[0], np.arange(shape[-1]) // block[1]
    return scales.astype(np.float32)[..., rows[:, None], columns]


def as_json(value):
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def write(folder, parts, settings=None, *, layer=LAYER, others=(), metadata=None, config=()):
    """Write a model of one layer. Without `settings` or `config`, it has no config."""
    tensors = {f"{layer}.{part}": value for part, value in parts.items()} | dict(others)
    folder.mkdir(exist_ok=True)
    ptfile.save(tensors, folder / "model.safetensors", metadata=metadata)
    config = dict(config) | ({"quantization_config": settings} if settings else {})
    if config:
        (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    return folder


def decode(source, **options):
    """Give the dense model, as arrays."""
    with ptfile.open(source, **options) as checkpoint:
        found = find_quantization(checkpoint)
        for layer in found.layers.values():
            if layer.error:
                raise layer.error
        gone = {*found.dropped, *(part for layer in found.layers.values() for part in layer.parts)}
        dense = {name: tensor for name, tensor in checkpoint.items() if name not in gone}
        dense |= {name: layer.tensor for name, layer in found.layers.items()}
        return {name: tensor.numpy() for name, tensor in dense.items()}


def assert_decodes(source, wanted, name=f"{LAYER}.weight", **options):
    dense = decode(source, **options)
    assert list(dense) == [name]
    np.testing.assert_array_equal(dense[name], np.asarray(wanted, np.float32), strict=True)


def make_gptq(bits, size=32, format="gptq", shuffle=False, zeros=None):
    """Give the parts, the settings and the values of a layer of 64 by 96."""
    count = 1 if size == -1 else -(-96 // size)
    codes, scales = make_codes(bits, 96, 64), make_scales(count, 64, dtype=np.float16)
    zeros = make_codes(bits, count, 64) if zeros is None else np.full((count, 64), zeros)
    groups = np.arange(96, dtype=np.int32) // (96 if size == -1 else size)
    groups = np.random.default_rng(0).permutation(groups) if shuffle else groups
    qzeros = pack(zeros, bits)
    if format == "gptq" and bits == 3:
        qzeros = pack((zeros - 1) % 8, 3)
    elif format == "gptq":
        qzeros = qzeros - pack(np.ones_like(zeros), bits)
    parts = {"qweight": pack(codes, bits, axis=0), "qzeros": qzeros, "scales": scales}
    settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": shuffle}
    values = (codes - zeros[groups]).astype(np.float32) * scales[groups].astype(np.float32)
    return parts | {"g_idx": groups}, settings | {"checkpoint_format": format}, values.T


def make_awq():
    codes, zeros = make_codes(4, 96, 16), make_codes(4, 3, 16)
    scales, order = make_scales(3, 16, dtype=np.float16), [0, 2, 4, 6, 1, 3, 5, 7]
    order += [8 + place for place in order]
    parts = {"qweight": pack(codes[:, order], 4), "qzeros": pack(zeros[:, order], 4)}
    values = (codes - zeros.repeat(32, 0)).astype(np.float32) * scales.repeat(32, 0)
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    return parts | {"scales": scales}, settings, values.T


def make_block_fp8(scale_name="weight_scale_inv"):
    codes, scales = make_fp8(20, 13), make_scales(2, 2)
    settings = {"quant_method": "fp8", "weight_block_size": [16, 8]}
    values = codes.astype(np.float32) * spread(scales, (16, 8), codes.shape)
    return {"weight": codes, scale_name: scales}, settings, values


def describe_compressed(format, targets=("Linear",), **weights):
    group = {"targets": list(targets), "weights": weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}}


def make_packed(bits, symmetric=True, whole_codes=False, columns=200):
    shape = (45, columns)
    count = -(-columns // 32)
    codes, scales = make_codes(bits, *shape), make_scales(45, count)
    zeros = np.full(scales.shape, 2 ** (bits - 1)) if symmetric else make_codes(bits, 45, count)
    parts = {"weight_packed": pack(codes, bits, whole_codes=whole_codes), "weight_scale": scales}
    parts["weight_shape"] = np.array(shape)
    if not symmetric:
        parts["weight_zero_point"] = pack(zeros, bits, axis=0, whole_codes=whole_codes)
    weights = {"num_bits": bits, "symmetric": symmetric, "strategy": "group", "group_size": 32}
    steps = codes.astype(np.float32) - spread(zeros, (1, 32), shape)
    values = steps * spread(scales, (1, 32), shape)
    return parts, describe_compressed("pack-quantized", **weights), values


def make_nf4(nested=False):
    shape, table = (7, 33), np.linspace(-1, 1, 16, dtype=np.float32)
    codes, absmax = make_codes(4, 232), make_scales(4)
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float16", "shape": shape}
    parts = {"weight": (codes[::2] << 4 | codes[1::2]).astype(np.uint8)[:, None]}
    parts |= {"weight.absmax": absmax, "weight.quant_map": table}
    if nested:
        small, levels, outer = make_codes(8, 4).astype(np.uint8), make_scales(256), make_scales(2)
        absmax = levels[small] * outer.repeat(2) + np.float32(0.25)
        state |= {"nested_blocksize": 2, "nested_offset": 0.25}
        parts |= {"weight.absmax": small, "weight.nested_quant_map": levels}
        parts["weight.nested_absmax"] = outer
    parts["weight.quant_state.bitsandbytes__nf4"] = as_json(state)
    return parts, None, (table[codes] * absmax.repeat(64)[:232])[:231].reshape(shape)


def make_comfy_nvfp4(rows=144, columns=80):
    """Give a layer of 144 by 80, of which `rows` and `columns` are not padding."""
    codes, scales = make_codes(4, 144, 80), make_scales(144, 5, dtype=E4M3)
    codes[rows:], codes[:, columns:] = 0, 0
    tiled = np.zeros(256 * 8, E4M3)
    for (r, c), scale in np.ndenumerate(scales):
        tiled[(r // 128 * 2 + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scale
    parts = {
        "weight": (codes[:, ::2] << 4 | codes[:, 1::2]).astype(np.uint8),
        "weight_scale": tiled.reshape(256, 8),
        "weight_scale_2": np.array(0.3, np.float32),
        "comfy_quant": as_json({"format": "nvfp4"}),
    }
    return parts, None, E2M1[codes] * (spread(scales, (1, 16), codes.shape) * np.float32(0.3))
