"""MLX: a stream of codes in each row of uint32, with settings that a layer's name can override."""

from __future__ import annotations

from ptfile.models.quantization.parts import Parts
from ptfile.models.quantization.schemes.base import (
    E4M3,
    E8M0,
    FLOATS,
    Decoded,
    Scheme,
    parse_dtype,
    parse_group_size,
    require_known,
    scale_blocks,
)
from ptfile.tensors.codes import reinterpret, unpack
from ptfile.tensors.dequantized import E2M1

# The bits, the group size and the type of the scales, for the modes that fix them.
FLOAT_MODES = {"mxfp4": (4, 32, E8M0), "nvfp4": (4, 16, E4M3), "mxfp8": (8, 32, E8M0)}


class Mlx(Scheme):
    name = "mlx"
    signs = ("scales",)

    def decode(self, parts: Parts) -> Decoded:
        own = self.settings.get(parts.module)
        # An override inherits nothing: what it leaves out has MLX's default.
        settings = own if isinstance(own, dict) else self.settings
        mode = require_known("mode", settings.get("mode", "affine"), ["affine", *FLOAT_MODES])
        words = parts.take("weight", ["uint32"])
        if mode == "affine":
            bits = require_known("bits", settings.get("bits", 4), range(1, 9))
            scales, biases = parts.take("scales", FLOATS), parts.take("biases", FLOATS)
            size = settings.get("group_size", 64)
            codes = unpack(words, bits, scales.shape[-1] * int(size))
            values = scale_blocks(codes, scales, parse_group_size(size), bias=biases)
            return Decoded(values, f"MLX{bits}", parse_dtype(scales.dtype))
        bits, size, scale_type = FLOAT_MODES[mode]
        require_known(f"bits for {mode}", settings.get("bits", bits), [bits])
        require_known(f"group_size for {mode}", settings.get("group_size", size), [size])
        scales = reinterpret(parts.take("scales", ["uint8"]), scale_type)
        codes = unpack(words, bits, scales.shape[-1] * size)
        if bits == 8:
            return Decoded(scale_blocks(reinterpret(codes, E4M3), scales, (1, size)), "MXFP8")
        return Decoded(scale_blocks(codes, scales, (1, size), table=E2M1), mode.upper())
