"""What is timed. Each contender runs in a fresh process: `python contenders.py NAME SOURCE OUT [DTYPE]`.

A contender does its imports and set-up, and returns the call to time. The process says that it is
ready, waits for its input to close, and prints the call's seconds and its own peak memory.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

PTFILE = os.path.join(os.path.dirname(sys.executable), "ptfile")
SHARD_BYTES = 625 * 4096  # as in `expert_models`
DENSITY = 0.5  # of TIES and DARE
TORCH_LS = """import sys, torch
for name, tensor in torch.load(sys.argv[1], mmap=True).items():
    print(name, tensor.dtype, list(tensor.shape))"""


def _ptfile(name):
    """The call, with the libraries that it would import on first use already imported."""
    import ml_dtypes  # noqa: F401

    import ptfile

    return getattr(ptfile, name)


def _command(*words):
    return lambda: subprocess.run(words, check=True, capture_output=True)


def ptfile_shapes(source, out):
    from ptfile import open

    return lambda: [tensor.shape for tensor in open(source).values()]


def ptfile_shapes_beside_torch(source, out):
    import torch  # noqa: F401

    return ptfile_shapes(source, out)


def ztensor_shapes(source, out):
    import ztensor

    return lambda: [tensor.shape for tensor in ztensor.open(source).values()]


def torch_shapes(source, out):
    import torch

    return lambda: [tensor.shape for tensor in torch.load(source, mmap=True).values()]


def ptfile_load(source, out):
    load = _ptfile("load")
    return lambda: load(source)


def torch_load(source, out):
    import torch

    return lambda: torch.load(source)


def ptfile_load_some(source, out):
    load = _ptfile("load")
    return lambda: load(source, include="*.w1.weight")


def torch_load_some(source, out):
    import torch

    return lambda: {n: t for n, t in torch.load(source).items() if n.endswith(".w1.weight")}


def ztensor_load(source, out):
    import ztensor

    return lambda: {name: tensor.tobytes() for name, tensor in ztensor.open(source).items()}


def bare_readinto(source, out):
    import numpy as np

    def read():
        buffer = np.empty(os.path.getsize(source), np.uint8)
        with open(source, "rb", buffering=0) as file:
            file.readinto(buffer)
        return buffer

    return read


def ptfile_contiguous(source, out):
    open_checkpoint = _ptfile("open")
    return lambda: open_checkpoint(source)["weight"].numpy()


def torch_contiguous(source, out):
    import torch

    return lambda: torch.load(source)["weight"].contiguous()


def ptfile_convert(source, out):
    from ptfile import convert

    return lambda: convert(source, f"{out}/model.safetensors")


def ptfile_convert_command(source, out):
    return _command(PTFILE, "convert", source, f"{out}/model.safetensors")


def cp(source, out):
    return _command("cp", source, f"{out}/copy")


def torch_convert(source, out, dtype=None):
    import torch
    from safetensors.torch import save_file

    def convert():
        tensors = torch.load(source, mmap=True).items()
        cast = ((n, t.to(getattr(torch, dtype)) if dtype else t) for n, t in tensors)
        save_file({name: tensor.contiguous() for name, tensor in cast}, f"{out}/model")

    return convert


def ptfile_cast(source, out, dtype):
    convert = _ptfile("convert")
    return lambda: convert(source, f"{out}/model.safetensors", dtype=dtype)


def ptfile_shards(source, out, work):
    """Work on the models of `expert_models`. An output has as many shards as its source."""
    base, target = f"{source}/base", f"{out}/"
    name, arguments, options = {
        "convert": ("convert", (base, target), {}),
        "cast": ("convert", (base, target), {"dtype": "float16"}),
        "--lora": ("convert", (base, target), {"lora": f"{source}/adapter"}),
        "merge": ("merge", ([base, f"{source}/tuned"], target), {}),
        "diff": ("diff", (base, f"{source}/tuned"), {}),
        "stats": ("stats", (base,), {}),
        "match": ("match", (base, f"{source}/renamed"), {}),
    }[work]
    if target in arguments:
        options["max_shard_size"] = SHARD_BYTES
    call = _ptfile(name)
    return lambda: call(*arguments, **options)


def torch_cast_shards(source, out):
    from safetensors.torch import load_file, save_file

    def cast():
        for shard in sorted(Path(source, "base").glob("*.safetensors")):
            save_file({n: t.half() for n, t in load_file(shard).items()}, f"{out}/{shard.name}")

    return cast


def _load_shard_pairs(source):
    """Yield the name of each shard, with its tensors in the base and in the tuning."""
    from safetensors.torch import load_file

    for shard in sorted(Path(source, "base").glob("*.safetensors")):
        yield shard.name, load_file(shard), load_file(Path(source, "tuned", shard.name))


def torch_merge_shards(source, out):
    from safetensors.torch import save_file

    def merge():
        for file, base, tuned in _load_shard_pairs(source):
            means = {n: (t.float() + tuned[n]).div_(2).to(t.dtype) for n, t in base.items()}
            save_file(means, f"{out}/{file}")

    return merge


def torch_diff_shards(source, out):
    import safetensors.torch  # noqa: F401

    pairs = _load_shard_pairs(source)
    return lambda: [_compare(t, tuned[n]) for _, base, tuned in pairs for n, t in base.items()]


def torch_stats_shards(source, out):
    from safetensors.torch import load_file

    shards = sorted(Path(source, "base").glob("*.safetensors"))
    return lambda: [_measure(t) for shard in shards for t in load_file(shard).values()]


def ptfile_transpose(source, out):
    convert = _ptfile("convert")
    return lambda: convert(source, f"{out}/model.safetensors")


def ptfile_save(source, out):
    tree, save = _ptfile("load")(source), _ptfile("save")
    return lambda: save(tree, f"{out}/model.pt")


def torch_save(source, out):
    import torch

    tree = torch.load(source)
    return lambda: torch.save(tree, f"{out}/model.pt")


def bare_write(source, out):
    data = bare_readinto(source, out)()

    def write():
        with open(f"{out}/copy", "wb") as file:
            file.write(data)

    return write


def ptfile_ls(source, out):
    return _command(PTFILE, "ls", source)


def torch_ls(source, out):
    return _command(sys.executable, "-c", TORCH_LS, source)


def ptfile_verify(source, out):
    from ptfile import verify

    return lambda: verify(source)


def ptfile_verify_both(source, out, other="changed"):
    from ptfile import verify

    return lambda: (verify(source), verify(source.replace("llama", other)))


def zipfile_test(source, out):
    import zipfile

    return lambda: zipfile.ZipFile(source).testzip()


def ptfile_stats(source, out):
    stats = _ptfile("stats")
    return lambda: stats(source)


def _measure(x):
    x = x.double()
    counts = (x == 0).sum(), x.isnan().sum(), x.isinf().sum()
    return [each.item() for each in (x.min(), x.max(), x.mean(), x.std(), x.norm(), *counts)]


def torch_stats(source, out):
    import torch

    return lambda: [_measure(tensor) for tensor in torch.load(source, mmap=True).values()]


def ptfile_diff(source, out):
    diff = _ptfile("diff")
    return lambda: diff(source, source.replace("llama", "changed"))


def ptfile_match(source, out, other):
    match = _ptfile("match")
    return lambda: match(source, source.replace("llama", other))


def ptfile_hash(source, out):
    return _command(PTFILE, "hash", source)


def sha256sum(source, out):
    return _command("sha256sum", source)


def _compare(a, b):
    distance = (a.double() - b.double()).abs()
    return distance.max().item(), (distance / b.double().abs()).max().item()


def torch_diff(source, out):
    import torch

    def diff():
        a, b = (
            torch.load(path, mmap=True) for path in (source, source.replace("llama", "changed"))
        )
        return [_compare(a[name], b[name]) for name in a]

    return diff


def _to_merge(source, count):
    return [source, source.replace("llama", "changed")] * (int(count) // 2)


def ptfile_merge(source, out, count=2):
    merge = _ptfile("merge")
    return lambda: merge(_to_merge(source, count), f"{out}/model.safetensors")


def torch_merge(source, out, count=2):
    import torch
    from safetensors.torch import save_file

    def merge():
        first, *others = (torch.load(path, mmap=True) for path in _to_merge(source, count))
        means = {}
        for name, tensor in first.items():
            total = tensor.float()
            for other in others:
                total += other[name]
            means[name] = total.div_(int(count)).to(tensor.dtype)
        save_file(means, f"{out}/model")

    return merge


def ptfile_method(source, out, method):
    merge, tunings = _ptfile("merge"), [f"{source}/first", f"{source}/second"]
    options = {} if method == "slerp" else {"base": f"{source}/base", "density": DENSITY}
    return lambda: merge(tunings, f"{out}/", method=method, **options)


def ptfile_mean_of_three(source, out):
    merge = _ptfile("merge")
    return lambda: merge([f"{source}/{name}" for name in ("base", "first", "second")], f"{out}/")


def mergekit_method(source, out, method):
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    models = [{"model": f"{source}/{name}"} for name in ("first", "second")]
    config = {
        "merge_method": {"dare": "dare_linear"}.get(method, method),
        "models": models,
        "base_model": f"{source}/first" if method == "slerp" else f"{source}/base",
        "parameters": {"t": 0.5} if method == "slerp" else {"weight": 0.5, "density": DENSITY},
        "dtype": "float32",
        "out_dtype": "bfloat16",
    }
    options = MergeOptions(copy_tokenizer=False, quiet=True)
    return lambda: run_merge(MergeConfiguration.model_validate(config), out, options)


def torch_ties(source, out):
    import torch
    from safetensors.torch import load_file, save_file

    def trim(change):
        magnitudes = change.abs()
        dropped = change.numel() - int(DENSITY * change.numel())
        return change * (magnitudes >= magnitudes.flatten().kthvalue(dropped + 1).values)

    def merge():
        base, *tunings = (
            load_file(f"{source}/{name}/model.safetensors") for name in ("base", "first", "second")
        )
        for name, tensor in base.items():
            origin = tensor.float()
            changes = torch.stack([trim(tuning[name] - origin) for tuning in tunings])
            agree = torch.where(changes.sum(0) < 0, changes < 0, changes > 0)
            mean = (changes * agree).sum(0) / agree.sum(0).clamp(min=1)
            base[name] = (origin + mean).to(tensor.dtype)
        save_file(base, f"{out}/model")

    return merge


def ptfile_lora(source, out):
    convert = _ptfile("convert")
    return lambda: convert(source, f"{out}/", lora=f"{source}/../adapter")


def peft_lora(source, out):
    from peft import PeftModel
    from transformers import LlamaForCausalLM, logging

    def fold():
        base = LlamaForCausalLM.from_pretrained(source)
        model = PeftModel.from_pretrained(base, f"{source}/../adapter")
        model.merge_and_unload().save_pretrained(out)

    logging.disable_progress_bar()
    return fold


def ptfile_port_command(source, out):
    words = ["--map", f"{source}/map.json", "--like", f"{source}/template.gguf"]
    return _command(PTFILE, "convert", f"{source}/model", f"{out}/model.gguf", *words)


def ptfile_port(source, out):
    convert = _ptfile("convert")
    options = {"map": f"{source}/map.json", "like": f"{source}/template.gguf"}
    return lambda: convert(f"{source}/model", f"{out}/model.gguf", **options)


def llama_cpp_convert(source, out):
    words = [f"{source}/model", "--outfile", f"{out}/model.gguf", "--outtype", "q8_0"]
    return _command(sys.executable, "-m", "convert_hf_to_gguf", *words)


def torch_dcp(source, out):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    return lambda: dcp_to_torch_save(source, f"{out}/model.pt")


def gguf_shapes(source, out):
    from gguf import GGUFReader

    return lambda: [tensor.shape for tensor in GGUFReader(source).tensors]


def onnx_shapes(source, out):
    import onnx

    return lambda: [tuple(tensor.dims) for tensor in onnx.load(source).graph.initializer]


def ztensor_convert(source, out):
    import numpy as np
    import ztensor
    from safetensors.numpy import save_file

    def convert():
        arrays = {name: np.from_dlpack(tensor) for name, tensor in ztensor.open(source).items()}
        save_file(arrays, f"{out}/model")

    return convert


def ptfile_decode(source, out):
    return ptfile_cast(source, out, "float16")


def gguf_convert(source, out):
    import gguf
    from safetensors.numpy import save_file

    def convert():
        arrays = {
            tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type).astype("float16")
            for tensor in gguf.GGUFReader(source).tensors
        }
        save_file(arrays, f"{out}/model")

    return convert


def ptfile_like(source, out, template):
    convert = _ptfile("convert")
    return lambda: convert(source, f"{out}/", like=Path(source).with_name(template))


def ptfile_densify(source, out):
    convert = _ptfile("convert")
    return lambda: convert(source, f"{out}/", densify=True)


def _densify(source, out, marker, decode):
    """Make the call that decodes each layer with a tensor named `marker`, and saves them all."""
    from safetensors.torch import load_file, save_file

    def densify():
        tensors, dense = load_file(f"{source}/model.safetensors"), {}
        for layer in [name.removesuffix(marker) for name in tensors if name.endswith(marker)]:
            parts = {n.removeprefix(layer): t for n, t in tensors.items() if n.startswith(layer)}
            dense[f"{layer}weight"] = decode(parts).bfloat16().contiguous()
        save_file(dense, f"{out}/model")

    return densify


def torch_fp8(source, out):
    def decode(parts):
        weight, scale = parts["weight"], parts["weight_scale_inv"]
        blocks = weight.float().view(len(scale), 128, -1, 128)
        return (blocks * scale[:, None, :, None]).view(weight.shape)

    return _densify(source, out, "weight_scale_inv", decode)


def torch_gptq(source, out):
    import torch

    shifts = torch.arange(0, 32, 4, dtype=torch.int32)

    def decode(parts):
        codes = (parts["qweight"][:, None] >> shifts[:, None] & 15).flatten(0, 1)
        zeros = (parts["qzeros"][..., None] >> shifts & 15).flatten(1) + 1
        return ((codes - zeros[parts["g_idx"]]) * parts["scales"].float()[parts["g_idx"]]).T

    return _densify(source, out, "qweight", decode)


def gptqmodel_densify(source, out):
    import torch
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    def decode(parts):
        sizes = {"in_features": len(parts["g_idx"]), "out_features": parts["scales"].shape[1]}
        layer = TorchLinear(bits=4, group_size=128, sym=False, desc_act=True, bias=False, **sizes)
        layer.load_state_dict(parts, assign=True)
        convert_gptq_v1_to_v2_format_module(layer, 4, torch.int32)
        return layer.dequantize_weight().T

    return _densify(source, out, "qweight", decode)


def awq_densify(source, out):
    from awq.utils.packing_utils import dequantize_gemm

    def decode(parts):
        return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"], 4, 128).T

    return _densify(source, out, "qweight", decode)


def bnb_densify(source, out):
    from bitsandbytes.functional import QuantState, dequantize_4bit

    def decode(parts):
        return dequantize_4bit(parts.pop("weight"), QuantState.from_dict(parts, "cpu"))

    return _densify(source, out, "weight", decode)


def ptfile_qlora(source, out):
    convert = _ptfile("convert")
    return lambda: convert(source, f"{out}/", lora=f"{source}/adapter")


def bnb_qlora(source, out):
    from bitsandbytes.functional import QuantState, dequantize_4bit
    from safetensors.torch import load_file, save_file

    def fold():
        tensors, dense = load_file(f"{source}/model.safetensors"), {}
        factors = load_file(f"{source}/adapter/adapter_model.safetensors")
        for name in [name for name in tensors if name.endswith(".weight")]:
            parts = {n: t for n, t in tensors.items() if n.startswith(f"{name}.")}
            weight = dequantize_4bit(tensors[name], QuantState.from_dict(parts, "cpu")).float()
            layer = "base_model.model." + name.removesuffix("weight")
            down, up = (factors[f"{layer}lora_{side}.weight"] for side in "AB")
            dense[name] = weight.addmm_(up, down).bfloat16()
        save_file(dense, f"{out}/model")

    return fold


def mxfp4_densify(source, out):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def decode(parts):
        return convert_moe_packed_tensors(parts["blocks"], parts["scales"])

    return _densify(source, out, "blocks", decode)


def ptfile_web(source, out):
    import fsspec.implementations.http  # noqa: F401

    return ptfile_load(source, out)


def torch_web(source, out):
    import fsspec.implementations.http
    import torch

    def load():
        with fsspec.open(source) as file:
            return torch.load(file)

    return load


def one_job(source, out, jobs=1):
    files = [f"{source}/{index}.pt" for index in range(200)]
    return _command(PTFILE, "verify", "--jobs", str(jobs), *files)


def two_jobs(source, out):
    return one_job(source, out, jobs=2)


def peak_bytes():
    """Of this process alone. getrusage would count the parent's memory at the fork too."""
    try:
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) * 1024
    except OSError:
        return None


if __name__ == "__main__":
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # some libraries print
    call = globals()[sys.argv[1]](*sys.argv[2:])
    print("ready", file=report, flush=True)
    sys.stdin.read()
    start = time.perf_counter()
    kept = call()  # freeing the result is not timed
    seconds = time.perf_counter() - start
    is_command = call.__qualname__.startswith("_command")
    print(json.dumps([seconds, None if is_command else peak_bytes()]), file=report, flush=True)
    os._exit(0)
