"""Runs ptfile and its peers interleaved, and prints each one's best time as a ratio to ptfile's.

    python benchmarks/run.py [--only TEXT] [--rounds 5] [--folder DIR] [--chart FILE.svg]

The inputs of all rows take 49 GB, 30 of them for the rows of one 10 GB tensor. They are kept in the
folder for the next run. mergekit, or a quantization library, is skipped if it is not installed.
"""

import argparse
import json
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))
import inputs  # noqa: E402

from tests.webserver import WebServer  # noqa: E402

WEB_DELAY = 0.05
REFERENCE = "/numpy"  # after a contender's name: without the compiled kernels
LOAD_PEERS = {"torch.load": "torch_load", "ztensor, with a copy": "ztensor_load"}
CONVERT_PEER = {"torch mmap + save_file": "torch_convert"}
EXPORT_PEERS = {"cp": "cp", "ztensor + save_file": "ztensor_convert"}
PLAIN_PEER = {"ptfile, plain convert": "ptfile_convert@dense"}
MEAN_PEER = {"ptfile, mean of three": "ptfile_mean_of_three"}
BLOCK_PEERS = {"gguf.dequantize + save_file": "gguf_convert"} | PLAIN_PEER
LIBRARIES = {
    "bnb_densify": "bitsandbytes",
    "llama_cpp_convert": "convert_hf_to_gguf",
    "bnb_qlora": "bitsandbytes",
    "awq_densify": "awq",
    "gptqmodel_densify": "gptqmodel",
    "mergekit_method": "mergekit",
}
NUMPY = "ptfile with NumPy kernels"


def cast_row(old, new):
    file = "float32.pt" if old == "float32" else "llama.pt"
    peers = {
        "torch mmap + to + save_file": f"torch_convert {new}",
        "ptfile, no cast": "ptfile_convert",
    }
    own = f"ptfile_cast {new}"
    return f"--dtype, {old} to {new}", file, own, peers | {NUMPY: own + REFERENCE}


# work, input, ptfile's contender, and the peers by label. "name@file" runs on another input.
ROWS = [
    ("load, 1 GB", "llama.pt", "ptfile_load", LOAD_PEERS | {"bare readinto": "bare_readinto"}),
    ("load, 1 GB, cold cache", "llama.pt", "ptfile_load", LOAD_PEERS | {"bare readinto": "bare_readinto"}),
    ("load, 1 GB, legacy", "legacy.pt", "ptfile_load", {"torch.load": "torch_load"}),
    ("load, 50,000 tensors", "experts50000.pt", "ptfile_load", LOAD_PEERS),
    ("load(include=), a third of 50,000 tensors", "experts50000.pt", "ptfile_load_some", {"torch.load and a filter": "torch_load_some", "ptfile, all of them": "ptfile_load"}),
    ("open, 50,000 tensors", "experts50000.pt", "ptfile_shapes", {"ztensor": "ztensor_shapes", "torch.load(mmap=True)": "torch_shapes", "ptfile on 500,000": "ptfile_shapes@experts500000.pt"}),
    ("open, 50,000 tensors, torch imported", "experts50000.pt", "ptfile_shapes_beside_torch", {"ztensor": "ztensor_shapes"}),
    ("ls, whole process", "llama.pt", "ptfile_ls", {"import torch and list": "torch_ls"}),
    ("convert, 1 GB", "llama.pt", "ptfile_convert", {"cp": "cp"} | CONVERT_PEER),
    ("convert, 1 GB, whole process", "llama.pt", "ptfile_convert_command", {"cp": "cp"}),
    cast_row("float32", "bfloat16"),
    cast_row("float32", "float16"),
    cast_row("bfloat16", "float16"),
    cast_row("bfloat16", "float8_e4m3fn"),
    ("convert, 50,000 tensors", "experts50000.pt", "ptfile_convert", CONVERT_PEER),
    ("--dtype, 100,000 tensors in 160 shards", "shards160", "ptfile_shards cast", {"load_file + half + save_file": "torch_cast_shards"}),
    *[(f"{work}, 100,000 tensors in 160 shards", "shards160", f"ptfile_shards {work}", {"a torch script": f"torch_{work}_shards"}) for work in ("merge", "diff", "stats")],
    *[(f"{work}, 100,000 tensors in 160 shards", "shards160", f"ptfile_shards {work}", {"ptfile, plain convert": "ptfile_shards convert"}) for work in ("--lora", "match")],
    ("convert, 1 GB transposed", "transposed.pt", "ptfile_transpose", CONVERT_PEER | {"cp": "cp", NUMPY: "ptfile_transpose" + REFERENCE}),
    ("convert, 1 GB transposed, bfloat16 of odd lengths", "transposed-bfloat16.pt", "ptfile_transpose", CONVERT_PEER | {"cp": "cp"}),
    ("numpy(), 1 GB transposed", "transposed.pt", "ptfile_contiguous", {"torch.load + contiguous": "torch_contiguous"}),
    ("convert, 2 GB DCP folder", "dcp", "ptfile_convert", {"dcp_to_torch_save": "torch_dcp"}),
    ("convert, DCP of 60 tensors over 256 ranks", "dcp-256-ranks", "ptfile_convert", {"dcp_to_torch_save": "torch_dcp"}),
    ("merge, two of 1 GB", "llama.pt", "ptfile_merge", {"torch mmap + mean + save_file": "torch_merge", NUMPY: "ptfile_merge" + REFERENCE}),
    ("merge, eight of 1 GB", "llama.pt", "ptfile_merge 8", {"torch mmap + mean + save_file": "torch_merge 8"}),
    ("merge by ties, two of 1 GB and a base", "tuned", "ptfile_method ties", {"mergekit": "mergekit_method ties", "a torch script": "torch_ties"} | MEAN_PEER),
    ("merge by slerp, two of 1 GB", "tuned", "ptfile_method slerp", {"mergekit": "mergekit_method slerp"} | MEAN_PEER),
    ("merge by dare, two of 1 GB and a base", "tuned", "ptfile_method dare", {"mergekit": "mergekit_method dare"} | MEAN_PEER),
    *[(f"merge by {method}, one tensor of 10 GB", "tuned-10GB", f"ptfile_method {method}", MEAN_PEER) for method in ("ties", "slerp", "dare")],
    ("--lora, rank 16, 1 GB", "base", "ptfile_lora", {"PEFT: load, merge, save": "peft_lora", NUMPY: "ptfile_lora" + REFERENCE}),
    ("--lora, rank 16, NF4 base, to 1 GB", "qlora", "ptfile_qlora", {"bitsandbytes + addmm + save_file": "bnb_qlora"}),
    ("save, 1 GB", "llama.pt", "ptfile_save", {"torch.save": "torch_save", "bare write": "bare_write"}),
    ("save, 50,000 tensors", "experts50000.pt", "ptfile_save", {"torch.save": "torch_save"}),
    ("verify, 1 GB", "llama.pt", "ptfile_verify", {"zipfile.testzip": "zipfile_test"}),
    ("stats, 1 GB", "llama.pt", "ptfile_stats", {"torch in float64": "torch_stats", "ptfile verify": "ptfile_verify", NUMPY: "ptfile_stats" + REFERENCE}),
    ("diff, 1 GB", "llama.pt", "ptfile_diff", {"torch in float64": "torch_diff", "ptfile verify of both": "ptfile_verify_both", NUMPY: "ptfile_diff" + REFERENCE}),
    ("match, 1 GB, renamed, transposed and cast", "llama.pt", "ptfile_match ported", {"ptfile verify of both": "ptfile_verify_both ported"}),
    ("match, 1 GB, every value changed", "llama.pt", "ptfile_match changed", {"ptfile verify of both": "ptfile_verify_both"}),
    ("hash, 1 GB, whole process", "llama.pt", "ptfile_hash", {"sha256sum": "sha256sum"}),
    ("hash, 50,000 tensors, whole process", "experts50000.pt", "ptfile_hash", {"sha256sum": "sha256sum"}),
    ("open, GGUF with 150,000 tokens", "tokens.gguf", "ptfile_shapes", {"gguf.GGUFReader": "gguf_shapes"}),
    ("open, ONNX of 200 MB", "layers.onnx", "ptfile_shapes", {"onnx.load": "onnx_shapes"}),
    ("convert, 1 GB GGUF", "float32.gguf", "ptfile_convert", EXPORT_PEERS),
    ("convert, 1 GB ONNX", "float32.onnx", "ptfile_convert", EXPORT_PEERS),
    ("--dtype, GGUF Q4_K to 1 GB of float16", "q4_k.gguf", "ptfile_decode", BLOCK_PEERS),
    ("--dtype, GGUF Q8_0 to 1 GB of float16", "q8_0.gguf", "ptfile_decode", BLOCK_PEERS),
    ("--like, 1 GB to GGUF Q8_0, whole process", "port", "ptfile_port_command", {"llama.cpp's converter": "llama_cpp_convert"}),
    ("--like, 1 GB to GGUF Q8_0", "port", "ptfile_port", {"ptfile, plain convert": "ptfile_convert@port/model", NUMPY: "ptfile_port" + REFERENCE}),
    ("--densify, FP8 in blocks of 128, to 1 GB", "fp8", "ptfile_densify", {"a torch script": "torch_fp8"} | PLAIN_PEER | {NUMPY: "ptfile_densify" + REFERENCE}),
    ("--densify, GPTQ in 4 bits, to 1 GB", "gptq", "ptfile_densify", {"a torch script": "torch_gptq"} | PLAIN_PEER | {NUMPY: "ptfile_densify" + REFERENCE}),
    ("--densify, GPTQ with desc_act, to 1 GB", "desc_act", "ptfile_densify", {"GPTQModel + save_file": "gptqmodel_densify"} | PLAIN_PEER),
    ("--densify, AWQ, to 1 GB", "awq", "ptfile_densify", {"AutoAWQ + save_file": "awq_densify"} | PLAIN_PEER),
    ("--densify, NF4, to 1 GB", "nf4", "ptfile_densify", {"bitsandbytes + save_file": "bnb_densify"} | PLAIN_PEER),
    ("--densify, MXFP4, to 1 GB", "mxfp4", "ptfile_densify", {"transformers + save_file": "mxfp4_densify"} | PLAIN_PEER),
    ("--like, 1 GB of bfloat16 to float16", "dense", "ptfile_like float16", {"ptfile, plain convert": "ptfile_convert", "ptfile, --dtype": "ptfile_cast float16"}),
    ("--like, 1 GB of bfloat16 to FP8 in blocks", "dense", "ptfile_like fp8", {"ptfile, plain convert": "ptfile_convert"}),
    ("load over HTTP, 300 tensors", "web.pt", "ptfile_web", {"torch.load(fsspec.open)": "torch_web"}),
    ("verify --jobs 2 over HTTP, 200 files", "many", "two_jobs", {"one job": "one_job"}),
]  # fmt: skip
PATIENCE = 10  # seconds; a contender that has used them gets no further round


def set_cache(path, *, warm):
    for file in [path] if path.is_file() else [p for p in path.rglob("*") if p.is_file()]:
        with file.open("rb", buffering=0) as stream:
            if not warm:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while warm and stream.read(1 << 24):
                pass


def touched_memory(size=3 << 30):
    """A virtual machine hands idle memory back to its host, and pays dearly to get it again.

    Memory that is held until just before a timing keeps that cost off whoever comes next.
    """
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL))
    memory[::4096] = bytes(size // 4096)
    return memory


def measure(contender, source, out):
    out.mkdir(exist_ok=True)
    name, *arguments = contender.removesuffix(REFERENCE).split()
    command = [sys.executable, HERE / "contenders.py", name, source, out, *arguments]
    env = os.environ | ({"PTFILE_KERNELS": "numpy"} if contender.endswith(REFERENCE) else {})
    env["HF_HUB_OFFLINE"] = "1"  # or bitsandbytes looks for kernels there
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # so that only a first round compiles what it imports
    try:
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
        ) as process:
            with touched_memory():
                process.stdout.readline()
            process.stdin.close()
            return json.loads(process.stdout.read())
    finally:
        shutil.rmtree(out)


def is_installed(contender):
    if (library := LIBRARIES.get(contender.split()[0])) and not find_spec(library):
        print(f"{library} is not installed, so it is skipped", file=sys.stderr)
        return False
    return True


def list_inputs(row):
    _, file, own, peers = row
    others = {name.partition("@")[2] for name in peers.values() if "@" in name}
    others = {name.partition("/")[0] for name in others}
    others.update(own.split()[1:] if own.startswith("ptfile_like ") else ())  # its template
    return {file, *others, *(["ported.pt"] if own.endswith(" ported") else [])}


def run_row(row, folder, server, rounds):
    work, file, own, peers = row
    peers = {label: name for label, name in peers.items() if is_installed(name)}
    runs = {name: [] for name in (own, *peers.values())}
    for _ in range(rounds):
        for name, results in runs.items():
            if sum(seconds for seconds, _ in results) < PATIENCE:
                contender, _, other = name.partition("@")
                set_cache(folder / (other or file), warm="cold" not in work)
                source = f"{server.url}/{file}" if "HTTP" in work else folder / (other or file)
                results.append(measure(contender, source, folder / "out"))
    best = {
        name: (min(results)[0], max(peak or 0 for _, peak in results))
        for name, results in runs.items()
    }
    return [(work, best[own], label, best[name]) for label, name in peers.items()]


def cell(seconds, peak):
    return f"{seconds:.3f} s" + (f", {peak / 1e6:,.0f} MB" if peak else "")


def draw(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ptfile", "font.size": 9})
    shown = [row for row in results if not row[2].startswith("ptfile")][::-1]
    ratios = [peer[0] / own[0] for _, own, _, peer in shown]
    figure, axes = plt.subplots(figsize=(9, 0.26 * len(shown) + 1), layout="constrained")
    colours = ["#2a7ab0" if ratio >= 1 else "#c8553d" for ratio in ratios]
    labels = [f"{work}  /  {label}" for work, _, label, _ in shown]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    for index, ratio in enumerate(ratios):
        axes.text(max(ratio, 1) * 1.05, index, f"{ratio:.2f}", va="center")
    axes.set(xscale="log", xlim=(min(ratios) / 1.3, max(ratios) * 1.5), ylim=(-1, len(shown)))
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
    axes.minorticks_off()
    axes.set_xlabel("the peer's time over ptfile's (above 1, ptfile is faster)")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="*", default=[""], help="rows whose name holds this text")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "ptfile-bench"))
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    rows = [row for row in ROWS if any(text in row[0] for text in args.only)]
    inputs.make(args.folder, {name for row in rows for name in list_inputs(row)})
    os.sync()
    print("| Work | ptfile | Beside | Its time | Ratio |\n|---|---|---|---|---|")
    results = []
    with WebServer(args.folder, WEB_DELAY) as server:
        for row in rows:
            lines = run_row(row, args.folder, server, args.rounds)
            for index, (work, own, label, peer) in enumerate(lines):
                first = f"{work} | {cell(*own)}" if not index else " | "
                print(f"| {first} | {label} | {cell(*peer)} | {peer[0] / own[0]:.2f} |", flush=True)
            results += lines
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
