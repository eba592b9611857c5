import bz2
import gzip
import pickle
import sys
import zipfile

import numpy as np
import pytest
import torch

import ptfile
from tests.oracle import saved
from tests.support import Reduces, members, put, python, written, zipped

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
DEEP = 500_000


def doubling(leaf, kind=list, times=80):
    for _ in range(times):
        leaf = kind([leaf, leaf])
    return leaf


def densely_cyclic():
    nodes = [[torch.ones(1)] for _ in range(30)]
    for node in nodes:
        node += nodes
    return nodes


def deep_tensors():
    return (
        members(saved([torch.ones(1)]))["archive/data.pkl"][:-1]
        + b"q\xf0"
        + b"h\xf0\x86" * 50_000
        + b"."
    )


def in_zip(data):
    return zipped(members(saved([torch.ones(1)])) | {"archive/data.pkl": data})


EQUAL_HASHES = b"".join(pickle.dumps(n * (2**61 - 1), 2)[2:-1] + b"N" for n in range(1, 60_000))
HOSTILE = {
    "memo index": lambda: b"\x80\2Nr\xff\xff\xff\xffj\xff\xff\xff\xff.",
    "length claim": lambda: b"\x80\4\x8e\0\0\0\0\0\1\0\0abc.",
    "frame claim": lambda: b"\x80\4\x95\0\0\0\0\0\0\0\x7fN.",
    "deep lists": lambda: b"\x80\2" + b"]" * DEEP + b"a" * (DEEP - 1) + b".",
    "deep key": lambda: b"\x80\2})" + b"\x85" * DEEP + b"Ns.",
    "deep deques": lambda: b"\x80\2ccollections\ndeque\nq\0" + b"h\0)R" * 200_000 + b"a" * 199_999 + b".",
    "deep calls": lambda: b"\x80\2ca\nb\nq\0" + b"h\0" * 200_000 + b"N" + b"\x85R" * 200_000 + b".",
    "a tensor at every depth": lambda: in_zip(deep_tensors()),
    "doubling values": lambda: saved({"w": torch.ones(1), "x": doubling(1)}),
    "doubling tensors": lambda: saved(doubling(torch.ones(1))),
    "doubling a little": lambda: saved(doubling(torch.ones(1), times=21)),
    "doubling key": lambda: b"\x80\2})" + b"2\x86" * 80 + b"Ns.",
    "dense cycles": lambda: saved(densely_cyclic()),
    "long names": lambda: saved({"k" * 500_000: [torch.ones(1)] * 50_000}),
    "equal hashes": lambda: b"\x80\2}(" + EQUAL_HASHES + b"u.",
    "stride 0": lambda: saved(torch.ones(1).expand(10**6, 10**6)),
    "many expansions": lambda: saved([torch.ones(1).expand(10**8) for _ in range(500)]),
    "vast sparse": lambda: saved(torch.sparse_coo_tensor([[0], [0]], [1.0], (10**7, 10**7))),
    "bytearray": lambda: saved(Reduces(bytearray, (10**12,))),
    "set of a range": lambda: saved([Reduces(set, (range(10**12),)), range(10**30)]),
    "decimal integer": lambda: b"\x80\2L" + b"7" * 5_000_000 + b"L\n.",
    "binary integer": lambda: saved({2**4_000_000: torch.ones(1), "n": 2**4_000_000}),
    "copies": lambda: b"\x80\2c__builtin__\nset\nq\0" + pickle.dumps((list(range(50_000)),), 2)[2:-1].replace(b"q\0", b"q\2", 1) + b"h\0h\1R" * 50_000 + b".",
    "endless opcodes": lambda: gzip.compress(b"\x80\2" + b"N0" * 50_000_000 + b"N."),
    "zeros": lambda: bz2.compress(bytes(50_000_000)) * 2000,
}  # fmt: skip
EVERY_OPERATION = """import io, resource, sys, warnings, ptfile
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
warnings.simplefilter("ignore")
def read(path):
    checkpoint = ptfile.open(path)
    checkpoint._repr_html_(), ptfile.plain(checkpoint.tree)
    return [tensor.numpy().shape for tensor in list(checkpoint.values())[:2]]
def convert(**options):
    return lambda path: ptfile.convert(path, "/dev/null", force=True, **options)
for call in (
    ptfile.load, read, ptfile.verify, ptfile.scan, ptfile.stats, lambda p: ptfile.show(p).to_dict(),
    convert(), convert(objects="keep"), convert(format="safetensors", densify=True),
):
    try:
        call(sys.argv[1])
    except ptfile.Error:
        if call is ptfile.load:
            break
print("done")"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
@pytest.mark.parametrize("kind", HOSTILE)
def test_a_small_hostile_file_is_read_or_refused_within_two_gibibytes(kind, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    assert python(EVERY_OPERATION, put("hostile.pt", HOSTILE[kind]())) == "done\n"


@pytest.mark.parametrize(
    ("changes", "data"),
    [
        ({"pickle_bytes": 50}, written()),
        ({"pickle_bytes": 5000}, pickle.dumps(list(range(9000)))),
        ({"nesting": 3}, written([[[[[np.ones(1)]]]]])),
        ({"names": 2}, written()),
        ({"aliases": 10}, written(doubling(np.ones(1), times=12))),
        ({"expanded_bytes": 1000, "expansion": 2}, gzip.compress(written(np.zeros(99_999)))),
        (
            {"expanded_bytes": 9, "expansion": 2},
            zipped(members(written(np.zeros(99_999))), zipfile.ZIP_DEFLATED),
        ),
        ({"wrappers": 2}, gzip.compress(gzip.compress(gzip.compress(written())))),
        ({"view_bytes": 100}, written(np.broadcast_to(1.0, (50, 50)))),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_limit_binds_and_says_how_to_raise_it(changes, data):
    def read(limits):
        with ptfile.open(data, limits=limits) as checkpoint:
            return [tensor.numpy() for tensor in checkpoint.values()]

    name = next(iter(changes))
    read(None)
    with pytest.raises(ptfile.LimitError, match=rf"with limits=ptfile.Limits\({name}=N\)$"):
        read(ptfile.Limits(**changes))


def test_the_defaults_leave_room_for_real_files():
    mask = torch.ones(1, 1, 512, 512, dtype=torch.bool).expand(16, 16, 512, 512)
    assert ptfile.open(saved(mask))["tensor"].numpy().all()
    assert len(ptfile.load(pickle.dumps({(i, i + 1): {i} for i in range(200_000)}, 2))) == 200_000


def test_nothing_is_allocated_for_a_size_that_is_only_claimed():
    records = members(saved(torch.zeros(300)))
    vast = b"\x8a\6\0\0\0\0\0\1"
    records["archive/data.pkl"] = records["archive/data.pkl"].replace(b"M,\1", vast)
    legacy = saved(torch.zeros(300), "legacy").replace(b"M,\1", vast)
    for data in (zipped(records), legacy):
        with pytest.raises(ptfile.CorruptError, match="needs"):
            ptfile.load(data)
