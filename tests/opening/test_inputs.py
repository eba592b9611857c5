"""Operations take what other operations give, and `save` can do what `convert` does."""

import gc
import io
import json
import os
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

import ptfile
from tests.support import FIXTURES, FORMATS, ROOT, STATE, flipped, put, quiet, signature, written

TINY = ROOT / "examples" / "tiny.ckpt"
WEIGHT = np.arange(6, dtype="f4").reshape(2, 3)


def tree_of(make=np.array):
    model = OrderedDict({"module.a.weight": make(WEIGHT), "module.a.bias": make(WEIGHT[0] + 1)})
    return {"model": model, "moments": [make(WEIGHT * 2), {"v": make(WEIGHT * 3)}], "epoch": 3}


def converted(source, **options):
    buffer = io.BytesIO()
    with quiet():
        ptfile.convert(source, buffer, **options)
    return buffer.getvalue()


def findings(report):
    return {key: value for key, value in report.to_dict().items() if key not in ("file", "other")}


def structure(node):
    """Every container and leaf by identity, so that any edit shows."""
    if isinstance(node, ptfile.Opaque):
        return id(node), structure(node.state_)
    if isinstance(node, dict):
        return id(node), [(key, structure(value)) for key, value in node.items()]
    if isinstance(node, list | tuple):
        return id(node), [structure(item) for item in node]
    return id(node), repr(node)


@pytest.fixture(params=["numpy", "torch", "jax", "lazy", "checkpoint"])
def source(request):
    """`tree_of()` in each form that is not a file."""
    if request.param == "torch":
        return tree_of(pytest.importorskip("torch").tensor)
    if request.param == "jax":
        return tree_of(pytest.importorskip("jax.numpy").array)
    if request.param == "numpy":
        return tree_of()
    checkpoint = ptfile.open(put("source.pt", written(tree_of())))
    request.addfinalizer(checkpoint.close)
    return checkpoint.tree if request.param == "lazy" else checkpoint


EDITS = [
    {},
    {"key": "model", "strip_prefix": "module."},
    {"key": ("moments", 1)},
    {"include": "model", "exclude": "*.bias"},
    {"rename": "weight=kernel", "transpose": "*.kernel", "dtype": "float16"},
    {"objects": "keep", "exclude": "moments", "rename": "weight=kernel", "dtype": "bfloat16"},
    {"format": "safetensors", "dtype": "float16"},
]


@pytest.mark.parametrize("options", EDITS, ids=lambda options: "+".join(options))
def test_convert_treats_a_tree_as_it_treats_the_file_and_leaves_it_alone(source, options):
    tree = source.tree if isinstance(source, ptfile.Checkpoint) else source
    before = structure(tree)
    result, expected = converted(source, **options), converted(written(tree_of()), **options)
    assert signature(ptfile.load(result)) == signature(ptfile.load(expected))
    assert ptfile.diff(result, expected).ok
    assert structure(tree) == before
    assert signature(ptfile.load(written(tree))) == signature(tree_of())


def test_convert_reports_the_names_that_a_tree_gave_its_tensors(source):
    report = ptfile.convert(source, "out.safetensors", key="model", strip_prefix="module.")
    assert [(t.name, t.source_name) for t in report.tensors] == [
        ("a.weight", "module.a.weight"),
        ("a.bias", "module.a.bias"),
    ]
    assert isinstance(report.file, str)


@pytest.mark.parametrize("options", [{}, {"key": "model"}, {"include": "moments", "sort": "max"}])
def test_stats_of_a_tree_are_those_of_the_file(source, options):
    expected = ptfile.stats(written(tree_of()), **options)
    assert findings(ptfile.stats(source, **options)) == findings(expected)


@pytest.mark.parametrize("key", [None, "model", "epoch", "model.module.a.weight"])
def test_show_of_a_tree_is_that_of_the_file(source, key):
    assert findings(ptfile.show(source, key)) == findings(ptfile.show(written(tree_of()), key))


def test_diff_takes_a_tree_on_either_side(source):
    same, other = written(tree_of()), tree_of() | {"epoch": 4}
    other["moments"][0][0, 0] += 0.5
    assert ptfile.diff(source, same).ok and ptfile.diff(same, source).ok
    assert ptfile.diff(source, source).ok
    report = ptfile.diff(source, other)
    assert [(t.name, t.differing, t.max_abs) for t in report.changed] == [("moments.0", 1, 0.5)]
    assert [(v.name, v.a, v.b) for v in report.values] == [("epoch", 3, 4)]
    assert ptfile.diff(source, other["model"], key_a="model").ok


def fail_to_convert(source):
    with pytest.raises(ptfile.UsageError, match="matches nothing"):
        converted(source, rename=["weight=w", "typo=x"], objects="keep")


CALLS = {
    "convert": lambda source: converted(source, rename="weight=w", dtype="f16", exclude="*.bias"),
    "keep": lambda source: converted(source, objects="keep", rename="weight=w", exclude="args.lr"),
    "drop": lambda source: converted(source, format="safetensors", tied="drop"),
    "stats": lambda source: ptfile.stats(source, key="state_dict"),
    "diff": lambda source: ptfile.diff(source, TINY, key="state_dict"),
    "show": lambda source: ptfile.show(source, "state_dict").value,
    "failure": fail_to_convert,
}


@pytest.mark.parametrize("call", CALLS)
def test_an_open_checkpoint_stays_open_and_unchanged(call):
    with ptfile.open(TINY) as checkpoint:
        before = structure(checkpoint.tree), list(checkpoint), dict(checkpoint.paths)
        CALLS[call](checkpoint)
        assert (structure(checkpoint.tree), list(checkpoint), checkpoint.paths) == before
        assert checkpoint.metadata == {}
        assert signature(dict(checkpoint)) == signature(ptfile.load(TINY))


@pytest.mark.parametrize("call", CALLS)
def test_a_loaded_tree_with_objects_stays_unchanged(call):
    tree = ptfile.load(TINY)
    before = structure(tree), signature(tree)
    CALLS[call](tree)
    assert (structure(tree), signature(tree)) == before


def test_keeping_objects_edits_a_copy_of_a_module():
    with ptfile.open(FIXTURES / "torch-1.10" / "yolo_like.pt") as checkpoint:
        before = structure(checkpoint.tree)
        result = ptfile.open(converted(checkpoint, objects="keep", dtype="float64"))
        assert list(result) == list(checkpoint)
        assert "float64" in {tensor.dtype.name for tensor in result.values()}
        assert structure(checkpoint.tree) == before


@pytest.mark.parametrize("format", FORMATS)
def test_an_open_checkpoint_converts_to_the_bytes_that_its_file_does(format):
    with ptfile.open(TINY) as checkpoint:
        assert converted(checkpoint, format=format) == converted(TINY, format=format)


def test_a_key_is_looked_up_in_the_subtree_that_was_opened():
    with ptfile.open(written(tree_of()), key="moments") as checkpoint:
        assert [t.name for t in ptfile.stats(checkpoint, key="1").tensors] == ["v"]


def test_an_open_checkpoint_passes_its_metadata_on():
    with ptfile.open(written(STATE, "safetensors", metadata={"note": "x"})) as checkpoint:
        assert ptfile.open(converted(checkpoint, format="safetensors")).metadata["note"] == "x"


def test_a_tree_may_mix_arrays_with_the_tensors_of_several_files():
    first, second = ptfile.open(written({"w": WEIGHT})), ptfile.open(written({"w": WEIGHT + 1}))
    report = ptfile.convert({"a": first["w"], "b": second["w"], "c": WEIGHT + 2}, "out.npz")
    assert [t.source_name for t in report.tensors] == ["a", "b", "c"]
    expected = {"a": WEIGHT, "b": WEIGHT + 1, "c": WEIGHT + 2}
    assert signature(ptfile.load("out.npz")) == signature(expected)


@pytest.mark.parametrize("form", [str, Path, ptfile.open], ids=["text", "path", "checkpoint"])
def test_a_list_of_sources_means_ranks(form):
    ranks = [
        form(put(f"rank{n}.pt", written({"q": WEIGHT + n, "same": WEIGHT, f"only{n}": WEIGHT})))
        for n in range(2)
    ]
    joined = ptfile.load(converted(ranks, concat="q:0"))
    assert list(joined) == ["q", "same", "only0", "only1"]
    np.testing.assert_array_equal(joined["q"], np.concatenate([WEIGHT, WEIGHT + 1]))
    for n, rank in enumerate(ranks):
        assert ptfile.diff(rank, f"rank{n}.pt").ok


def test_joining_open_checkpoints_does_not_edit_their_objects():
    with ptfile.open(TINY.read_bytes()) as first, ptfile.open(TINY.read_bytes()) as second:
        before = structure(first.tree), structure(second.tree)
        assert ptfile.diff([first, second], TINY).ok
        assert (structure(first.tree), structure(second.tree)) == before


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_of_arrays_is_a_tree(kind):
    arrays = kind([WEIGHT, WEIGHT + 1])
    assert [t.name for t in ptfile.stats(arrays).tensors] == ["0", "1"]
    assert signature(ptfile.load(converted(arrays))) == signature(arrays)


def test_a_bare_array_is_a_tree_and_not_the_bytes_of_a_file():
    assert ptfile.stats(np.arange(5, dtype="u1")).tensors[0].max == 4


@pytest.mark.parametrize("format", FORMATS)
def test_save_casts_the_floating_tensors_and_leaves_the_tree_alone(format):
    tree = dict(STATE)
    before = structure(tree)
    expected = {n: a.astype("f2") if a.dtype.kind == "f" else a for n, a in STATE.items()}
    assert signature(ptfile.load(written(tree, format, dtype="float16"))) == signature(expected)
    assert structure(tree) == before


def test_save_rounds_as_torch_does_and_keeps_ties():
    torch = pytest.importorskip("torch")
    weight = torch.arange(100.0) / 7
    ptfile.save({"a": weight, "b": weight}, "out.pt", dtype=torch.bfloat16)
    loaded = torch.load("out.pt", weights_only=True)
    assert torch.equal(loaded["a"], weight.bfloat16())
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr()


@pytest.mark.parametrize("format", [None, "zip"])
def test_save_writes_shards_that_other_programs_load(format):
    torch, other = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    ptfile.save(STATE, "hub", max_shard_size=100, format=format)
    (index,) = Path("hub").glob("*.index.json")
    assert index.name.startswith("pytorch_model.bin" if format else "model.safetensors")
    index = json.loads(index.read_text())
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in STATE.values())
    assert len(set(index["weight_map"].values())) == 2
    load = torch.load if format else other.load_file
    loaded = {name: load(f"hub/{index['weight_map'][name]}")[name].numpy() for name in STATE}
    assert signature(loaded) == signature(ptfile.load("hub")) == signature(STATE)


def test_save_and_convert_write_the_same_shards():
    options = {"max_shard_size": "0.5kB", "dtype": "bfloat16", "tied": "drop"}
    ptfile.save(ptfile.load(TINY, key="state_dict"), "saved", **options)
    ptfile.convert(TINY, "converted", key="state_dict", **options)
    saved, expected = (
        {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        for folder in ("saved", "converted")
    )
    assert saved == expected and len(saved) > 2


def test_save_drops_an_alias_only_when_asked():
    tree = {"embed": WEIGHT, "head": WEIGHT, "equal": WEIGHT.copy()}
    assert list(ptfile.open(written(tree, "safetensors"))) == ["embed", "head", "equal"]
    with quiet():
        dropped = ptfile.open(written(tree, "safetensors", tied="drop"))
    assert (list(dropped), dropped.metadata["head"]) == (["embed", "equal"], "embed")
    assert list(tree) == ["embed", "head", "equal"]


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8"},
        {"tied": "share"},
        {"max_shard_size": "large"},
        {"max_shard_size": 100, "objects": "keep"},
    ],
    ids=str,
)
def test_save_refuses_the_options_that_convert_refuses(options):
    for call, given in ((ptfile.convert, written()), (ptfile.save, STATE)):
        with pytest.raises(ptfile.UsageError):
            call(given, "out", **options)
    assert os.listdir() == []


@pytest.mark.parametrize("form", ["torch", "lazy", "checkpoint"])
def test_save_refuses_sparse_indices_that_are_out_of_bounds(form):
    torch = pytest.importorskip("torch")
    tree = {"s": torch.sparse_coo_tensor([[0, 7]], [1.0, 2.0], (3,), check_invariants=False)}
    torch.save(tree, "bad.pt")
    with ptfile.open("bad.pt") as checkpoint, pytest.raises(ptfile.CorruptError, match="'s'"):
        ptfile.save({"torch": tree, "lazy": checkpoint.tree, "checkpoint": checkpoint}[form], "out")
    assert os.listdir() == ["bad.pt"]


@pytest.mark.parametrize("format", ["zip", "safetensors"])
@pytest.mark.parametrize("form", [written, dict], ids=["file", "tree"])
def test_each_tied_name_is_reported_with_its_own_source_name(form, format):
    given = form({"m.embed": WEIGHT, "m.head": WEIGHT})
    report = ptfile.convert(given, "out", format=format, strip_prefix="m.", dtype="float16")
    pairs = [(t.name, t.source_name) for t in report.tensors]
    assert pairs == [("embed", "m.embed"), ("head", "m.head")]


@pytest.mark.parametrize(
    ("options", "name"),
    [({"exclude": "embed"}, "head"), ({"tied": "drop"}, "embed"), ({"rename": "^big=B"}, "embed")],
)
def test_an_overflow_is_reported_under_a_name_that_was_written(options, name):
    big = np.array([1e6, 1, -1e6], "f4")
    data = written({"embed": big, "head": big, "big": np.ones(1, "f4")})
    report = ptfile.convert(data, "out.safetensors", dtype="float16", accept="overflow", **options)
    overflows = {c.name: c.detail for c in report.changes if c.kind == "overflow"}
    assert overflows[name].startswith("2 ")
    assert overflows.keys() <= {t.name for t in report.tensors} & {"embed", "head"}


@pytest.mark.parametrize("call", [converted, ptfile.stats])
def test_a_checksum_error_names_the_tied_name_that_was_asked_for(call):
    data = flipped(written({"embed": WEIGHT, "head": WEIGHT}), WEIGHT)
    with pytest.raises(ptfile.ChecksumError, match="tensor 'head'"):
        call(data, include="head")


def test_using_a_tensor_under_another_name_does_not_rename_it_in_its_checkpoint():
    checkpoint = ptfile.open(flipped(written({"own": WEIGHT}), WEIGHT))
    with pytest.raises(ptfile.ChecksumError):
        ptfile.stats({"borrowed": checkpoint["own"]})
    with pytest.raises(ptfile.ChecksumError, match="tensor 'own'"):
        checkpoint["own"].numpy()


def ranks_with(*values):
    return [written({"w": WEIGHT, "value": value}) for value in values]


@pytest.mark.parametrize(
    "values",
    [
        (0.1, 0.1 + 1e-12),
        (10**400, 10**400 + 1),
        ([0] * 500, [0] * 500 + [1]),
        (set(range(500)), {*range(499), 1000}),
        (bytearray(500), bytearray(499) + b"\1"),
    ],
    ids=["floats", "integers", "lists", "sets", "bytearrays"],
)
def test_ranks_whose_values_differ_only_out_of_sight_are_noticed(values):
    with pytest.warns(ptfile.FileWarning, match="differ in .*value"):
        assert ptfile.open(ranks_with(*values)).tree["value"] == values[0]


@pytest.mark.parametrize(
    "values", [({0, 8}, {8, 0}), (float("nan"), float("nan"))], ids=["sets", "nan"]
)
def test_ranks_whose_values_are_the_same_give_no_warning(values, recwarn):
    ptfile.open(ranks_with(*values))
    assert [str(w.message) for w in recwarn if w.category is ptfile.FileWarning] == []


@pytest.mark.parametrize(
    "call",
    [
        ptfile.load,
        ptfile.verify,
        ptfile.stats,
        converted,
        lambda data, **options: ptfile.diff(data, written(), **options),
        lambda data, **options: written(ptfile.open(data), **options),
    ],
    ids=["load", "verify", "stats", "convert", "diff", "save"],
)
def test_the_garbage_collector_runs_while_data_moves(call):
    states = []
    call(written(), progress=lambda done, total: states.append(gc.isenabled()))
    assert set(states) == {True}
    assert gc.isenabled()


def test_transpose_matches_a_name_with_brackets_as_it_is_written():
    result = ptfile.load(converted(written({"w[0]": WEIGHT, "x": WEIGHT + 1}), transpose="w[0]"))
    assert signature(result) == signature({"w[0]": WEIGHT.T, "x": WEIGHT + 1})


def test_concat_matches_a_name_with_brackets_as_it_is_written():
    ranks = [written({"w[0]": WEIGHT + n}) for n in range(2)]
    assert ptfile.load(converted(ranks, concat="w[0]:0"))["w[0]"].shape == (4, 3)


def test_the_filters_take_whole_subtrees_also_with_brackets():
    data = written({"block[0]": {"w": WEIGHT}, "x": WEIGHT + 1})
    assert list(ptfile.open(converted(data, include="block[0]"))) == ["block[0].w"]
    assert list(ptfile.open(converted(data, exclude="block[0]"))) == ["x"]


@pytest.mark.parametrize(
    ("option", "subtree", "glob"),
    [("transpose", "block", "block.*"), ("concat", "block:0", "block.*:0")],
)
def test_transpose_and_concat_do_not_take_subtrees(option, subtree, glob):
    ranks = [written({"block": {"w": WEIGHT}})] * 2
    with pytest.raises(ptfile.UsageError, match="matches no"):
        converted(ranks, **{option: subtree})
    shape = ptfile.open(converted(ranks, **{option: glob}))["block.w"].shape
    assert shape == {"transpose": (3, 2), "concat": (4, 3)}[option]


class Holder:
    def __init__(self, value):
        self.value, self.itself = value, self


class Attributed(dict):
    pass


def test_tensors_in_a_callers_own_objects_are_measured_and_compared():
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.state[layer.bias]["exp_avg"].fill_(float("nan"))
    assert not ptfile.stats({"optimizer": optimizer}).ok
    assert ptfile.diff({"h": Holder(np.ones(2))}, {"h": Holder(np.ones(2))}).ok
    assert not ptfile.diff({"h": Holder(np.ones(2))}, {"h": Holder(np.zeros(2))}).ok


def test_a_callers_own_objects_convert_as_their_saved_copies_do():
    entries = Attributed(w=torch.ones(2))
    entries.extra = torch.zeros(3)
    tree = {"d": entries, "h": Holder(torch.ones(1)), "activation": torch.nn.ReLU}
    torch.save(tree, "saved.pt")
    reports = [ptfile.convert(source, io.BytesIO()) for source in (tree, "saved.pt")]
    assert reports[0].tensors == reports[1].tensors and len(reports[0].tensors) == 3


def test_concat_makes_ranks_of_a_list_of_trees():
    ptfile.convert([{"w": np.zeros((1, 2))}, {"w": np.ones((1, 2))}], "joined.pt", concat="w:0")
    assert torch.load("joined.pt")["w"].tolist() == [[0, 0], [1, 1]]


def test_salvage_refuses_a_checkpoint_whose_checksums_were_dropped():
    ptfile.save({"w": np.ones(2)}, "a.pt")
    with ptfile.open("a.pt", verify=False) as checkpoint, pytest.raises(ptfile.UsageError):
        ptfile.convert(checkpoint, "b.pt", salvage=True)


@pytest.mark.filterwarnings("ignore::ptfile.FileWarning")
def test_a_rename_in_a_kept_module_may_name_a_tensor_that_had_no_name():
    layer = torch.nn.Linear(2, 2)
    layer.register_buffer("seen", torch.ones(1))
    layer.register_buffer("scratch", torch.ones(1), persistent=False)
    torch.save(layer, "module.pt")
    report = ptfile.convert("module.pt", "out.pt", objects="keep", rename="scratch|seen=x\\g<0>")
    assert [t.name for t in report.tensors] == ["weight", "bias", "xseen", "xscratch"]
