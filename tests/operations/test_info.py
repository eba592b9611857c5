"""`info`: totals, the parts of a training checkpoint, and its step and epoch."""

import argparse
import json
from contextlib import nullcontext

import numpy as np
import optax
import pytest
import torch
from flax import serialization
from flax.training.train_state import TrainState

import ptfile
from tests.oracle import Net, saved, training_checkpoint
from tests.support import FIXTURES, flipped, put, run, written

NET = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 1))
ADAM = torch.optim.Adam(NET.parameters())
for _ in range(2):
    NET(torch.ones(4)).backward()
    ADAM.step()
MODEL, STATE = 19, 2 * 19 + 4  # elements: two moments, and a step for each of four tensors
BOTH = {"model": MODEL, "optimizer": STATE}


def weights(prefix=""):
    return {prefix + name: value.clone() for name, value in NET.state_dict().items()}


def found(data, **options):
    report = ptfile.info(data, **options)
    assert sum(totals.tensors for totals in report.by_role.values()) == report.tensors
    sizes = {role: totals.parameters for role, totals in report.by_role.items()}
    assert sum(sizes.values()) == report.parameters
    return sizes, report.step, report.epoch


OPTIMIZER = ADAM.state_dict()
OLD_ADAM = OPTIMIZER | {"state": {n: s | {"step": 9} for n, s in OPTIMIZER["state"].items()}}
LAYOUTS = {
    "bare": (weights(), {"model": MODEL}, None, None),
    "optimizer alone": (OPTIMIZER, {"optimizer": STATE}, 2, None),
    "plain": ({"net": weights(), "adam": OPTIMIZER, "epoch": np.int64(4), "best": torch.ones(())}, BOTH | {"other": 1}, 2, 4),
    "old adam": ({"model": weights(), "opt": OLD_ADAM}, BOTH | {"optimizer": 2 * MODEL}, 9, None),
    "pickled optimizer": ({"model": NET, "optimizer": ADAM}, BOTH, 2, None),
    "lightning": ({"epoch": 0, "global_step": 70, "state_dict": weights(), "optimizer_states": [OPTIMIZER], "callbacks": {"Best{'a': 0.1}": {"score": torch.ones(())}}}, BOTH | {"other": 1}, 70, 0),
    "latent diffusion": ({"state_dict": weights("model.") | weights("model_ema.")}, {"model": MODEL, "ema": MODEL}, None, None),
    "fairseq": ({"args": argparse.Namespace(step=1), "model": weights(), "optimizer_history": [{"num_updates": 5}, {"num_updates": 50}], "extra_state": {"train_iterator": {"epoch": 3}, "ema": weights()}, "last_optimizer_state": OPTIMIZER}, BOTH | {"ema": MODEL}, 50, 3),
    "timm": ({"epoch": 8, "state_dict": weights(), "optimizer": OPTIMIZER, "state_dict_ema": weights()}, BOTH | {"ema": MODEL}, 2, 8),
    "finished yolo": ({"epoch": -1, "model": None, "ema": NET, "updates": None}, {"model": MODEL}, None, None),
    "gan": ({"G": weights(), "D": weights(), "G_ema": weights(), "g_optim": OPTIMIZER, "iter": 6}, BOTH | {"model": 2 * MODEL, "ema": MODEL}, 6, None),
    "composer": ({"state": {"model": weights(), "optimizers": {"Adam": OPTIMIZER}, "timestamp": {"epoch": 1}}, "rng": [torch.ones(5)]}, BOTH | {"other": 5}, 2, 1),
    "early flax": ({"optimizer": {"target": weights(), "state": {"step": torch.tensor(3), "param_states": weights()}}}, BOTH | {"optimizer": MODEL + 1}, 3, None),
    "layers with such names": (weights() | {n: torch.ones(2) for n in ("ema.weight", "opt.bias", "optim_layer.bias", "schema.w", "scaler.mean")}, {"model": MODEL + 10}, None, None),
    "settings": ({"model": weights(), "config": {"epoch": 90}, "scheduler": {"last_epoch": 5}}, {"model": MODEL}, None, None),
}  # fmt: skip


def test_info_counts_ties_once_and_finds_the_model():
    report = ptfile.info(saved(training_checkpoint() | {"slice": torch.zeros(100)[:10]}))
    net = Net()
    parameters = sum(t.numel() for t in (*net.parameters(), *net.body.buffers()))
    assert (report.format, report.model_key, report.unused_bytes) == ("zip", "state_dict", 360)
    assert report.by_key["state_dict"].parameters == parameters
    assert report.ties == (("state_dict.embed.weight", "state_dict.head.weight"),)
    assert report.by_dtype["int64"].nbytes == 8
    assert "pickle protocol 2" in report.writer
    assert ptfile.info(saved(net)).unnamed.tensors == 2
    assert ptfile.info(saved(net.state_dict())).model_key is None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_parts_and_counters_of_each_layout_are_found(layout):
    tree, *expected = LAYOUTS[layout]
    assert found(saved(tree)) == tuple(expected)


def test_flat_names_and_metadata_tell_as_much_as_a_tree():
    flat = ptfile.flatten({"model": weights(), "optimizer": OPTIMIZER})
    assert found(written(flat, "safetensors", metadata={"epoch": "12"})) == (BOTH, 2, 12)


@pytest.mark.parametrize("wrap", [lambda state: state, lambda state: {"model": state}])
def test_a_flax_train_state_whose_step_is_an_array(wrap):
    params = {"dense": {"kernel": np.ones((4, 3), "f4")}}
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1))
    data = serialization.to_bytes(wrap(state.replace(step=np.array(40))))
    assert found(data) == ({"model": 12, "optimizer": 25, "other": 1}, 40, None)


def test_keras_counts_its_steps_in_the_first_variable_of_its_optimizer():
    layers = {"dense": {"vars": {"0": np.ones((4, 3))}}}
    tree = {"layers": layers, "vars": {"0": np.ones(2)}, "optimizer": {"vars": {"0": np.array(7)}}}
    assert found(written(tree)) == ({"model": 14, "optimizer": 1}, 7, None)


@pytest.mark.parametrize("stage", "123")
def test_a_deepspeed_folder_has_the_step_of_its_model_file(stage):
    folder = FIXTURES / "deepspeed" / f"zero{stage}"
    file = next(folder.rglob("*model_states.pt"))
    with pytest.warns(ptfile.FileWarning) if stage == "3" else nullcontext():
        assert ptfile.info(file).step == 2
    assert ptfile.info(folder).step == 2


def test_a_key_keeps_its_role_and_the_files_step():
    data = saved({"step": 5, "params": weights(), "opt_state": {"mu": weights()}})
    assert found(data, key="opt_state.mu") == ({"optimizer": MODEL}, 5, None)


@pytest.mark.parametrize(
    "value",
    [True, "9", float("nan"), 10**400, None, [1], torch.ones(2), torch.ones((), device="meta")],
    ids=lambda value: type(value).__name__,
)
def test_what_is_no_count_is_not_shown(value):
    assert found(saved({"model": weights(), "step": value, "epoch": value}))[1:] == (None, None)


def test_a_damaged_step_leaves_the_rest_of_the_description():
    data = saved({"model": weights(), "step": torch.tensor(0x1122334455)})
    assert found(data)[1] == 0x1122334455
    assert found(flipped(data, data.index(b"\x55\x44\x33\x22\x11")))[1] is None


def test_the_text_says_where_each_part_is_and_the_json_has_the_figures():
    put("a.pt", saved(LAYOUTS["fairseq"][0]))
    assert (
        "  model      19 parameters, 76 B, in 'model'\n"
        "  EMA        19 parameters, 76 B, in 'extra_state.ema'\n"
        "  optimizer  42 values, 168 B, in 'last_optimizer_state'\n"
        "  step       50, from 'optimizer_history.1.num_updates'\n"
        "  epoch      3, from 'extra_state.train_iterator.epoch'\n"
    ) in run("info", "a.pt")[0]
    said = json.loads(run("info", "a.pt", "--json")[0])
    assert (said["parameters"], said["step"], said["epoch"]) == (2 * MODEL + STATE, 50, 3)
    assert said["by_role"]["ema"] == {"tensors": 4, "parameters": MODEL, "nbytes": 4 * MODEL}
    put("bare.pt", saved(weights()))
    assert "\n  model " not in run("info", "bare.pt")[0]


def test_layers_and_settings_with_such_names_are_no_bookkeeping():
    layers = dict.fromkeys(("seed_projector.0.weight", "metrics.weight"), np.ones(2))
    ptfile.save(
        {name: value.copy() for name, value in layers.items()} | {"steps": 50, "iter_num": 3},
        "m.pt",
    )
    report = ptfile.info("m.pt")
    assert (list(report.by_role), report.step) == (["model"], 3)
