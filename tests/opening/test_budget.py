"""Each way for a small file to ask for much is charged to the one budget; real files fit in it."""

import gzip
import io
import json
import pickle
import struct
import zipfile
from functools import partial

import numpy as np
import pytest
import torch

import ptfile
from tests.oracle import saved
from tests.support import members

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore::DeprecationWarning")


def deflated(entries):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return data.getvalue()


def long_script():
    script = io.BytesIO()
    torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), script)
    padding = b"class A(Module):\n" * 3_000_000
    entries = members(script.getvalue())
    return deflated({k: v + padding if k.endswith(".py") else v for k, v in entries.items()})


LITTLE_RESERVE = ptfile.Limits(expanded_bytes=110_000_000)


def large_mask():
    return gzip.compress(pickle.dumps(np.zeros(120_000_000, "u1")), 6)


def long_header():
    header = b'{"a":[' + b"[]," * 10_000_000 + b"1]}"
    return gzip.compress(struct.pack("<Q", len(header)) + header)


def sparse_of_stride_0():
    count = 30_000_000
    indexes = torch.zeros(1, 1, dtype=torch.int64).expand(2, count)
    values = torch.ones(1).expand(count)
    return saved(torch.sparse_coo_tensor(indexes, values, (2, 2), check_invariants=False))


def convert(data):
    ptfile.convert(data, io.BytesIO())


def show_as_json(data):
    ptfile.show(data).to_dict()


COSTLY = {
    "an index": (
        ptfile.open,
        lambda: deflated(
            {"model.safetensors.index.json": b'{"weight_map":{},"x":[' + b"[]," * 10**7 + b"1]}"}
        ),
    ),
    "a header": (ptfile.open, long_header),
    "TorchScript code": (ptfile.open, long_script),
    "empty members": (ptfile.open, lambda: gzip.compress(gzip.compress(b"") * 3_000_000)),
    "containers": (ptfile.open, lambda: gzip.compress(b"\x80\2(" + b"]" * 10**7 + b"l.")),
    "held bytes": (partial(ptfile.open, limits=LITTLE_RESERVE), large_mask),
    "sparse coordinates": (ptfile.load, sparse_of_stride_0),
    "ranges": (convert, lambda: pickle.dumps([range(1000) for _ in range(20_000)])),
    "a repeated value": (show_as_json, lambda: pickle.dumps([b"a" * 100_000] * 50_000)),
    "a repeated key": (
        show_as_json,
        lambda: pickle.dumps([{key: 1} for key in ["k" * 100_000] * 10_000]),
    ),
}


@pytest.mark.parametrize("kind", COSTLY)
def test_a_small_file_that_asks_for_much_is_refused_by_the_one_limit(kind):
    operation, make = COSTLY[kind]
    data = make()
    assert len(data) < 600_000
    with pytest.raises(ptfile.LimitError, match="expansion"):
        operation(data)


def test_a_higher_expansion_admits_it():
    limits = LITTLE_RESERVE._replace(expansion=200)
    assert len(ptfile.load(large_mask(), limits=limits)) == 120_000_000


def test_a_compressed_pickle_of_many_small_values_passes_every_command():
    rows = np.random.default_rng(0).integers(0, 600, (10_000, 4)).tolist()
    tree = {"w": np.ones(2), "boxes": [{"id": n, "box": row} for n, row in enumerate(rows)]}
    tree["labels"] = [n % 200 for n in range(300_000)]
    data = gzip.compress(pickle.dumps(tree))
    assert ptfile.diff(data, data).ok
    assert ptfile.show(data).value["labels"] == tree["labels"]
    output = io.BytesIO()
    ptfile.convert(data, output)
    assert torch.load(io.BytesIO(output.getvalue()))["boxes"] == tree["boxes"]


def test_a_config_that_every_layer_shares_is_compared_once():
    def layers(rate):
        config = {f"option{n}": [n, str(n)] for n in range(2000)} | {"rate": rate}
        return pickle.dumps([{"config": config, "index": n} for n in range(1000)])

    assert ptfile.diff(layers(0.1), layers(0.1), include="*").ok
    changed = ptfile.diff(layers(0.1), layers(0.2)).values
    assert [side[0]["config"]["rate"] for side in (changed[0].a, changed[0].b)] == [0.1, 0.2]


def test_keys_that_print_alike_all_reach_the_json():
    data = pickle.dumps({float("nan"): n for n in range(20_000)})
    value = json.loads(json.dumps(ptfile.show(data).value, allow_nan=False))
    assert sorted(value.values()) == list(range(20_000))


REPETITIVE = {
    "labels": lambda: ([n // 1000 for n in range(2_000_000)], 4),
    "a log": lambda: ([{"step": n, "lr": 0.1, "split": "train"} for n in range(200_000)], 4),
    "an identity matrix": lambda: (np.eye(2000), 2),
}


@pytest.mark.parametrize("kind", REPETITIVE)
def test_real_data_that_compresses_very_well_opens(kind):
    value, protocol = REPETITIVE[kind]()
    with ptfile.open(gzip.compress(pickle.dumps(value, protocol), 6)) as checkpoint:
        assert np.array_equal(checkpoint.tree, value)


def test_an_empty_array_of_objects_costs_nothing_however_long_an_axis_is():
    assert ptfile.load(pickle.dumps({"x": np.empty((10**12, 0), object)}))["x"].shape == (10**12, 0)
