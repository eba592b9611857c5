import argparse
import collections
import gzip
import io
import os
import pickle

import numpy as np
import pytest
import torch
from torch._weights_only_unpickler import _get_allowed_globals

import ptfile
from ptfile.operations.scan import torch_rules
from tests.oracle import Net, saved
from tests.support import Reduces, flipped, members, quiet, written, zipped

HARMFUL = Reduces(os.mkdir, ("made",))
MKDIR = f"{os.mkdir.__module__}.mkdir"
PAYLOAD = pickle.dumps(HARMFUL, 2)
GOOD = members(written())


def test_the_allowed_globals_are_torchs():
    assert set(_get_allowed_globals()) == torch_rules.ALLOWED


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
