"""The table of schemes. A scheme is one module, and one row."""

from __future__ import annotations

from ptfile.models.quantization.schemes.awq import Awq
from ptfile.models.quantization.schemes.base import Scheme
from ptfile.models.quantization.schemes.bitsandbytes import Bitsandbytes
from ptfile.models.quantization.schemes.compressed_tensors import CompressedTensors
from ptfile.models.quantization.schemes.fp8 import FbgemmFp8, Fp8, Mxfp8
from ptfile.models.quantization.schemes.gptq import AutoRound, Gptq
from ptfile.models.quantization.schemes.mlx import Mlx
from ptfile.models.quantization.schemes.modelopt import ModelOpt
from ptfile.models.quantization.schemes.mxfp4 import Mxfp4
from ptfile.models.quantization.schemes.torchao import Torchao

# By `quant_method`. ComfyUI and ONNX have no config: the file itself tells of them.
SCHEMES: dict[str, type[Scheme]] = {
    "auto-round": AutoRound,
    "awq": Awq,
    "bitsandbytes": Bitsandbytes,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": FbgemmFp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "mlx": Mlx,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
    "mxfp8": Mxfp8,
    "torchao": Torchao,
}
# The parts that show a layer to have one of these schemes. A `scale` alone is too common a name.
SIGNS = tuple(sorted({sign for scheme in SCHEMES.values() for sign in scheme.signs} - {"scale"}))
ALIASES = {
    "auto_round": "auto-round",
    "intel/auto-round": "auto-round",
    "bitsandbytes_4bit": "bitsandbytes",
    "bitsandbytes_8bit": "bitsandbytes",
    "compressed_tensors": "compressed-tensors",
    "modelopt_fp4": "modelopt",
}
