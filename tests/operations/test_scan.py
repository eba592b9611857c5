import argparse
import collections
import gzip
import io
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._weights_only_unpickler import _get_allowed_globals

import ptfile
from ptfile.operations.scan import torch_rules
from tests.oracle import Net, saved
from tests.support import STATE, Reduces, flipped, members, put, quiet, run, written, zipped

HARMFUL = Reduces(os.mkdir, ("made",))
MKDIR = f"{os.mkdir.__module__}.mkdir"
PAYLOAD = pickle.dumps(HARMFUL, 2)
GOOD = members(written())
NAMES_SYSTEM = b"\x80\x02cos\nsystem\n."  # names it, and calls nothing


def test_the_allowed_globals_are_torchs():
    assert set(_get_allowed_globals()) | {"torch.bcomplex32"} == torch_rules.ALLOWED  # of 2.14


@pytest.mark.parametrize(
    "data",
    [
        *(
            saved({"w": torch.ones(1), "v": value})
            for value in (
                b"",
                b"x",
                {1},
                2**3000,
                np.float32(1),
                range(2),
                1j,
                collections.deque(),
                collections.Counter("a"),
            )
        ),
        *(
            saved(torch.ones(1), container, pickle_protocol=n)
            for container in ("zip", "legacy")
            for n in range(1, 6)
        ),
        saved(torch.ones(1, dtype=torch.uint16), "legacy"),
        saved(Net()),
        saved(torch.nn.Parameter(torch.ones(2))),
        saved(Reduces(set, (), None, iter([1]))),
        pickle.dumps({"a": 1}, 2),
        gzip.compress(written()),
        written(format="tar"),
        zipped({name.removeprefix("archive/"): data for name, data in GOOD.items()}),
        zipped({name: data for name, data in GOOD.items() if name != "archive/version"}),
        zipped(GOOD, 8),
        written()[:-30],
    ],
    ids=lambda data: str(len(data)),
)
def test_weights_only_agrees_with_torch(data):
    try:
        with quiet():
            torch.load(io.BytesIO(data), weights_only=True)
        accepted = True
    except Exception:
        accepted = False
    report = ptfile.scan(data)
    assert report.weights_only is accepted
    assert bool(report.reasons) is not accepted


HIDING_PLACES = {
    "plain": saved([HARMFUL]),
    "protocol 4": saved([HARMFUL], pickle_protocol=4),
    "dropped from the stack": zipped(GOOD | {"archive/data.pkl": PAYLOAD[:-1] + b"0N."}),
    "bytes in bytes": saved({"b": saved({"p": PAYLOAD})}),
    "another record": zipped(GOOD | {"archive/extra.pkl": PAYLOAD}),
    "a shadowed record": zipped([("archive/data.pkl", PAYLOAD), *GOOD.items()]),
    "another case": zipped(GOOD | {"archive/DATA.PKL": PAYLOAD}),
    "another member": zipped({"a.pt": written(), "b.txt": PAYLOAD}),
    "a second save": written(format="legacy") + saved(HARMFUL, "legacy"),
    "a legacy header": written(format="legacy").replace(b"\x80\2M\xe9\3.", PAYLOAD),
    "after a pickle": pickle.dumps(1, 2) + b"I1\n0" + pickle.dumps(HARMFUL, 0),
    "before a cut": saved([HARMFUL, "x" * 500], "legacy")[:300],
    "after a bad tensor": zipped(
        GOOD | {"archive/data.pkl": b"\x80\2ctorch._utils\n_rebuild_tensor_v2\n)R" + PAYLOAD}
    ),
    "behind a bad CRC": flipped(saved([HARMFUL, "abcdef"]), np.frombuffer(b"abcdef", "u1")),
    "compressed": gzip.compress(PAYLOAD),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_harmful_name_is_found_wherever_it_is(place):
    report = ptfile.scan(HIDING_PLACES[place])
    assert (report.dangerous, report.ok) == ((MKDIR,), False)
    assert not os.path.exists("made")


def test_it_passes_only_if_all_was_read_and_all_is_allowed():
    data = saved({"args": argparse.Namespace(), "w": torch.ones(1)})
    report = ptfile.scan(data)
    assert (report.ok, report.foreign) == (False, ("argparse.Namespace",))
    assert "torch.FloatStorage" in report.allowed
    assert ptfile.scan(data, allow="argparse.*").ok
    assert ptfile.scan(written(format="safetensors")).ok
    assert not ptfile.scan(written(format="legacy")[:200]).ok
    assert not ptfile.scan(b"Not Found").ok


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("model.pkl", NAMES_SYSTEM),
        ("deep/MODEL.PT", NAMES_SYSTEM),
        ("notes.txt", NAMES_SYSTEM),
        ("._notes", NAMES_SYSTEM),
        ("unmarked", b"N0cos\nsystem\n."),
        ("packed", gzip.compress(NAMES_SYSTEM)),
        ("bundle.dat", zipped({"readme": b"hello", "inner": NAMES_SYSTEM})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_recursive_scan_finds_a_pickle_under_any_name(name, data):
    put("d/good.pt", written())
    put(f"d/{name}", data)
    assert "os.system" in run("scan", "-r", "d", status=1)[0]


def test_a_recursive_scan_finds_a_pickle_in_an_unzipped_checkpoint_and_in_a_store():
    ptfile.save(STATE, "a.pt")
    shutil.unpack_archive("a.pt", "d", "zip")
    run("scan", "-r", "d")
    put(f"d/{os.listdir('d')[0]}/extra", NAMES_SYSTEM)
    assert "os.system" in run("scan", "-r", "d", status=1)[0]
    store = pytest.importorskip("fsspec").filesystem("memory")
    store.pipe({"/verdicts/good.pt": written(), "/verdicts/other": NAMES_SYSTEM})
    assert "os.system" in run("scan", "-r", "memory://verdicts", status=1)[0]


def test_a_recursive_scan_counts_what_it_skips_and_info_finds_no_more():
    put("d/model.pt", written())
    put("d/model.pkl", pickle.dumps([1]))
    put("d/requirements.txt", b"click\nnumpy\n")
    put("d/table.csv.gz", gzip.compress(b"a,b\n1,2\n"))
    put("d/code.zip", zipped({"main.py": b"print(1)"}))
    put("d/.git/HEAD", b"ref")
    assert "skipped 4 other files" in run("scan", "-r", "d")[1]
    assert "model.pkl" not in run("info", "-r", "d")[0]


def test_only_its_exact_name_accepts_a_dangerous_global():
    assert ptfile.scan(NAMES_SYSTEM, allow=["*", "os.*"]).dangerous == ("os.system",)
    assert ptfile.scan(NAMES_SYSTEM, allow=iter(["os.system"])).ok


def test_source_text_and_bytecode_count_as_code():
    files = [saved(torch.fx.symbolic_trace(torch.nn.Linear(1, 1)))]
    files += [pytest.importorskip(name).dumps(lambda: 1) for name in ("cloudpickle", "dill")]
    assert all(ptfile.scan(data, allow="*").has_code for data in files)
    assert not ptfile.scan(saved(torch.nn.Linear(1, 1))).has_code


@pytest.mark.skipif(os.name == "nt", reason="pipes differ")
@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("scan good.pt bad.pkl", 1),
        ("verify --json good.pt missing.pt", 2),
        ("convert good.pt - --format zip", 2),
        ("verify good.pt", 0),
    ],
)
def test_a_closed_pipe_changes_no_verdict(words, status):
    put("good.pt", written())
    put("bad.pkl", NAMES_SYSTEM)
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ptfile", *words.split()]
    assert subprocess.run(command, stdout=writer, stderr=writer).returncode == status
    os.close(writer)
