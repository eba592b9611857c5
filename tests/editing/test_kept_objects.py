"""A kept or edited checkpoint still works in the program that wrote it."""

import io
import pickle
import pickletools
import tarfile
import zipfile
from argparse import Namespace
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

import ptfile
from ptfile.trees.selection import select

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*written back as they were read"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage)"),
]


def by_open(source, target, **options):
    with ptfile.open(source) as checkpoint:
        ptfile.save(checkpoint.tree, target, objects="keep", **options)


def by_load(source, target, **options):
    ptfile.save(ptfile.load(source), target, objects="keep", **options)


def by_convert(source, target, **options):
    ptfile.convert(source, target, objects="keep", **options)


WAYS = pytest.mark.parametrize("way", [by_open, by_load, by_convert])


def globals_in(path):
    with zipfile.ZipFile(path) as archive:
        data = archive.read(next(n for n in archive.namelist() if n.endswith("data.pkl")))
    return {arg for code, arg, _ in pickletools.genops(data) if code.name == "GLOBAL"}


@WAYS
@pytest.mark.parametrize(
    "value",
    [
        np.arange(3),
        np.float64(0.5),
        np.array(["a", "b"]),
        {1, 2},
        range(3),
        1j,
        [int, defaultdict(list)],
    ],
    ids=repr,
)
def test_each_global_keeps_the_name_that_it_was_read_by(way, value):
    torch.save({"w": torch.ones(2), "value": value}, "a.pt")
    way("a.pt", "b.pt")
    assert globals_in("b.pt") == globals_in("a.pt")


@WAYS
@pytest.mark.parametrize("core", [b"numpy.core", b"numpy._core"])
def test_neither_numpy_spelling_becomes_the_other(way, core):
    data = pickle.dumps([np.arange(3), np.float32(2)], 2)
    Path("a.pkl").write_bytes(
        data.replace(b"numpy._core", b"numpy.core").replace(b"numpy.core", core)
    )
    way("a.pkl", "b.pt")
    modules = {name.split()[0] for name in globals_in("b.pt") if "multiarray" in name}
    assert modules == {f"{core.decode()}.multiarray"}


@WAYS
def test_the_allow_list_that_loads_the_source_loads_what_is_kept(way):
    torch.save({"state": np.arange(3, dtype="u4"), "blob": bytes(1 << 17)}, "a.pt")
    way("a.pt", "b.pt")
    rebuild = np.ones(1).__reduce__()[0]
    with torch.serialization.safe_globals([rebuild, np.ndarray, np.dtype, np.dtypes.UInt32DType]):
        after = torch.load("b.pt", weights_only=True)
    assert (after["state"].tolist(), after["blob"]) == ([0, 1, 2], bytes(1 << 17))


class Recorder(pickle.Unpickler):
    def find_class(self, module, name):
        self.names.add((module, name))
        return super().find_class(module, name)


def unpickled(path):
    recorder = Recorder(io.BytesIO(Path(path).read_bytes()))
    recorder.names = set()
    return recorder.load(), recorder.names


@WAYS
@pytest.mark.parametrize("protocol", [4, 5])
def test_a_plain_pickle_gives_what_it_gave(way, protocol):
    base = np.arange(6.0).reshape(2, 3)
    arrays = {"c": base, "f": base.T, "empty": np.zeros((0, 2)), "one": np.array(2, "i2")}
    tree = Namespace(arrays=arrays, again=base, layer=nn.Linear(2, 3).bfloat16(), raw=b"\xff")
    Path("a.pkl").write_bytes(pickle.dumps(tree, protocol))
    way("a.pkl", "b.pkl", **({"format": "pickle"} if way is by_convert else {}))
    after, names = unpickled("b.pkl")
    assert names - {("builtins", "set")} == unpickled("a.pkl")[1]
    for name, array in arrays.items():
        assert type(after.arrays[name]) is np.ndarray and after.arrays[name].flags.writeable
        np.testing.assert_array_equal(after.arrays[name], array, strict=True)
    assert after.again is after.arrays["c"] and after.arrays["f"].flags.f_contiguous
    assert after.raw == b"\xff"
    x = torch.ones(2).bfloat16()
    assert torch.equal(after.layer(x), tree.layer(x))
    assert type(after.layer.weight) is nn.Parameter


@pytest.mark.parametrize("way", [by_open, by_load])
def test_a_pickle_of_tensors_alone_stays_one(way):
    Path("a.pkl").write_bytes(pickle.dumps({"w": torch.arange(3.0)}))
    way("a.pkl", "b.pkl")
    assert torch.equal(unpickled("b.pkl")[0]["w"], torch.arange(3.0))


def test_tensors_in_a_pickle_keep_their_ties_and_newer_types():
    base = torch.arange(4.0)
    ptfile.save({"a": base, "b": base[1:], "u": base.to(torch.uint16)}, "a.pkl", format="pickle")
    after = unpickled("a.pkl")[0]
    assert after["b"].data_ptr() == after["a"].data_ptr() + 4
    assert (after["u"].dtype, after["u"].tolist()) == (torch.uint16, [0, 1, 2, 3])
    assert ptfile.load("a.pkl")["u"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_an_array_put_into_a_pickle_becomes_what_its_neighbours_are(make):
    joblib.dump({"a": make([1.0]), "b": make([2.0])}, "a.joblib")
    tree = ptfile.load("a.joblib")
    tree["a"] = np.array([5.0])
    ptfile.save(tree, "a.joblib", objects="keep")
    after = joblib.load("a.joblib")
    assert {type(value) for value in after.values()} == {type(make([0]))}
    assert (after["a"].tolist(), after["b"].tolist()) == ([5], [2])


def test_a_pickle_name_needs_a_format_unless_its_source_is_known():
    with pytest.raises(ptfile.UnsupportedError, match=r"pickle\.load or torch\.load"):
        ptfile.save({"a": 1}, "a.pkl", objects="keep")
    torch.save({"w": torch.ones(1)}, "b.pkl")
    ptfile.save(ptfile.load("b.pkl"), "c.pkl", objects="keep")
    assert torch.load("c.pkl")["w"].tolist() == [1]


def test_a_wrapped_file_is_not_written_back_without_its_wrapper():
    torch.save({"w": torch.ones(1)}, "model_weights.ckpt")
    with tarfile.open("a.nemo", "w") as archive:
        archive.add("model_weights.ckpt")
    with pytest.raises(ptfile.UnsupportedError, match="archive cannot be written back"):
        ptfile.convert("a.nemo", "b.nemo", objects="keep")


def test_an_exported_program_is_not_replaced_by_its_weights():
    torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)), "a.pt2")
    for way in (by_open, by_load):
        with pytest.raises(ptfile.UnsupportedError, match="pt2 file"):
            way("a.pt2", "b.pt2")
    by_open("a.pt2", "b.pt2", format="zip")
    assert torch.load("b.pt2", weights_only=False)


def quantized():
    model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.BatchNorm1d(3))
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}).eval()


@pytest.mark.parametrize("objects", ["plain", "keep"])
@pytest.mark.parametrize(
    "options", [{"strip_prefix": "module."}, {"key": "module"}, {"rename": r"^module\.="}], ids=str
)
def test_layer_versions_follow_their_entries(objects, options):
    model, fresh = quantized(), quantized()
    torch.save(nn.ModuleDict({"module": model}).state_dict(), "a.pt")
    ptfile.convert("a.pt", "b.pt", objects=objects, **options)
    state = torch.load("b.pt")
    assert dict(state._metadata) == dict(model.state_dict()._metadata)
    fresh.load_state_dict(state)
    assert torch.equal(fresh(torch.ones(1, 2)), model(torch.ones(1, 2)))


def test_torchs_rarer_values_survive():
    values = [torch.int4, torch.uint1, torch.sparse_coo, torch.strided, torch.per_channel_affine]
    for objects in ("error", "plain", "keep"):
        ptfile.save({"w": torch.ones(1), "values": values}, "a.pt", objects=objects)
        ptfile.convert("a.pt", "b.pt", force=True)
        assert torch.load("b.pt")["values"] == values
        assert ptfile.load("b.pt", framework="torch")["values"] == values


def test_edits_to_a_configuration_reach_omegaconf():
    config = {"lr": 0.1, "twice": "${lr}", "old": 1, "optim": {"betas": [1, 2, 3]}}
    torch.save({"cfg": OmegaConf.create(config)}, "a.pt")
    assert ptfile.load("a.pt", key="cfg.optim.betas.1") == 2
    assert ptfile.load("a.pt", key=("cfg", "twice")) == "${lr}"
    tree = ptfile.load("a.pt")
    cfg = tree["cfg"]
    assert (cfg.lr, list(cfg), list(cfg["optim"].betas)) == (0.1, list(config), [1, 2, 3])
    cfg.lr, cfg["new"], cfg.optim.betas[-1] = 0.5, {"a": ["${lr}"]}, 9
    del cfg.old, cfg.optim.betas[0]
    ptfile.save(tree, "b.pt", objects="keep")
    after = OmegaConf.to_container(torch.load("b.pt", weights_only=False)["cfg"], resolve=True)
    assert after == {"lr": 0.5, "twice": 0.5, "optim": {"betas": [2, 9]}, "new": {"a": [0.5]}}


@dataclass
class Typed:
    steps: int = 1


def test_a_value_of_the_wrong_declared_type_is_refused():
    torch.save(OmegaConf.structured(Typed), "a.pt")
    cfg = ptfile.load("a.pt")
    cfg.steps = 2
    with pytest.raises(ptfile.UsageError, match="IntegerNode takes no str"):
        cfg.steps = "many"
    assert ptfile.plain(cfg) == {"steps": 2}


def test_a_live_configuration_is_kept_unresolved_or_refused_clearly():
    written = {"a": "???", "b": "${hydra:run.dir}", "c": [1]}
    tree = {"w": np.ones(2), "args": Namespace(cfg=OmegaConf.create(written))}
    with pytest.raises(ptfile.UnsupportedError, match=r"args\.cfg.*cannot be resolved"):
        ptfile.save(tree, "a.pt", objects="plain")
    ptfile.save({"cfg": tree["args"].cfg, "w": tree["w"]}, "a.pt", objects="keep", dtype="half")
    assert OmegaConf.to_container(torch.load("a.pt", weights_only=False)["cfg"]) == written


def test_saving_a_checkpoint_takes_an_edit_or_raises():
    torch.save({"w": torch.ones(2), "args": Namespace(lr=1)}, "a.pt")
    with ptfile.open("a.pt") as checkpoint:
        checkpoint.tree["w"] = np.zeros(2, "f4")
        ptfile.save(checkpoint, "b.pt")
        assert {k: v.tolist() for k, v in torch.load("b.pt").items()} == {"w": [0, 0]}
        checkpoint.tree["args"].lr = 2
        with pytest.raises(ptfile.UsageError, match=r"save checkpoint\.tree"):
            ptfile.save(checkpoint, "b.pt")


@pytest.mark.parametrize("target", ["a.safetensors", "b.safetensors"])
@pytest.mark.parametrize("read", [ptfile.load, lambda path: ptfile.open(path).tree])
def test_an_edited_tree_keeps_its_files_metadata(read, target):
    save_file({"a": torch.ones(2), "b": torch.ones(3)}, "a.safetensors", {"alpha": "16"})
    tree = read("a.safetensors")
    tree["a"] = np.zeros(2, "f4")
    ptfile.save(tree, target)
    with safe_open(target, "pt") as file:
        assert (file.metadata()["alpha"], file.get_tensor("a").tolist()) == ("16", [0, 0])
    ptfile.save(tree, target, metadata={})
    assert "alpha" not in ptfile.open(target).metadata


@pytest.mark.parametrize("objects", ["error", "plain", "keep"])
def test_advice_names_no_choice_that_would_fail_too(objects):
    with pytest.raises(ptfile.UnsupportedError, match="remove it") as refusal:
        ptfile.save({"a": object()}, "a.pt", objects=objects)
    assert "objects=" not in str(refusal.value)


@pytest.mark.parametrize(
    "key", ["net.held.module_.w", "net.module_.w", ("net", "held", "module_", "w")]
)
def test_a_key_goes_on_into_bytes_that_hold_a_checkpoint(key):
    tree = {"net": {"held": pickle.dumps({"module_": {"w": 7}})}}
    assert select(tree, key, open_bytes=ptfile.load) == 7
    assert select(tree, "net.held", open_bytes=ptfile.load) == tree["net"]["held"]
