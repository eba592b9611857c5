"""Pins what is public. A release may add to interface.json, and may never change or remove.

After an addition, `python -m tests.package.test_interface` rewrites interface.json.
"""

import dataclasses
import inspect
import io
import json
import typing
from pathlib import Path

import numpy as np
import pytest

import ptfile
from ptfile.cli.group import COMMANDS, cli
from ptfile.operations.batch import Failure
from tests.support import FIXTURES, ROOT, STATE, run, written

PINS = Path(__file__).with_name("interface.json")
TINY = ROOT / "examples" / "tiny.ckpt"
EVERY_TENSOR = (
    "dtype shape ndim size nbytes layout device requires_grad attributes strides offset storage "
    "numpy to_dense to_scipy dequantize"
)
SOME_TENSORS = (
    "components values indices crow_indices col_indices ccol_indices row_indices "
    "scale zero_point axis shards"
)
KINDS = {
    "dense": ("torch-2.13/lightning.ckpt", None, ""),
    "meta": ("torch-2.13/meta.pt", "meta", ""),
    "sparse_coo": ("torch-1.4/sparse_coo.pt", "coalesced", "components values indices"),
    **{
        f"sparse_{name}": ("torch-2.13/sparse_compressed.pt", name, f"components values {indexes}")
        for names, indexes in (
            (("csr", "bsr"), "crow_indices col_indices"),
            (("csc", "bsc"), "ccol_indices row_indices"),
        )
        for name in names
    },
    "quantized": ("torch-1.10/quantized.pt", "qint8", "scale zero_point axis"),
    "chunked": ("torch-2.13/dtensor.pt", "sharded", "shards"),
}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [("*" * (p.kind is p.KEYWORD_ONLY)) + str(p.replace(annotation=p.empty)) for p in found]


def fields(kind):
    """The keys of a report's JSON, with those of the records in it."""
    if not dataclasses.is_dataclass(kind):
        return [key for inner in typing.get_args(kind) for key in fields(inner)]
    hints = {name: hint for name, hint in typing.get_type_hints(kind).items() if name[0] != "_"}
    return [
        key
        for name, hint in hints.items()
        for key in (name, *(f"{name}.{k}" for k in fields(hint)))
    ]


def class_members(kind):
    names = set(vars(kind))
    if dataclasses.is_dataclass(kind):
        names = {*dir(kind), *(field.name for field in dataclasses.fields(kind))}
    return sorted(name for name in names if name[0] != "_")


def tensor_of(kind):
    file, name, _ = KINDS[kind]
    checkpoint = ptfile.open((FIXTURES / file).read_bytes())
    return checkpoint[name or next(iter(checkpoint))]


def present(value, names):
    return sorted(name for name in names.split() if hasattr(value, name))


def live_members():
    """The documented members that real objects have, wherever their classes keep them."""
    data, dense = written(), tensor_of("dense")
    checkpoint = ptfile.open(TINY.read_bytes())
    mapping = "format tree paths metadata close keys values items get __enter__ __exit__"
    opaque = "class_ args_ kwargs_ state_ items_ __getitem__ __len__ __contains__ __iter__"
    found = {
        "a checkpoint": present(checkpoint, mapping),
        "an opaque": present(checkpoint.tree["args"], opaque),
        "a storage": present(dense.storage, "key nbytes file_offset"),
        "a dtype": present(dense.dtype, "name itemsize"),
    }
    for kind in KINDS:
        found[f"a {kind} tensor"] = present(tensor_of(kind), f"{EVERY_TENSOR} {SOME_TENSORS}")
    reports = {
        "convert": ptfile.convert(data, io.BytesIO()),
        "diff": ptfile.diff(data, data),
        "failure": ptfile.batch("info", [b"not a checkpoint"])[0],
        **{n: getattr(ptfile, n)(data) for n in ("info", "scan", "show", "stats", "verify")},
    }
    for name, report in reports.items():
        found[f"a report of {name}"] = present(report, " ".join([*report.to_dict(), "to_dict"]))
    return found


def interface():
    found = {"__all__": sorted(ptfile.__all__)}
    for name in ptfile.__all__:
        value = getattr(ptfile, name)
        if inspect.isfunction(value):
            found[name] = parameters(value)
            if keys := fields(typing.get_type_hints(value)["return"]):
                found[f"{name} report"] = keys
        elif inspect.ismodule(value):
            found |= {f"{name}.{n}": parameters(getattr(value, n)) for n in value.__all__}
        elif issubclass(value, BaseException):
            found[name] = [base.__name__ for base in value.__bases__]
        else:
            found[name] = class_members(value)
    for name in COMMANDS:
        found[f"ptfile {name}"] = [
            flag for p in cli.get_command(None, name).params for flag in p.opts if flag[0] == "-"
        ]
    found["ls row"] = list(json.loads(run("ls", TINY, "--json")[0])[0])
    found["failure report"] = fields(Failure)
    return found | live_members()


def test_the_public_interface_is_the_pinned_one():
    assert interface() == json.loads(PINS.read_text())


@pytest.mark.parametrize("release", sorted(FIXTURES.glob("released-*")), ids=lambda path: path.name)
def test_all_that_a_release_offered_is_still_there(release):
    today = interface()
    for name, entries in json.loads((release / "interface.json").read_text()).items():
        assert [entry for entry in entries if entry not in today.get(name, ())] == [], name
        if inspect.isfunction(getattr(ptfile, name, None)):
            positional = [entry for entry in entries if entry[0] != "*"]
            assert today[name][: len(positional)] == positional
            added = [entry for entry in today[name] if entry not in entries]
            assert all("=" in entry or entry[:2] == "**" for entry in added), name


@pytest.mark.parametrize("kind", KINDS)
def test_a_tensor_has_the_members_of_its_own_kind_and_of_no_other(kind):
    tensor = tensor_of(kind)
    assert isinstance(tensor, ptfile.Tensor)
    assert present(tensor, EVERY_TENSOR) == sorted(EVERY_TENSOR.split())
    assert present(tensor, SOME_TENSORS) == sorted(KINDS[kind][2].split())


@pytest.mark.parametrize(
    "expression",
    [
        lambda t: t[...],
        lambda t: t[1:3, ::2],
        lambda t: t[0],
        lambda t: np.ones(6, "f4") + t,
        lambda t: t + np.ones(6, "f4"),
        np.asarray,
        np.transpose,
        lambda t: np.transpose(t, (1, 0)),
        lambda t: np.reshape(t, (3, 8)),
    ],
)
def test_indexing_and_numpy_calls_on_a_tensor_give_arrays(expression):
    result = expression(ptfile.open(written())["stem.weight"])
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, expression(STATE["stem.weight"]))


def test_a_checkpoint_and_its_storages_say_where_things_lie():
    data = written({"model": STATE})
    checkpoint = ptfile.open(data)
    tensor = checkpoint["model.stem.weight"]
    assert (checkpoint.format, checkpoint.metadata) == ("zip", {})
    assert checkpoint.tree["model"]["stem.weight"] is tensor
    assert checkpoint.paths["model.stem.weight"] == ("model", "stem.weight")
    assert (tensor.dtype, tensor.dtype.name, tensor.dtype.itemsize) == ("float32", "float32", 4)
    storage = tensor.storage
    assert storage.key == "0"
    assert data[storage.file_offset :][: storage.nbytes] == STATE["stem.weight"].tobytes()


def test_the_members_of_special_tensors_hold_their_parts():
    sparse, quantized, chunked = map(tensor_of, ("sparse_csr", "quantized", "chunked"))
    assert list(sparse.components) == ["crow_indices", "col_indices", "values"]
    assert all(getattr(sparse, name) is part for name, part in sparse.components.items())
    assert quantized.axis is None
    values = (quantized.numpy().astype("f4") - quantized.zero_point) * quantized.scale
    np.testing.assert_allclose(quantized.dequantize(), values, rtol=1e-6)
    ((offsets, part),) = chunked.shards
    assert offsets == (0,) * chunked.ndim
    np.testing.assert_array_equal(part, chunked)


if __name__ == "__main__":
    lines = [f"  {json.dumps(name)}: {json.dumps(pins)}" for name, pins in interface().items()]
    PINS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
