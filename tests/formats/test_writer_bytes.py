"""Each writer writes the bytes that release 0.1 wrote.

Run as a script, this prints the digests of the ptfile that is on the path.
"""

import hashlib
import json
import tempfile
from collections import OrderedDict, namedtuple
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ptfile
from tests.support import FIXTURES, FORMATS, ROOT, STATE, Pipe, quiet, written

RELEASED = FIXTURES / "released-0.1"
KINDS, TINY = RELEASED / "kinds.pt", ROOT / "examples" / "tiny.ckpt"
TORCH_FORMATS = ("zip", "legacy", "tar")
SHARING = ("zip", "legacy")
Point = namedtuple("Point", "x y")


def views():
    base = np.arange(24, dtype="f4").reshape(4, 6) / 8
    return {
        "base": base,
        "tied": base,
        "row": base[1],
        "turned": base.T,
        "stepped": base[::2, 1::2],
        "reversed": base[::-1],
        "broadcast": np.broadcast_to(np.arange(3, dtype="f4"), (2, 3)),
        "big_endian": base.astype(">f4"),
        "scalar": np.array(2.5, "f4"),
        "empty": np.zeros((0, 3), "f4"),
    }


def typed(*dtypes):
    return {np.dtype(dtype).name: np.arange(6).astype(dtype) for dtype in dtypes}


def training_state():
    values = [None, True, -1, 2**70, 0.1, "é", (1, 2), {3: "three"}]
    return {"model": OrderedDict(STATE), "values": values, "again": values, "list": [np.ones(2)]}


def large():
    """Several blocks of a streamed write, in values that every platform rounds alike."""
    return {"w": (np.arange(1500 * 1501, dtype="i4") % 8191).astype("f4").reshape(1500, 1501)}


def ranks():
    return [written({"q": np.arange(6, dtype="f4").reshape(2, 3) + n, **STATE}) for n in (0, 9)]


def cases():
    found = {}

    def add(call, name, source, formats=FORMATS, **options):
        for format in formats:
            found[f"{call.__name__} {name} {format}"] = partial(
                write, call, source, format=format, **options
            )

    save, convert = partial(add, ptfile.save), partial(add, ptfile.convert)
    save("state", STATE)
    save("bare array", STATE["stem.weight"])
    save("views", views)
    save("dtypes", typed("?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"))
    save("new dtypes", typed(ml_dtypes.bfloat16, "c8", "u2"), ("zip", "safetensors"))
    save("values", training_state, TORCH_FORMATS)
    save("values plain", training_state, objects="plain")
    save("named tuple", {"p": Point(np.float32(1.5), np.ones(2))}, TORCH_FORMATS)
    save("metadata", STATE, ["safetensors"], metadata={"b": "1", "a": "é"})
    save("checkpoint", lambda: ptfile.open(TINY))
    save("lazy views", lambda: ptfile.open(KINDS, key="views").tree)
    save("loaded views", lambda: ptfile.load(KINDS, key="views"))
    save("lazy plain", lambda: ptfile.open(TINY).tree, objects="plain")
    save("lazy keep", lambda: ptfile.open(TINY).tree, SHARING, objects="keep")
    save("loaded keep", lambda: ptfile.load(TINY), SHARING, objects="keep")
    save("large", lambda: {"w": large()["w"].T}, ("zip", "safetensors"))

    convert("tiny", TINY)
    convert("key", TINY, key="state_dict")
    convert("filters", TINY, include="state_dict", exclude="*.bias")
    convert("renames", TINY, key="state_dict", strip_prefix="embed.", rename="^h=H", reindex=True)
    convert("keep", TINY, SHARING, objects="keep")
    convert("keep cast", TINY, SHARING, objects="keep", dtype="float16", exclude="optimizer")
    convert("drop", TINY, tied="drop")
    convert("metadata", TINY, ["safetensors"], tied="drop", metadata={"note": "x"})
    convert("inherited", lambda: written(STATE, "safetensors", metadata={"note": "x"}))
    convert("views", KINDS, key="views")
    convert("views drop", KINDS, ("safetensors", "npz"), key="views", tied="drop")
    convert("transpose", TINY, key="state_dict", transpose="*.weight")
    convert("transpose one tie", KINDS, key="views", transpose=["tied:1,0", "stepped"])
    convert("large", lambda: written(large()), ("zip", "npz"), transpose="w", dtype="float16")
    convert("concat", ranks, concat="q:1")
    for dtype in ("float16", "float64", "bfloat16", "float8_e4m3fn"):
        formats = FORMATS if dtype in ("float16", "float64") else ("zip", "safetensors")
        convert(dtype, KINDS, formats, key="views", dtype=dtype, accept="overflow")
    for tied in ("copy", "drop"):
        convert(f"shards {tied}", TINY, ("zip", "safetensors"), max_shard_size=700, tied=tied)
    convert("shards cast", TINY, ["safetensors"], max_shard_size="1kB", dtype="bf16")
    convert("one shard", TINY, ("zip", "safetensors"), max_shard_size="1GB")
    for key in ("nested", "jagged"):
        convert(key, KINDS, ["zip"], key=key)
        convert(f"{key} keep", KINDS, ["zip"], key=key, objects="keep")
    convert("nested cast", KINDS, ["zip"], key="nested", dtype="float16")
    for file in ("torch-1.4/sparse_coo.pt", "torch-2.13/sparse_compressed.pt"):
        convert(f"{file} cast", FIXTURES / file, ["zip"], dtype="float16")
    for file in (
        "torch-1.4/sparse_coo.pt",
        "torch-2.13/sparse_compressed.pt",
        "torch-1.10/quantized.pt",
    ):
        convert(file, FIXTURES / file, SHARING)
        convert(f"{file} densify", FIXTURES / file, densify=True)
        save(f"{file} loaded", partial(ptfile.load, FIXTURES / file), ["zip"])
    for file in (
        "torch-1.0/cycles.pt",
        "torch-1.0/device_tags.pt",
        "torch-1.0/objects.pt",
        "torch-1.0/parameters.pt",
        "torch-1.0/storage_views.pt",
        "torch-1.4/state_dict.pt",
        "torch-1.10/subclass_v1.pt",
        "torch-2.13/dtensor.pt",
        "torch-2.13/omegaconf.pt",
        "torch-2.13/torchao.pt",
    ):
        convert(file, FIXTURES / file, ("zip", "safetensors"))
        convert(f"{file} keep", FIXTURES / file, ["zip"], objects="keep")
    for file in (
        "torch-1.0/numpy.pt",
        "torch-1.10/yolo_like.pt",
        "torch-2.13/lightning.ckpt",
        "torch-2.13/meta.pt",
        "torch-2.13/xla.pt",
    ):
        convert(file, FIXTURES / file, ["zip"])
    convert("all tensors", FIXTURES / "torch-1.10/yolo_like.pt", ["zip"], all_tensors=True)
    for stage in ("zero1", "zero2", "zero3"):
        convert(stage, FIXTURES / "deepspeed" / stage, ("zip", "safetensors"))
    return found


def write(call, source, folder, **options):
    """The digest of each file that the call writes."""
    # Only a streamed npz is as released. In a file, its sizes are in the local headers.
    target = Pipe() if options["format"] == "npz" else folder / "out"
    with quiet():
        call(source() if callable(source) else source, target, **options)
    if isinstance(target, Pipe):
        (folder / "out").write_bytes(target.data)
    files = {p.relative_to(folder).as_posix(): p for p in sorted(folder.rglob("*")) if p.is_file()}
    return {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()}


CASES = cases()


@pytest.fixture(scope="module")
def digests():
    return json.loads((RELEASED / "digests.json").read_text())


def test_every_released_digest_has_its_case(digests):
    assert sorted(digests) == sorted(CASES)


@pytest.mark.parametrize("name", CASES)
def test_a_writer_writes_the_bytes_that_it_did(name, digests, tmp_path):
    assert CASES[name](tmp_path) == digests[name]


if __name__ == "__main__":
    lines = []
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            lines.append(f"  {json.dumps(name)}: {json.dumps(case(Path(folder)))}")
    print("{\n" + ",\n".join(lines) + "\n}")
