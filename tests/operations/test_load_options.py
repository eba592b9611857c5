"""`load` with the options of `convert` gives what loading that conversion gives."""

import argparse
import enum
import io
import sys

import numpy as np
import pytest
import torch

import ptfile
from tests.oracle import Net, assert_same, assert_same_tree, bits, saved, training_checkpoint
from tests.support import CountingFile, flipped, peak_megabytes, put, python, quiet, written

FUSE = {
    "version": 1,
    "tensors": [
        {"to": "both", "from": ["embed.weight", "head.weight"], "steps": [{"concat": 1}]},
        {"to": ["low", "high"], "from": "body.0.weight", "steps": [{"split": 2}]},
    ],
}


def converted(source, framework="torch", **options):
    ptfile.convert(source, file := io.BytesIO(), format="zip", **options)
    return ptfile.load(file.getvalue(), framework=framework)


def layout(tree):
    """The strides of each tensor, and the first name on its storage."""
    firsts = {}
    return {
        name: (t.stride(), firsts.setdefault(t.untyped_storage()._cdata, name))
        for name, t in ptfile.flatten(tree).items()
    }


@pytest.mark.parametrize(
    "options",
    [
        {"include": "state_dict.body"},
        {"exclude": ["optimizer.state.1", "*.bias", "epoch"]},
        {"strip_prefix": "body.", "rename": [("weight$", "kernel")], "reindex": True},
        {"transpose": "*.weight:1,0"},
        {"transpose": "state_dict.head.weight", "dtype": "bfloat16"},
        {"dtype": torch.float64, "keep_dtype": "state_dict.embed"},
        {"key": "state_dict.body", "rename": "^0=first", "dtype": "bf16", "transpose": "first.w*"},
        {"key": "state_dict", "map": FUSE},
        {"key": "state_dict", "map": FUSE, "rename": "low=a", "transpose": "a", "dtype": "half"},
    ],
    ids=str,
)
@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.filterwarnings("ignore:.*optimizer.state.0.step.*stays float32")
def test_each_option_gives_what_convert_writes(options, mmap):
    source = put("m.pt", saved(training_checkpoint()))
    found = ptfile.load(source, framework="torch", mmap=mmap, **options)
    expected = converted(source, **options)
    assert_same_tree(found, expected)
    assert layout(found) == layout(expected)
    arrays = ptfile.flatten(ptfile.load(source, mmap=mmap, **options))
    assert_same(arrays, ptfile.flatten(expected))
    assert all(array.flags.writeable for array in arrays.values())


@pytest.mark.parametrize(
    "options",
    [
        {"exclude": ["ema.b", "again.lr"]},
        {"include": ["ema.a", "again"]},
        {"transpose": "ema.a"},
        {"transpose": "ema.b"},
        {"transpose": "pair.1.0"},
        {"dtype": "float16", "keep_dtype": "model.b"},
    ],
    ids=str,
)
def test_what_is_shared_is_edited_by_one_name_alone(options):
    w, settings = torch.arange(6.0).reshape(2, 3), {"lr": 1, "beta": 2}
    state, inner = {"a": w, "b": w}, (w,)
    tree = {"model": state, "ema": state, "pair": (inner, inner), "hp": settings, "again": settings}
    found = ptfile.load(saved(tree), framework="torch", **options)
    expected = converted(saved(tree), **options)
    assert_same_tree(found, expected)
    assert layout(found) == layout(expected)


def test_objects_stay_and_their_tensors_are_edited():
    net = Net()
    optimizer = {net.head.weight: {"count": 1}}
    source = saved({"net": net, "args": argparse.Namespace(lr=0.1), "state": optimizer})
    options = {"dtype": "bfloat16", "transpose": "net.body.0.weight"}
    tree = ptfile.load(source, framework="torch", **options)
    assert (tree["args"].class_, tree["net"].class_) == ("argparse.Namespace", "tests.oracle.Net")
    assert_same(ptfile.flatten(tree["net"]), converted(source, **options)["net"])
    assert tree["net"].head.weight is tree["net"].embed.weight is next(iter(tree["state"]))
    assert type(tree["net"].head.weight) is torch.nn.Parameter
    (key,) = ptfile.load(source, **options)["state"]
    assert bits(key.numpy()) == bits(net.head.weight.bfloat16())


def test_a_map_names_a_pickled_module_as_its_state_dict():
    source = saved(Net())
    assert_same(ptfile.load(source, map=FUSE), converted(source, map=FUSE))


def test_a_tree_that_holds_itself_is_still_loaded():
    tree = {"w": torch.ones(2), "v": torch.ones(2)}
    tree["self"] = tree
    found = ptfile.load(saved(tree), exclude="v", dtype="half")
    assert found["self"] is found and list(found) == ["w", "self"] and found["w"].dtype == "f2"


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_every_kind_of_tensor_is_cast_or_spared(framework):
    rows = [torch.ones(2, 3), torch.full((1, 3), 2.5)]
    with quiet():
        tree = {
            "sparse": torch.eye(3).to_sparse_csr(),
            "nested": torch.nested.nested_tensor(rows),
            "jagged": torch.nested.nested_tensor(rows, layout=torch.jagged),
            "q": {"weight": torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)},
            "meta": torch.ones(2, device="meta"),
            "numpy": np.ones(2),
            "empty": torch.ones(0, 3),
            "scalar": torch.tensor(1.5),
        }
        found = ptfile.load(saved(tree), dtype="float16", framework=framework)
    found["q"] = found["q"]["weight"]
    dtypes = {name: str(value.dtype).removeprefix("torch.") for name, value in found.items()}
    assert dtypes == dict.fromkeys(tree, "float16") | {"q": "qint8"}
    assert bits(found["sparse"].to_dense()) == bits(torch.eye(3).half())
    assert bits(found["nested"][1]) == bits(found["jagged"][1]) == bits(rows[1].half())
    with pytest.raises(ptfile.UnsupportedError, match="jagged tensor cannot be transposed"):
        ptfile.load(saved(tree), transpose="jagged.*", framework=framework)


def test_large_tensors_are_right_across_blocks():
    tree = {"w": torch.randn(900, 700), "k": torch.randn(40, 50, 20, 20), "i": torch.arange(9)}
    seen = []
    found = ptfile.load(
        put("m.pt", saved(tree)),
        transpose=["w", "k:2,3,1,0"],
        dtype="bfloat16",
        progress=lambda *pair: seen.append(pair),
    )
    expected = {"w": tree["w"].T.bfloat16(), "k": tree["k"].permute(2, 3, 1, 0).bfloat16()}
    assert_same(found, expected | {"i": tree["i"]})
    total = sum(array.nbytes for array in found.values())
    assert seen == sorted(seen) and seen[-1] == (total, total) and seen[0][1] == total


@pytest.mark.parametrize("options", [{}, {"dtype": "half"}, {"transpose": "*"}], ids=str)
def test_only_the_selected_bytes_are_read(options):
    flat = torch.ones(1 << 20)
    tree = {"a": torch.ones(4, 4), "view": flat[:16].view(4, 4), "flat": flat, "b": flat + 1}
    file = CountingFile(saved(tree))
    assert list(ptfile.load(file, include=["a", "view"], verify=False, **options)) == ["a", "view"]
    assert file.count < 300_000
    ptfile.load(file := CountingFile(file.getvalue()), include=["a", "view"], **options)
    assert file.count < 300_000 + flat.nbytes


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_overflow_is_refused_under_its_new_name(framework):
    w = torch.tensor([1e6, 1.0])
    source, options = saved({"a": w, "b": w}), {"rename": "a=x", "dtype": "f16"}
    with pytest.raises(ptfile.UnsupportedError, match=r"'x'.*too large for float16"):
        ptfile.load(source, **options, framework=framework)
    found = ptfile.load(source, **options, framework=framework, accept="overflow")
    assert found["x"].tolist() == [np.inf, 1] and found["x"] is found["b"]


def test_damage_is_named_unless_it_is_left_out_or_unchecked():
    data = written({"good": np.ones(4, "f4"), "bad": np.full(4, 7, "f4")})
    data = flipped(data, data.index(np.full(4, 7, "f4").tobytes()))
    with pytest.raises(ptfile.ChecksumError, match="tensor 'bad'"):
        ptfile.load(data, dtype="half", rename="bad=other")
    assert list(ptfile.load(data, dtype="half", exclude="bad")) == ["good"]
    assert ptfile.load(data, dtype="half", verify=False)["bad"][1] == 7


def test_a_cast_does_not_fill_in_a_huge_view():
    with pytest.raises(ptfile.LimitError):
        ptfile.load(saved({"w": torch.ones(1).expand(1 << 40)}), dtype="half")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": "boddy"}, "include 'boddy' matches nothing"),
        ({"rename": "nowhere=x"}, "rename 'nowhere' matches nothing"),
        ({"rename": "embed=head"}, "collide"),
        ({"transpose": "*:1,1"}, "no permutation"),
        ({"dtype": "int8"}, "must be a floating type"),
        ({"keep_dtype": "head"}, "give both"),
    ],
    ids=str,
)
def test_a_wrong_option_is_refused_as_by_convert(options, message):
    with pytest.raises(ptfile.UsageError, match=message):
        ptfile.load(saved(Net().state_dict()), **options)


def test_a_plain_load_imports_none_of_this():
    code = "import ptfile, sys; ptfile.load(sys.argv[1]); print(*sys.modules)"
    modules = python(code, put("m.pt", written())).split()
    assert {name for name in modules if name.startswith("ptfile.editing.")} == {
        *("ptfile.editing.options", "ptfile.editing.pipeline")
    }


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_cast_never_holds_both_copies():
    ptfile.save({"w": np.zeros((4000, 5000), "f4")}, "m.pt")
    base = peak_megabytes("import ptfile, numpy; ptfile.load, ptfile.convert")
    for call in ("load('m.pt', dtype='half', transpose='w')", "open('m.pt')['w'].numpy('f2')"):
        assert peak_megabytes(f"import ptfile; ptfile.{call}") - base < 40 + 30


def test_the_parts_of_a_nested_tensor_are_spared_together_and_never_transposed():
    data = saved({"n": torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)])})
    assert (
        ptfile.load(data, framework="torch", dtype="half", keep_dtype="n")["n"].dtype
        is torch.float32
    )
    with pytest.raises(ptfile.UsageError, match="only some parts"):
        ptfile.load(data, dtype="half", keep_dtype="n.0")
    with pytest.raises(ptfile.UnsupportedError, match="cannot be transposed"):
        ptfile.load(data, transpose="n.*")


def test_the_overflow_of_a_nested_tensor_with_one_part_is_listed_once():
    data = saved({"n": torch.nested.nested_tensor([torch.tensor([1e9, 1])])})
    report = ptfile.convert(data, "half.pt", dtype="half", accept="overflow")
    assert [change.name for change in report.changes if change.kind == "overflow"] == ["n.0"]


def test_verify_checks_all_of_a_storage_that_is_read_in_part():
    flat = torch.full((1 << 20,), 7.0)
    data = saved({"a": flat[:8], "b": flat[8:]})
    damaged = flipped(data, data.index(flat[:8].numpy().tobytes()), 0)
    with pytest.raises(ptfile.ChecksumError):
        ptfile.load(damaged, include="a", verify=True)


def test_a_cast_spares_a_quantizer_without_a_warning():
    tree = {"l.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "l.weight_scale": torch.ones(1)}
    assert ptfile.load(saved(tree), dtype="bfloat16")["l.weight_scale"].dtype == np.float32


@pytest.mark.parametrize(
    "options",
    [
        {"transpose": ("w", (1, 0))},
        {"transpose": {"w": "1,0"}},
        {"transpose": True},
        {"rename": str.upper},
        {"transpose": "w:0,2,1"},
    ],
)
def test_a_rule_of_the_wrong_form_is_a_usage_error(options):
    with pytest.raises(ptfile.UsageError):
        ptfile.load(written({"w": np.ones((2, 2))}), **options)


@pytest.mark.parametrize(("spelling", "name"), [(float, "float64"), ("bf16", "bfloat16")])
def test_a_dtype_is_spelt_alike_everywhere(spelling, name):
    data = written({"w": np.ones(2, "f4")})
    tensor = ptfile.open(data)["w"]
    made = (
        ptfile.load(data, dtype=spelling)["w"],
        tensor.numpy(spelling),
        ptfile.lazy.cast(tensor, spelling),
    )
    assert [each.dtype.name for each in made] == [name] * 3


def test_a_version_from_a_file_and_an_enum_key_are_saved_as_text():
    ptfile.save(ptfile.load(saved({"v": torch.__version__})), "again.pt")
    assert torch.load("again.pt") == {"v": str(torch.__version__)}
    key = enum.Enum("Part", {"HEAD": "head"}, type=str).HEAD
    assert list(ptfile.load(written({key: np.ones(1)}, "safetensors"))) == ["head"]
