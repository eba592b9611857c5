"""Digests are checked against the reference in docs/hashing.md, and against torch's bytes."""

import gzip
import io
import json
import os
import pickle
import re
import shutil
import struct
import subprocess
import sys
import threading
import zipfile
from hashlib import sha256

import numpy as np
import pytest
import torch

import ptfile
from ptfile import lazy
from ptfile.dtypes import FLOAT32, UINT8
from ptfile.sources import jobs
from ptfile.sources.jobs import interleaved
from ptfile.tensors.blocks import EncodedTensor, Encoding
from ptfile.tensors.strided import ArrayTensor
from tests.oracle import Net, saved
from tests.support import (
    FIXTURES,
    FORMATS,
    ROOT,
    STATE,
    CountingFile,
    flipped,
    members,
    peak_megabytes,
    put,
    run,
    written,
    zipped,
)
from tests.webserver import WebServer

pytestmark = pytest.mark.filterwarnings("ignore:.*(Sparse|nested|quantize).*:UserWarning")

_PAGE, _NAMES = (ROOT / "docs" / "hashing.md").read_text(encoding="utf-8"), {}
exec(re.search(r"```python\n(from hashlib.*?)```", _PAGE, re.S)[1], _NAMES)
_RANDOM = np.random.default_rng(0)
# Small, of one block, and of many; each size is read in a way of its own.
SIZES = STATE | {
    "medium": _RANDOM.random(30_000, "f4"),
    "large": _RANDOM.integers(0, 2, (1100, 1200), "i4"),
    "flags": _RANDOM.random(3_000_000) < 0.01,
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), "f2"),
}


def reference(arrays):
    return _NAMES["digest"]({n: (a.dtype.name, a.shape, a.tobytes()) for n, a in arrays.items()})


def digest(source, **options):
    return ptfile.hash(source, **options).digest


def own(source):
    (row,) = ptfile.hash(source, per_tensor=True).tensors
    return row.digest


def hexed(*pieces):
    return sha256(b"".join(pieces)).hexdigest()


def listed(*words):
    return put("SUMS", run("hash", *words)[0].encode())


@pytest.mark.parametrize("sums", sorted(FIXTURES.glob("digests/*")), ids=lambda path: path.name)
def test_every_release_passes_the_lists_of_the_earlier_ones(sums, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    verdicts = run("hash", "--check", sums)[0].splitlines()
    assert len(verdicts) == sums.read_bytes().count(b"\n") > 200
    assert all(verdict.endswith(": OK") for verdict in verdicts)


def test_the_digests_of_fixtures_are_those_of_the_bytes_that_torch_held():
    for answers in FIXTURES.glob("*/*.expected.json"):
        held = json.loads(answers.read_text())["tensors"]
        if "meta" not in answers.name and "quantized" not in answers.name:
            report = ptfile.hash(str(answers).removesuffix(".expected.json"), per_tensor=True)
            assert {t.name: t.digest for t in report.tensors} == {
                name: tensor["sha256"] for name, tensor in held.items()
            }


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("format", FORMATS)
def test_the_container_does_not_count(format, threads):
    path = put("model", written(SIZES, format))
    assert digest(path, threads=threads) == reference(SIZES)


def test_wrappers_shards_urls_and_open_checkpoints_do_not_count():
    data = written(SIZES)
    ptfile.convert(put("m.pt", data), "shards", max_shard_size="1MB")
    np.savez("big_endian.npz", **{n: a.astype(a.dtype.newbyteorder(">")) for n, a in SIZES.items()})
    with WebServer(".") as server, ptfile.open("m.pt") as checkpoint:
        sources = [SIZES, "shards", "big_endian.npz", checkpoint, f"{server.url}/m.pt"]
        sources += [gzip.compress(data, 1), zipped(members(data), zipfile.ZIP_DEFLATED)]
        assert {digest(source, threads=3) for source in sources} == {reference(SIZES)}


def test_nesting_order_strides_and_ties_do_not_count():
    w = torch.rand(900, 800)
    z = torch.randn(4, dtype=torch.complex64)
    views = {"w": w, "tied": w, "t": w.t(), "part": w[3:, ::2], "row": w[1], "z": z.conj()}
    views |= {"wide": w[0, :2].expand(3, 2), "turned": torch.rand(2, 3).t()}
    copies = {f"a.0.{name}": view.resolve_conj().numpy() for name, view in reversed(views.items())}
    assert digest(saved({"a": [views], "epoch": 3})) == reference(copies)


def test_each_of_name_dtype_shape_and_bits_counts():
    zeros, nan = np.zeros(2, "f4"), np.array([0x7FC00000, 0x7FC00001], "u4").view("f4")
    values = [zeros, -zeros, zeros.view("i4"), zeros[None], zeros[:1], zeros[0, ...]]
    values += [nan, nan[::-1], zeros[:0], zeros[:0].reshape(0, 1)]
    trees = [{"a": value} for value in values] + [{"a": zeros, "b": nan}, {"a": nan, "b": zeros}]
    trees += [{n: zeros} for n in ("", "\xe9", "e\u0301", "\ud83d\ude00", "\U0001f600", "\udcff")]
    assert [digest(tree) for tree in trees] == [reference(tree) for tree in trees]
    assert len({digest(tree) for tree in trees}) == len(trees)


def test_reports_and_their_rows_pickle_and_go_in_sets():
    report = ptfile.hash(STATE, per_tensor=True)
    assert {report, pickle.loads(pickle.dumps(report))} == {report}
    assert len(set(report.tensors) & set(ptfile.hash(SIZES, per_tensor=True).tensors)) == len(STATE)


def test_any_true_byte_counts_as_one():
    odd = torch.tensor([0, 1, 2, 255], dtype=torch.uint8).view(torch.bool)
    assert own(saved(odd)) == own({"b": odd}) == hexed(b"\0\1\1\1")


def test_a_quantized_tensor_is_its_integers_then_its_scheme_axis_scales_and_zero_points():
    x, scales, zeros = torch.rand(2, 2), torch.tensor([0.5, 0.25]), torch.tensor([1, 2])
    for tensor, numbers in [
        (torch.quantize_per_tensor(x, 0.1, 3, torch.qint32), (0, 0, 0.1, 3)),
        (torch.quantize_per_channel(x, scales, zeros, 1, torch.qint8), (1, 1, 0.5, 0.25, 1, 2)),
        (
            torch.quantize_per_channel(x, scales, zeros / 2, 0, torch.quint8),
            (2, 0, 0.5, 0.25, 0.5, 1),
        ),
    ]:
        expected = hexed(tensor.int_repr().numpy().tobytes(), np.array(numbers, "<f8").tobytes())
        assert own(saved(tensor)) == own({"q": tensor}) == expected


def test_the_spare_bits_of_packed_values_do_not_count():
    files = members(saved(torch.quantize_per_tensor(torch.ones(3), 1.0, 0, torch.quint4x2)))
    record = next(name for name in files if name.endswith("data/0"))
    for stored in (b"\x11\x01", b"\x11\xf1"):
        assert own(zipped(files | {record: stored})) == hexed(
            b"\x11\x01", struct.pack("<4d", 0, 0, 1, 0)
        )


def test_sparse_nested_block_coded_and_computed_tensors_count_by_their_values():
    dense = torch.tensor([[0.0, 3.0], [4.0, 0.0]])
    repeats = torch.sparse_coo_tensor([[1, 0, 0], [0, 1, 1]], [4.0, 1.0, 2.0], (2, 2))
    codes = ArrayTensor(np.array([[0, 6], [8, 0]], "u1"), UINT8)
    coded = EncodedTensor(Encoding("half", FLOAT32, 2, lambda rows: rows / 2), (2, 2), [codes])
    computed = lazy.concat(lazy.split(lazy.cast(dense.double().numpy(), "float32"), 2))
    sources = [saved(repeats), saved(dense.to_sparse_csr()), {"w": coded}, {"w": computed}]
    assert {own(source) for source in sources} == {hexed(dense.numpy().tobytes())}
    nested = torch.nested.nested_tensor([dense[0], dense[1, :1]])
    assert digest(saved({"n": nested})) == digest({"n": [dense[0], dense[1, :1]]})


def test_a_sparse_tensor_that_is_too_large_to_hash_is_named():
    graph = torch.sparse_coo_tensor([[0], [1]], [1.0], (10**6, 10**6))
    with pytest.raises(ptfile.LimitError, match=r"'graph'.*view_bytes"):
        ptfile.hash(written({"bias": torch.ones(2), "graph": graph}))


def test_what_has_no_values_or_no_end_has_no_digest():
    meta = FIXTURES / "torch-2.13" / "meta.pt"
    with pytest.raises(ptfile.UnsupportedError, match=r"'meta'.*exclude"):
        digest(meta)
    assert digest(meta, include="real") == reference({"real": ptfile.load(meta)["real"]})
    vast = torch.sparse_coo_tensor([[0], [0]], [1.0], (10**7, 10**7))
    for tensor in (vast, torch.ones(1).expand(10**12)):
        with pytest.raises(ptfile.LimitError, match="view_bytes"):
            digest(saved(tensor))


def test_a_source_without_tensors_is_no_match():
    put("a.pt", written({"epoch": 1})), put("b.pt", written({"epoch": 2}))
    out, err = run("hash", "a.pt", "b.pt", status=2)
    assert not out and "no tensor" in err and "equal" not in err
    with pytest.raises(ptfile.UsageError, match="no tensor"):
        digest(STATE, exclude="*")


def test_notes_name_the_tensors_that_are_not_covered():
    put("net.pt", saved(Net()))
    assert "2 unnamed tensors" in run("hash", "net.pt")[1]
    assert not ptfile.hash("net.pt", all_tensors=True).notes
    assert digest("net.pt", all_tensors=True) != digest("net.pt")
    ptfile.convert(written(STATE | {"tied": STATE["head.weight"]}), "m.safetensors", tied="drop")
    report = ptfile.hash("m.safetensors")
    assert report.digest == reference(STATE) and "'tied'" in report.notes[0]


@pytest.mark.parametrize("name", ["head.weight", "medium", "large"])
def test_a_damaged_tensor_is_named(name):
    data = written(SIZES)
    at = ptfile.open(data)[name].storage.file_offset + 1
    with pytest.raises(ptfile.ChecksumError, match=f"tensor '{name}'"):
        digest(flipped(data, at), threads=4)


def test_damage_beside_a_view_is_found():
    base = torch.rand(100_000)
    with pytest.raises(ptfile.ChecksumError):
        digest(flipped(saved(base[50_000:]), base[:4].numpy()))


def test_tied_tensors_are_read_once_and_progress_reaches_its_total():
    tree = SIZES | {"again": SIZES["large"], "more": SIZES["head.weight"]}
    file, told = CountingFile(written(tree)), []
    assert digest(file, progress=lambda *pair: told.append(pair)) == reference(tree)
    total = sum(array.nbytes for array in SIZES.values())
    assert file.count < 1.1 * total
    assert told == sorted(told) and told[-1] == (total, total) and len(set(told)) > 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_a_tensor():
    ptfile.save({"w": np.broadcast_to(np.zeros(1000), (20_000, 1000))}, "m.safetensors")
    assert peak_megabytes("import ptfile; ptfile.hash('m.safetensors', threads=4)") < 70
    os.remove("m.safetensors")


def test_series_are_consumed_side_by_side_and_each_in_its_order():
    meeting, seen = threading.Barrier(2, timeout=20), ([], [])

    def series(into):
        yield jobs.Job(1, None, lambda _: meeting.wait())
        yield from (jobs.Job(1, lambda i=i: i, into.append) for i in range(300))

    jobs.run(interleaved(map(series, seen)), 4, ordered=False)
    assert seen == (list(range(300)),) * 2


def test_a_lone_series_is_produced_ahead():
    meeting, seen = threading.Barrier(2, timeout=20), []
    series = [jobs.Job(1, meeting.wait, lambda _, i=i: seen.append(i)) for i in range(4)]
    jobs.run(interleaved([series]), 2, ordered=False)
    assert seen == [0, 1, 2, 3]


@pytest.mark.parametrize("count", [1, 2])
def test_a_folder_gives_a_list_in_order_and_equal_files_are_pointed_out(count):
    put("m/a.pt", written()), put("m/b.npz", written(STATE, "npz")), put("m/c.pt", written(SIZES))
    a, b, c = (os.path.join("m", name) for name in ("a.pt", "b.npz", "c.pt"))
    out, err = run("hash", "-r", "m", "--jobs", count)
    assert [line.lstrip("\\").replace("\\\\", "\\") for line in out.splitlines()] == [
        f"{reference(STATE)}  {a}",
        f"{reference(STATE)}  {b}",
        f"{reference(SIZES)}  {c}",
    ]
    assert f"equal: '{a}', '{b}'\n" in err
    assert run("hash", "--check", "-", "--jobs", count, input=out)[0].count(": OK\n") == 3
    assert len(run("hash", "absent.pt", a, c, status=2)[0].splitlines()) == 2
    assert ptfile.batch("hash", [a])[0].to_dict() == json.loads(run("hash", a, "--json")[0])


def test_a_check_goes_on_after_a_mismatch_and_a_missing_or_damaged_file():
    listed(*(put(f"{name}.pt", written()) for name in "abcd"))
    put("a.pt", written(SIZES)), os.remove("b.pt")
    put("c.pt", flipped(written(), STATE["head.weight"])), put("d.pt", written(STATE, "npz"))
    out, err = run("hash", "--check", "SUMS", status=1)
    assert out == "a.pt: FAILED\nb.pt: FAILED open or read\nc.pt: FAILED open or read\nd.pt: OK\n"
    assert "b.pt: No such file" in err and "checksum mismatch" in err
    report = ptfile.hash(check="SUMS")
    assert not report.ok and [each.ok for each in report.files] == [False, False, False, True]
    lines = run("hash", "-c", "SUMS", "--json", status=1)[0].splitlines()
    printed, returned = list(map(json.loads, lines)), report.to_dict()["files"]
    del printed[2]["problems"], returned[2]["problems"]  # a flag in one is a keyword in the other
    assert printed == returned
    assert run("hash", "./d.pt", "--check", "SUMS")[0] == "./d.pt: OK\n"
    assert "not 'e.pt'" in run("hash", put("e.pt", written()), "--check", "SUMS", status=2)[1]


def test_a_per_tensor_list_says_which_tensor_differs():
    listed(put("m.pt", written()), "--per-tensor")
    other = {"stem.weight": STATE["stem.weight"], "norm.steps": np.ones(3, "i8"), "new": np.ones(1)}
    assert run("hash", put("n.pt", written(other)), "-c", "SUMS", status=1)[0].splitlines() == [
        "n.pt: FAILED",
        "n.pt::head.weight: FAILED not in the file",
        "n.pt::norm.steps: FAILED",
        "n.pt::stem.weight: OK",
        "n.pt::new: FAILED not in the list",
    ]
    report = ptfile.hash(STATE | {"stem.weight": STATE["stem.weight"].ravel()}, check="SUMS")
    assert not report.ok and not report.changed and "shape differs" in report.notes[0]
    line = f"{hexed(STATE['norm.steps'].tobytes())}  m.pt::norm.steps".encode()
    report = ptfile.hash(STATE, check=io.BytesIO(line))
    assert report.ok and "only the values of 1 tensor" in report.notes[0]
    assert not ptfile.hash(other, check=io.BytesIO(line)).ok


def test_joined_parts_and_urls_are_listed_so_that_they_can_be_checked():
    data = written()
    put("m.part0", data[:300]), put("m.part1", data[300:]), put("m.pt", data)
    assert run("hash", "--join", "-c", listed("--join", "m.part*"))[0] == "m.part*: OK\n"
    with WebServer(".") as server:
        listed(f"{server.url}/m.pt")
        assert run("hash", "-c", f"{server.url}/SUMS")[0] == f"{server.url}/m.pt: OK\n"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_odd_names_are_escaped_as_by_sha256sum_and_read_back():
    shared = ["a\nb", "c\\d", "e\rf", "g  h", "*i", "\u91cd"]
    files = [*shared, " j ", "k::l", "m:", "\x1b[2J\t", "\udcff", "#n"]
    names = ["", " a ", ":b::c", "\\n\n", "\udcff\u202e\U000e0001", "\u91cd"]
    for file in files:
        put(file, written(dict.fromkeys(names, np.ones(1))))
    out = run("hash", "--per-tensor", *files)[0]
    assert out.replace("\n", "").isprintable()
    report = ptfile.hash(check=io.BytesIO(out.encode()))
    assert report.ok and [each.file for each in report.files] == files
    command = [sys.executable, "-m", "ptfile", "hash", "--per-tensor", "\u91cd"]
    narrow = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert ptfile.hash(check=io.BytesIO(narrow)).ok
    in_c = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([*command[:4], "-c", "-"], input=out.encode(), env=in_c, check=True)
    if shutil.which("sha256sum"):
        known = [file for file in shared if "\r" not in file]  # older ones leave it as it is
        theirs = subprocess.check_output(["sha256sum", *known], encoding="utf-8")
        assert re.sub(r"\w{64}", "", run("hash", *known)[0]) == re.sub(r"\w{64}", "", theirs)


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "padded": lambda text: ("# models\n\n " + text.replace("\n", " \t\n\n  ")).encode(),
    "tabs": lambda text: text.replace("  ", "\t").rstrip().encode(),
    "binary": lambda text: text.replace("  ", " *").encode(),
    "upper": lambda text: re.sub(r"\w{64}", lambda found: found[0].upper(), text).encode(),
    "joined": lambda text: 2 * text.encode("utf-8-sig"),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_list_reads_the_same_however_it_was_saved(how):
    text = run("hash", "--per-tensor", put("gr\xf6\xdfe 1.pt", written()))[0]
    verdicts = run("hash", "--check", put("SUMS", SAVED_AS[how](text)))[0]
    assert verdicts == "".join(f"{line[66:]}: OK\n" for line in text.splitlines())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lists no digest"),
        ("# nothing\n\n", "lists no digest"),
        ("{0}  m.pt\nhello", "line 2"),
        ("{0}  m.pt\n{0}", "line 2"),
        ("0{0}  m.pt", "64 hexadecimal"),
        ("\\{0}  m\\.pt", "no escape"),
        ("\\{0}  m\\x00", "no file can"),
        ("{0}  m.pt\n" + "0" * 64 + "  m.pt", "another digest"),
        ("{0}  gr\xf6\xdfe.pt", "UTF-8"),
    ],
)
def test_an_empty_or_malformed_list_is_no_pass(text, cause):
    put("m.pt", written()), put("SUMS", text.format(reference(STATE)).encode("latin-1"))
    out, err = run("hash", "--check", "SUMS", status=2)
    assert not out and "SUMS: " in err and cause in err


def test_a_call_that_names_nothing_to_check_is_refused():
    assert "--check" in run("hash", status=2)[1]
    assert "no such list" in run("hash", "--check", "absent", status=2)[1]
    for options in ({}, {"check": True}, {"check": io.StringIO("text")}):
        with pytest.raises(ptfile.UsageError, match="check"):
            ptfile.hash(**options)
