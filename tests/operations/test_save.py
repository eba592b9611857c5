import argparse
import collections
import datetime
import errno
import io
import os
import zipfile

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given

import ptfile
from ptfile.dtypes import TORCH_DTYPES
from ptfile.formats.containers import zip_writer
from ptfile.sources import output
from tests.oracle import (
    CLASSIC,
    DENSE,
    Net,
    assert_same,
    assert_same_tree,
    bits,
    random_tensor,
    saved,
    trees,
)
from tests.support import FORMATS, STATE, files_here, put, python, quiet, signature, written

IN_SAFETENSORS = [name for name in DENSE if TORCH_DTYPES[name]._safetensors]
IN_NUMPY = [name for name in DENSE if hasattr(np, name + "_" * (name == "bool"))]


def through_torch(tree, format="zip", **options):
    ptfile.save(tree, "out.pt", format=format, **options)
    safe = format != "tar" and options.get("objects") != "keep"
    return torch.load("out.pt", weights_only=safe, mmap=format == "zip")


@given(tree=trees())
def test_torch_reads_any_zip_that_is_written(tree):
    for form in (tree, ptfile.load(saved(tree)), ptfile.open(saved(tree)).tree):
        assert_same_tree(through_torch(form), tree)


@pytest.mark.parametrize("format", ["legacy", "tar"])
@given(tree=trees(CLASSIC))
def test_torch_reads_the_old_containers(tree, format):
    assert_same_tree(through_torch(ptfile.load(saved(tree)), format), tree)
    assert_same_tree(ptfile.load("out.pt"), tree)


@given(tree=trees(IN_SAFETENSORS))
def test_safetensors_in_both_directions(tree):
    flat = ptfile.flatten(tree)
    ptfile.save(ptfile.flatten(ptfile.load(saved(tree))), "ours.safetensors")
    theirs = safetensors.torch.load_file("ours.safetensors")
    assert_same({name: theirs[name] for name in flat}, flat)
    assert_same(ptfile.load("ours.safetensors"), flat)
    safetensors.torch.save_file({name: t.clone() for name, t in theirs.items()}, "theirs.pt")
    assert_same(dict(sorted(ptfile.load("theirs.pt").items())), dict(sorted(flat.items())))


@given(tree=trees(IN_NUMPY))
def test_npz_in_both_directions(tree):
    flat = ptfile.flatten(tree)
    ptfile.save(flat, "ours.npz")
    with np.load("ours.npz") as theirs:
        assert_same(theirs, flat)
    for save in (np.savez, np.savez_compressed) if flat else ():
        save("theirs.npz", **{name: t.numpy().T.copy().T for name, t in flat.items()})
        assert_same(ptfile.load("theirs.npz"), flat)


def test_npz_values_that_are_not_numbers_are_read_too():
    np.savez(
        "v.npz",
        text=np.array(["ab"]),
        objects=np.array([{"a": 1}], object),
        big=np.arange(3, dtype=">i4"),
    )
    found = ptfile.load("v.npz")
    assert {name: a.tolist() for name, a in found.items()} == {
        "text": ["ab"],
        "objects": [{"a": 1}],
        "big": [0, 1, 2],
    }


def test_safetensors_metadata_and_packed_types():
    pairs = random_tensor("float4_e2m1fn_x2", 2, 3)
    safetensors.torch.save_file({"f4": pairs}, "a.safetensors", {"note": "é"})
    with ptfile.open("a.safetensors") as checkpoint:
        assert (checkpoint.metadata, checkpoint["f4"].shape) == ({"note": "é"}, (2, 3))
        ptfile.save(checkpoint, "b.safetensors", metadata={"more": "1"})
    with safetensors.safe_open("b.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "note": "é", "more": "1"}
        assert bits(file.get_tensor("f4")) == bits(pairs)
    header = b'{"six":{"dtype":"F6_E2M3","shape":[4],"data_offsets":[0,3]}}'
    six = ptfile.load(len(header).to_bytes(8, "little") + header + b"abc")
    assert safetensors.deserialize(written(six, "safetensors"))[0][1] == {
        "dtype": "F6_E2M3",
        "shape": [4],
        "data": b"abc",
    }


def test_any_numpy_or_jax_array_becomes_a_tensor():
    base = np.arange(24.0).reshape(4, 6)
    tree = {
        "reversed": base[::-1, ::-2],
        "big_endian": base.astype(">i4").T,
        "field": np.zeros(3, [("a", "u1"), ("b", "f4")])["b"],
        "bfloat16": base.astype(ml_dtypes.bfloat16)[1:, ::2],
        "e5m2": base.astype(ml_dtypes.float8_e5m2)[:, 1],
        "jax": jnp.arange(3, dtype=jnp.bfloat16),
    }
    expected = {name: np.asarray(a).astype(a.dtype.name) for name, a in tree.items()}
    assert_same(through_torch(tree), expected)
    ptfile.save(tree, "out.safetensors")
    assert_same(ptfile.load("out.safetensors"), expected)


@pytest.mark.parametrize("format", ["zip", "legacy", "tar"])
def test_ties_and_strides_survive(format):
    base = np.arange(24.0).reshape(4, 6)
    found = through_torch(
        {"a": base, "t": base.T, "part": base[1:, ::2], "own": base.copy()}, format
    )
    assert [t.stride() for t in found.values()] == [(6, 1), (1, 6), (6, 2), (6, 1)]
    pointers = [t.untyped_storage().data_ptr() for t in found.values()]
    assert pointers[0] == pointers[1] == pointers[2] != pointers[3]


def test_a_small_view_leaves_its_large_array_behind():
    large = np.zeros((2000, 500))
    assert (
        len(
            written(
                {"row": large[7], "column": large[:, 3], "mask": np.broadcast_to(1.0, (999, 999))}
            )
        )
        < 24_000
    )


def test_plain_values_that_torch_accepts():
    cycle = []
    cycle.append(cycle)
    values = [
        b"",
        b"\xff",
        bytearray(b"a"),
        {1, "a"},
        1j,
        -(2**900),
        "\ud800",
        collections.Counter("aa"),
        torch.Size([2]),
        torch.half,
        torch.device("cuda:1"),
    ]
    found = through_torch({"values": values, "cycle": cycle, "loss": np.float32(0.5)})
    assert (found["values"], found["loss"]) == (values, 0.5)
    assert found["cycle"][0] is found["cycle"]


def test_a_state_dict_keeps_its_metadata():
    state = Net().state_dict()
    assert through_torch(ptfile.load(saved(state)))._metadata == state._metadata


@pytest.mark.parametrize("threshold", [zip_writer.ZIP64_FROM, 90])
def test_records_are_aligned_and_checksummed_with_or_without_zip64(threshold, monkeypatch):
    monkeypatch.setattr(zip_writer, "ZIP64_FROM", threshold)
    assert_same(through_torch(STATE), STATE)
    assert zipfile.ZipFile("out.pt").testzip() is None
    assert all(t.storage.file_offset % 64 == 0 for t in ptfile.open("out.pt").values())


def test_the_bytes_do_not_depend_on_the_name_or_the_process():
    code = (
        "import sys, ptfile; ptfile.save({'s': set('abcdefg'), 't': {(1, 'x'), 2.5}}, sys.argv[1])"
    )
    for seed in "12":
        python(code, f"{seed}.pt", env=os.environ | {"PYTHONHASHSEED": seed})
    with open("1.pt", "rb") as one, open("2.pt", "rb") as two:
        assert one.read() == two.read()


@pytest.mark.parametrize(
    ("name", "format"), [("a.pth.tar", "zip"), ("a.safetensors", "safetensors"), ("a.npz", "npz")]
)
def test_the_suffix_picks_the_format(name, format):
    ptfile.save(STATE, name)
    assert ptfile.open(name).format == format


@pytest.mark.parametrize(
    ("value", "format", "words"),
    [
        (argparse.Namespace(), "zip", 'Namespace.*objects="plain"'),
        (datetime.date.min, "zip", "date"),
        (2**3000, "zip", "255 bytes"),
        (np.array(["text"]), "zip", "<U4"),
        (np.zeros(1, "u2"), "legacy", "uint16.*zip"),
        (np.zeros(1, "c16"), "safetensors", "complex128"),
        (7, "safetensors", "int"),
        (np.zeros(1, ml_dtypes.bfloat16), "npz", "bfloat16.*safetensors"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_its_path(value, format, words):
    with pytest.raises(ptfile.UnsupportedError, match=words) as caught:
        ptfile.save({"a": [{"b": value}]}, "out", format=format)
    assert "'a.0.b'" in str(caught.value)
    assert files_here() == []


def test_objects_plain_sanitises():
    tree = ptfile.load(
        saved(
            {"args": argparse.Namespace(lr=0.1, day=datetime.date(2020, 1, 2)), "w": torch.ones(1)}
        )
    )
    assert through_torch(tree, objects="plain")["args"] == {"lr": 0.1, "day": "2020-01-02"}
    with pytest.warns(ptfile.FileWarning, match="left out 'args'"):
        assert list(ptfile.load(written(tree, "safetensors", objects="plain"))) == ["w"]


def test_a_live_tensors_attributes_are_saved_or_refused():
    weight = torch.nn.Parameter(torch.ones(2))
    weight.unit = "m"
    assert through_torch({"w": weight})["w"].unit == "m"
    with pytest.raises(ptfile.UnsupportedError, match=r"attributes 'unit'.*plain"):
        ptfile.save({"w": weight}, "a.safetensors")
    weight.loader = lambda: None
    with pytest.raises(ptfile.UnsupportedError, match="plain"):
        ptfile.save({"w": weight}, "a.pt")
    assert vars(through_torch({"w": weight}, objects="plain")["w"]) == {}
    ptfile.convert({"w": weight}, "a.safetensors")
    assert ptfile.diff({"w": weight}, "a.safetensors").ok


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("format", ["zip", "legacy"])
def test_objects_keep_edits_a_checkpoint_for_its_own_program(lazy, format):
    net, tagged = Net().eval(), torch.ones(2).as_subclass(Tagged)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(2, 3)).sum().backward()
    optimizer.step()
    tagged.unit = "m"
    original = {"model": net, "opt": optimizer, "args": argparse.Namespace(lr=0.1), "gone": 1}
    data = saved(original | {"np": np.ones((2, 3), order="F"), "tagged": tagged})
    tree = ptfile.open(data).tree if lazy else ptfile.load(data)
    tree["args"].lr = 0.5
    del tree["gone"]
    with pytest.warns(ptfile.FileWarning, match="no safer"):
        found = through_torch(tree, format, objects="keep")
    assert (type(found["model"]), found["args"], "gone" in found) == (
        Net,
        argparse.Namespace(lr=0.5),
        False,
    )
    assert torch.equal(found["model"](torch.ones(2, 3)), net(torch.ones(2, 3)))
    weight = found["model"].head.weight
    assert type(weight) is torch.nn.Parameter and weight is found["model"].embed.weight
    assert torch.equal(
        found["opt"].state[weight]["exp_avg"], optimizer.state[net.head.weight]["exp_avg"]
    )
    assert found["np"].flags.f_contiguous
    assert (type(found["tagged"]), found["tagged"].unit) == (Tagged, "m")


@pytest.mark.parametrize("unnamed_files", [True, False])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_no_other(failure, unnamed_files, monkeypatch):
    def fail(done, total):
        raise failure

    if not unnamed_files:
        monkeypatch.setattr(output, "_open_unnamed", lambda folder: None)
    put("m.pt", written())
    with pytest.raises(type(failure)):
        ptfile.save({"w": np.zeros(2_000_000)}, "m.pt", progress=fail)
    assert files_here() == ["m.pt"]
    assert signature(ptfile.load("m.pt")) == signature(STATE)


@pytest.mark.parametrize("format", FORMATS)
def test_lazy_tensors_can_be_saved_over_their_own_file(format):
    os.chmod(put("m.pt", written()), 0o640)
    with ptfile.open("m.pt") as checkpoint:
        ptfile.save(checkpoint.tree, "m.pt", format=format)
    assert signature(ptfile.load("m.pt")) == signature(STATE)
    assert os.name == "nt" or os.stat("m.pt").st_mode & 0o777 == 0o640


def test_a_file_is_written_where_links_are_refused(monkeypatch):
    def refuse(*args, **options):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    ptfile.save(STATE, "m.pt")
    assert (files_here(), signature(ptfile.load("m.pt"))) == (["m.pt"], signature(STATE))


def test_a_target_may_take_a_few_bytes_at_a_time_and_never_seek():
    class Trickle(io.RawIOBase):
        data = b""

        def write(self, data):
            self.data += bytes(data[:50])
            return len(data[:50])

    target = Trickle()
    ptfile.save(STATE, target)
    assert target.data == written()


def test_a_deep_tree_is_written_without_recursion():
    tree = [np.ones(1)]
    for _ in range(20_000):
        tree = [tree]
    with quiet():
        assert [len(name) for name in ptfile.open(written(tree))] == [40_001]


def test_an_npz_of_nothing_opens():
    ptfile.save({}, "none.npz")
    assert ptfile.load("none.npz") == dict(np.load("none.npz")) == {}
