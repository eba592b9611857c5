"""The fast paths for writing many tensors, against the general ones."""

import collections
import io
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load as load_safetensors

import ptfile
from ptfile.editing import objects
from ptfile.formats import safetensors, segments
from ptfile.formats.containers import zip_writer
from ptfile.formats.sharded import hub
from ptfile.formats.torch import pickler
from ptfile.pickling.writer import Stencil
from ptfile.sources.output import StreamOutput
from ptfile.tensors import runs, sharing
from ptfile.trees import pruning
from tests.oracle import bits, saved
from tests.support import flipped, quiet


def own_arrays():
    tree = {}
    for i in range(40):
        tree[f"é{i}"] = np.full((2, 3), i, np.float32)
        tree[str(i + 100)] = np.full((3, 2), i, ">i2")  # the name is also a storage's key
        tree[f"{i}.fortran"] = np.array([[i, 1, 2], [3, 4, 5]], np.float32, order="F")
        tree[f"{i}.deep"] = np.full((1,) * 17, i, np.uint16)
        tree[f"{i}.empty"] = np.zeros((0, 2))
        tree[i] = [np.array(i), tree[f"é{i}"], (np.full(i, i, np.uint32), "cpu")]
    return tree | {"large": np.ones(1 << 15), "last": np.ones(2)}


def arrays_and_views():
    tree = own_arrays()
    return tree | {f"{i}.view": [tree[f"é{i}"][1], tree[f"é{i}"].T] for i in range(0, 40, 3)}


def torch_tensors():
    flat, tree = torch.arange(400.0), collections.OrderedDict()
    for i in range(40):
        tree[f"{i}.weight"] = torch.full((2, 3), float(i))
        tree[f"{i}.grad"] = torch.full((2, 3), float(i), requires_grad=True)
        tree[f"{i}.parameter"] = torch.nn.Parameter(torch.full((2, 3), float(i)), i % 2 == 0)
        tree[f"{i}.t"] = torch.arange(i, i + 6).reshape(3, 2).bfloat16().t()
        tree[f"{i}.slice"] = flat[i * 5 : i * 5 + 5]
        tree[f"{i}.start"] = torch.arange(4.0 + i)[:2]
        tree[f"{i}.tied"] = {"again": tree[f"{i}.weight"].detach(), "same": tree[f"{i}.t"]}
    return tree


def lazy_tensors():
    return ptfile.open(saved(torch_tensors())).tree


def written(tree, **options):
    ptfile.save(tree, target := io.BytesIO(), **options)
    return target.getvalue()


@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, {"format": "legacy"}])
@pytest.mark.parametrize("make", [own_arrays, arrays_and_views, torch_tensors, lazy_tensors])
def test_many_tensors_are_written_as_they_would_be_one_by_one(make, options, monkeypatch):
    tree, options = make(), {"format": "zip"} | options
    if options["format"] == "legacy" and make in (own_arrays, arrays_and_views):
        tree = {n: a for n, a in ptfile.flatten(tree).items() if a.dtype.kind != "u"}
    stamped, tail = [], Stencil.tail
    monkeypatch.setattr(Stencil, "tail", lambda *args: stamped.append(1) or tail(*args))
    fast = written(tree, **options)
    assert len(stamped) > 40
    monkeypatch.setattr(pickler, "_PATTERNED", ())
    monkeypatch.setattr(sharing, "_loners", lambda tensors: {})
    monkeypatch.setattr(zip_writer, "LARGEST_FRAMED", 0)
    assert written(tree, **options) == fast


def test_torch_loads_many_small_tensors_with_their_values_and_kinds():
    tree = torch_tensors()
    loaded = torch.load(io.BytesIO(written(tree, format="zip")), weights_only=True)
    for name, tensor in ptfile.flatten(loaded).items():
        original = ptfile.flatten(tree)[name] if ".tied" in name else tree[name]
        assert torch.equal(tensor, original)
        assert (type(tensor), tensor.requires_grad) == (type(original), original.requires_grad)


def test_a_damaged_record_among_many_is_named_and_nothing_is_written(tmp_path):
    data = saved({f"w{i}": torch.full((4,), i + 0.5) for i in range(40)})
    damaged = flipped(data, data.index(np.full(4, 20.5, np.float32).tobytes()))
    with pytest.raises(ptfile.ChecksumError, match="w20"):
        ptfile.convert(damaged, tmp_path / "out.pt")
    assert not list(tmp_path.iterdir())


def test_a_refusal_among_many_tensors_names_its_place():
    tree = {"model": own_arrays() | {"bad": [np.ones(2), np.array(["text"])]}}
    with pytest.raises(ptfile.UnsupportedError, match=r"model\.bad\.1"):
        written(tree, format="zip")


def small_weights():
    """Some lose values in a cast, and some cannot be part of a run."""
    random, tree = torch.Generator().manual_seed(0), {}
    for i in range(60):
        dtype = (torch.float32, torch.bfloat16, torch.float64, torch.int16)[i % 7 % 4]
        tree[f"layer.{i}.weight"] = (torch.randn(3, 1 + i % 5, generator=random) + 5).to(dtype)
    tree["layer.7.weight"][0, 0], tree["layer.8.weight"][0, 0] = 1e-30, 1e30
    tree["layer.21.weight"][1, 0] = torch.nan
    tree["layer.30.weight"] = tree["layer.7.weight"].detach()
    tree["layer.40.weight"] = torch.arange(12.0).reshape(3, 4).t()
    tree["layer.41.weight"] = torch.arange(12.0)[2:]
    return tree | {"empty": torch.ones(0), "large": torch.ones(1 << 16), "é": torch.tensor(2.0)}


@pytest.mark.parametrize("dtype", [None, "float16", "float64", "float8_e4m3fn"])
@pytest.mark.parametrize("target", ["safetensors", "zip"])
@pytest.mark.parametrize("origin", ["safetensors", "zip"])
def test_runs_give_the_bytes_and_the_report_of_single_tensors(origin, target, dtype, monkeypatch):
    source, read_run, counts = written(small_weights(), format=origin), segments.read_run, []

    def convert():
        options = {"format": target, "dtype": dtype, "accept": "overflow"}
        report = ptfile.convert(source, output := io.BytesIO(), **options)
        return output.getvalue(), report.tensors, report.changes

    def counted(*args):
        counts.append(len(found := read_run(*args)))
        return found

    monkeypatch.setattr(segments, "read_run", counted)
    fast = convert()
    assert sum(counts) > 50
    monkeypatch.setattr(runs, "_list_steps", lambda tensor, records: None)
    monkeypatch.setattr(objects, "_is_settled", lambda tree: False)
    assert fast == convert()


def test_a_run_of_casts_has_torchs_values_and_names_the_tensors_that_lose_some(tmp_path):
    tree, target = small_weights(), tmp_path / "half.safetensors"
    with pytest.raises(ptfile.Error, match=r"layer\.8\.weight.*too large"):
        ptfile.convert(saved(tree), target, dtype="float16")
    report = ptfile.convert(saved(tree), target, dtype="float16", accept="overflow")
    assert [(c.kind, c.name) for c in report.changes if c.kind.endswith("flow")] == [
        ("overflow", "layer.8.weight"),
        ("underflow", "layer.7.weight"),
        ("underflow", "layer.30.weight"),
    ]
    for name, found in ptfile.load(target).items():
        wanted = tree[name].half() if tree[name].is_floating_point() else tree[name]
        np.testing.assert_array_equal(found, wanted.numpy(), strict=True)


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_damaged_record_in_a_run_is_named(dtype, tmp_path):
    data = saved({f"w{i}": torch.full((4,), 100.0 + i) for i in range(40)})
    damaged = flipped(data, data.index(np.full(4, 120, "<f4").tobytes()))
    with pytest.raises(ptfile.ChecksumError, match="w20"):
        ptfile.convert(damaged, tmp_path / "out.safetensors", dtype=dtype)
    assert not list(tmp_path.iterdir())


def small_tunings(dtypes):
    """Models in which some tensors are frozen, in all or only in the first two, and one is a mask."""
    random = torch.Generator().manual_seed(0)
    models = [
        {f"w{i}": torch.randn(3, 2 + i % 2, generator=random).to(dtype) for i in range(40)}
        for dtype in dtypes
    ]
    for model in models:
        model["w5"] = torch.full((3, 3), 0.3).bfloat16().to(model["w5"].dtype)
        model["w8"][1, 1] = -torch.inf
    models[1]["w9"] = models[0]["w9"].to(dtypes[1], copy=True)
    return [written(model, format="safetensors") for model in models]


@pytest.mark.parametrize("weights", [[0.3, 0.7], [1.1, -0.4]])
@pytest.mark.parametrize("has_base", [False, True])
@pytest.mark.parametrize(
    ("dtypes", "in_runs"),
    [([dtype] * 3, 39) for dtype in (torch.bfloat16, torch.float32, torch.float64)]
    + [([torch.bfloat16, torch.float32, torch.float16], 0)],
)
def test_a_merge_in_runs_gives_the_bytes_of_single_tensors(
    dtypes, in_runs, has_base, weights, monkeypatch
):
    (*sources, base), read_run, counts = small_tunings(dtypes), segments.read_run, []

    def merge():
        options = {"base": base if has_base else None, "format": "safetensors"}
        ptfile.merge(sources, output := io.BytesIO(), weights, **options)
        return output.getvalue()

    def counted(*args):
        counts.append(len(found := read_run(*args)))
        return found

    monkeypatch.setattr(segments, "read_run", counted)
    fast = merge()
    assert sum(counts) == in_runs
    monkeypatch.setattr(runs, "_list_steps", lambda tensor, records: None)
    assert fast == merge()


def test_a_nan_in_a_run_of_a_merge_is_refused_by_name(tmp_path):
    models = [{f"w{i}": torch.full((4,), value) for i in range(40)} for value in (1.0, 2.0)]
    models[1]["w20"][2] = torch.nan
    with pytest.raises(ptfile.UnsupportedError, match=r"w20.*source 2 has NaN"):
        ptfile.merge(list(map(saved, models)), tmp_path / "out.safetensors")


def test_a_header_that_is_spelt_in_parts_is_one_that_safetensors_reads(monkeypatch):
    tree = {name: tensor.contiguous() for name, tensor in small_weights().items()}
    whole = written(tree, format="safetensors")
    monkeypatch.setattr(safetensors, "ENTRIES_AT_ONCE", 7)
    assert written(tree, format="safetensors") == whole
    found = load_safetensors(whole)
    assert {name: bits(found[name]) for name in found} == {n: bits(t) for n, t in tree.items()}


@pytest.mark.parametrize(
    "shards", [{"1": []}, {"1": ["a"]}, {"1": ['é"\n', "b"], "2: {}": ["b, c"]}]
)
def test_an_index_is_spelt_as_json_indents_it(shards):
    mapped = {name: file for file, names in shards.items() for name in names}
    document = {"metadata": {"total_size": 7}, "weight_map": mapped}
    segments.write(hub.list_index(shards, 7), StreamOutput(text := io.BytesIO()), None, None)
    assert text.getvalue().decode() == json.dumps(document, indent=2) + "\n"


@pytest.mark.parametrize("objects", ["plain", "keep"])
@pytest.mark.parametrize(
    "filters", [{"include": "1*"}, {"exclude": "3"}, {"include": "*.bias", "exclude": "2.*"}]
)
def test_a_state_dict_is_filtered_as_any_other_tree_is(filters, objects, monkeypatch):
    source = saved(torch.nn.Sequential(*[torch.nn.Linear(2, 2) for _ in range(12)]).state_dict())

    def convert():
        with quiet():
            report = ptfile.convert(
                source, output := io.BytesIO(), format="zip", objects=objects, **filters
            )
        return output.getvalue(), report.excluded, report.changes

    fast = convert()
    monkeypatch.setattr(pruning, "is_state_dict", lambda tree: False)
    assert fast == convert()
