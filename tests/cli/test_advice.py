"""Each test provokes a piece of advice, takes it from the message, and follows it."""

import argparse
import pickle
import re
import shlex

import numpy as np
import pytest
import torch

import ptfile
from tests.support import STATE, flipped, put, run, signature, written, zipped

WITH_OBJECT = pickle.dumps({"w": np.ones(2), "args": argparse.Namespace(lr=1)})


def advised(pattern, *words, status=2):
    """The words that `pattern` finds in what the command says."""
    said = "".join(run(*words, status=status))
    found = re.search(pattern, said)
    assert found, said
    return shlex.split(found[1])


def follow_scan(*words, status):
    commands = re.findall(r"^ +ptfile (convert .*)", run("scan", *words, status=status)[0], re.M)
    targets = []
    for command in map(shlex.split, commands):
        run(*command)
        torch.load(command[2], weights_only=True)
        targets.append(command[2])
    return targets


def test_scans_command_works_for_an_odd_name_and_spares_an_existing_file():
    put("-my net.pkl", WITH_OBJECT)
    put("clean.pt", b"mine")
    assert follow_scan("--", "-my net.pkl", status=1) == ["clean2.pt"]


def test_scans_commands_work_for_several_members_and_for_one():
    put("both.zip", zipped({"a b.pt": written(), "c.pt": written({"x": np.ones(1)})}))
    assert [len(ptfile.load(name)) for name in follow_scan("both.zip", status=0)] == [3, 1]
    assert len(follow_scan("both.zip", "--member", "c.pt", status=0)) == 1


def test_scans_command_works_for_parts_and_for_ranks_that_differ():
    data = written()
    put("m.part0", data[:300])
    put("m.part1", data[300:])
    (target,) = follow_scan("--join", "m.part*", status=0)
    assert signature(ptfile.load(target)) == signature(STATE)
    for rank in range(2):
        put(f"rank{rank}.pt", written({"w": np.ones(2), "rng": np.full(2, rank)}))
    assert "the ranks differ in 'rng'" in run("scan", "--join", "rank*.pt")[0]
    (target,) = follow_scan("--join", "rank*.pt", status=0)
    assert list(ptfile.load(target)) == ["w"]


def test_ranks_that_differ_are_joined_as_advised():
    for rank in range(2):
        put(f"rank{rank}.pt", written({"w": np.full(2, rank)}))
    words = advised(r"`ptfile (convert [^`]*)`", "ls", "--join", "rank*.pt")
    run(*[word.replace("AXIS", "0") for word in words], "rank*.pt", "out.pt")
    assert ptfile.load("out.pt")["w"].tolist() == [0, 0, 1, 1]


DAMAGED = {
    "cut zip": lambda: written()[: written().index(STATE["head.weight"].tobytes())],
    "cut legacy": lambda: written(format="legacy")[:-4],
    "cut safetensors": lambda: written(format="safetensors")[:-4],
    "flipped bit": lambda: flipped(written(), STATE["norm.steps"]),
}
BEYOND_SALVAGE = {
    "pickle": lambda: WITH_OBJECT[:-20],
    "zip": lambda: written()[:150],
    "legacy": lambda: written(format="legacy")[:200],
    "safetensors": lambda: written(format="safetensors")[:40],
}


@pytest.mark.parametrize("kind", DAMAGED)
def test_salvage_recovers_tensors_where_verify_advises_it(kind):
    put("bad", DAMAGED[kind]())
    words = advised(r"`ptfile (convert --salvage)`", "verify", "bad", status=1)
    assert "--salvage" not in "".join(run(*words, "bad", "rest.pt", "--json", status=1))
    assert len(ptfile.load("rest.pt")) == 2


@pytest.mark.parametrize("kind", BEYOND_SALVAGE)
def test_salvage_is_not_advised_where_the_index_is_cut(kind):
    put("bad", BEYOND_SALVAGE[kind]())
    assert "--salvage" not in run("convert", "--salvage", "bad", "rest.pt", status=2)[1]
    for command in ("verify", "scan"):
        assert "--salvage" not in run(command, "bad", status=1)[0]
    assert "salvage" not in ptfile.verify("bad").problems[0].message


@pytest.mark.parametrize("limit", ["nesting", "names", "pickle_bytes", "wrappers"])
def test_raising_the_limit_that_is_named_helps(limit):
    put("a.zip", zipped({"a.zip": zipped({"a.pt": written({"a": {"b": STATE}})})}))
    words = advised(r"raise it with (--limit \S+)", "ls", "a.zip", "--limit", f"{limit}=1")
    run("ls", "a.zip", *[word.replace("=N", "=100000") for word in words])


def test_a_tree_too_deep_for_json_is_shown_in_part():
    tree = {"x": 1}
    for _ in range(250):
        tree = {"k": tree}
    put("deep.pt", written(tree))
    (flag,) = advised(r"part of it with (\S+)", "show", "--json", "deep.pt")
    assert '"x": 1' in run("show", "--json", "deep.pt", flag, ".".join("k" * 100))[0]


def hung():
    tensor = torch.ones(2)
    tensor.extra = torch.zeros(2)
    return {"w": tensor}


@pytest.mark.parametrize(
    ("tree", "words", "pattern"),
    [
        (lambda: {"w": torch.ones(2)}, ["in.pt"], r"pass (--force)"),
        (lambda: {"w": torch.ones(2).bfloat16()}, ["o.npz"], r"cast with (--dtype \w+)"),
        (lambda: {"w": torch.eye(2).to_sparse()}, ["o.safetensors"], r"with (--densify)"),
    ],
)
def test_the_flag_that_a_refusal_names_lifts_it(tree, words, pattern):
    torch.save(tree(), "in.pt")
    run("convert", "in.pt", *words, *advised(pattern, "convert", "in.pt", *words))
    assert list(ptfile.load(words[0])) == ["w"]


def test_a_member_is_picked_as_advised():
    put("both.zip", zipped({"a.pt": written(), "b.pt": written()}))
    name, flag = advised(r"checkpoints \(('a.pt')", "ls", "both.zip"), "--member"
    assert advised(r"pick one with (\S+)", "ls", "both.zip") == [flag]
    assert "stem.weight" in run("ls", "both.zip", flag, *name)[0]


def test_the_parts_of_a_split_file_are_joined_as_advised():
    data = written({"w": np.random.default_rng(0).random(500)})
    put("m.0", data[:2000])
    put("m.1", data[2000:])
    run("verify", "m.*", *advised(r"all the parts with (\S+)", "ls", "m.1"))


def test_unnamed_tensors_are_compared_and_kept_as_advised():
    torch.save(hung(), "a.pt")
    assert "2 tensors" in run("diff", "a.pt", "a.pt")[1]
    flag = advised(r"(--\w+) keeps it", "convert", "a.pt", "b.safetensors", status=0)
    run("convert", "a.pt", "c.safetensors", *flag)
    assert len(ptfile.load("c.safetensors")) == 2


def test_the_hinted_key_gives_the_model_alone():
    put("a.pt", written({"state_dict": STATE, "optimizer": {"m": np.ones(1)}}))
    flags = advised(r"alone, add (.*)", "convert", "a.pt", "all.pt", status=0)
    run("convert", "a.pt", "model.pt", *flags)
    assert signature(ptfile.load("model.pt")) == signature(STATE)


@pytest.mark.parametrize(
    ("other", "kinds"),
    [
        ({"x": np.ones(3), "y": np.arange(9.0) + 7}, ["incomplete", "guess"]),
        ({"x": np.ones(3)}, ["guess"]),
        ({"x": np.arange(5.0), "y": np.arange(9.0) + 7}, ["incomplete"]),
    ],
)
def test_matchs_command_has_the_losses_that_its_map_needs(other, kinds):
    ptfile.save({"a": np.ones(3), "b": np.ones(3), "c": np.arange(5.0)}, "a.pt")
    ptfile.save(other, "b.pt")
    words = ("match", "a.pt", "b.pt", "--write", "map.json")
    command = advised(r"ptfile (convert .*)", *words, status=1)
    assert command[5:] == [word for kind in kinds for word in ("--accept", kind)]
    run(*command)
    assert np.array_equal(ptfile.load(command[2])["x"], other["x"])
