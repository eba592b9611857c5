"""One shard or one rank is never written as if it were the model."""

import os

import pytest
import torch
from safetensors.torch import load_file

import ptfile
from tests.support import run
from tests.writing.test_model_folders import lay

A, B = {"a": torch.ones(2, 2)}, {"b": torch.ones(2, 2)}
OTHER_HALF = {"a": torch.zeros(2, 2)}
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))


def index(first, second):
    return {"model.safetensors.index.json": {"weight_map": {"a": first, "b": second}}}


@pytest.mark.parametrize(
    ("files", "way"),
    [
        ({FIRST: A, SECOND: B, **index(FIRST, SECOND)}, "m, or"),
        ({"x.safetensors": A, "y.safetensors": B, **index("x.safetensors", "y.safetensors")}, "m,"),
        ({SECOND: B}, "model-*-of-00002.safetensors' --join"),
        ({"part-1-of-2.pt": A, "part-2-of-2.pt": B}, "part-*-of-2.pt' --join"),
        ({"consolidated.00.pth": A, "consolidated.01.pth": OTHER_HALF}, "consolidated.*.pth"),
        ({"consolidated.01.pth": A}, "--concat"),
        ({"rank1.safetensors": A, "rank0.safetensors": B}, "rank*.safetensors"),
        ({"mp_rank_00/model.pt": A, "mp_rank_01/model.pt": OTHER_HALF}, "mp_rank_*"),
    ],
)
def test_one_file_of_a_set_does_not_become_a_model(files, way):
    source = f"{lay('m', files)}/{next(iter(files))}"
    for target in ("out/", "model.safetensors"):
        assert way in run("convert", source, target, status=2)[1]
        assert not os.path.exists(target)
    run("convert", source, "part.safetensors")
    run("convert", source, "out/", "--accept", "incomplete")
    assert ptfile.diff("out", "part.safetensors").ok


def test_a_shard_is_refused_however_it_is_given_and_the_whole_is_taken():
    lay("m", {FIRST: A, SECOND: B, **index(FIRST, SECOND), "whole.pt": A})
    run("convert", "m", "--member", FIRST, "out/", status=2)
    run("merge", f"m/{FIRST}", "m/whole.pt", "-o", "out/", status=2)
    with ptfile.open(f"m/{FIRST}") as shard, pytest.raises(ptfile.Error, match="one shard"):
        ptfile.convert(shard, "out/")
    run("convert", f"m/{FIRST}", FIRST, "--dtype", "float16")
    run("convert", "m/model-*.safetensors", "--join", "out/")
    assert set(load_file("out/model.safetensors")) == {"a", "b"}


@pytest.mark.parametrize(
    "files",
    [
        {"model-00001-of-00001.safetensors": A},
        {"fold-1-of-2.pt": A, "fold-2-of-2.pt": OTHER_HALF},
        {"consolidated.00.pth": A},
        {"lora_rank8.pt": A, "lora_rank16.pt": OTHER_HALF},
        {f"last_rank{n}.pt": A | {"running_mean": torch.ones(2) * n} for n in (0, 1)},
    ],
)
def test_a_whole_model_with_a_number_in_its_name_converts(files):
    run("convert", f"{lay('m', files)}/{next(iter(files))}", "out/")
    assert torch.equal(load_file("out/model.safetensors")["a"], A["a"])


def test_a_name_in_two_shards_must_have_one_value():
    lay("m", {FIRST: A, SECOND: A | B, **index(FIRST, SECOND)})
    assert list(ptfile.load("m")) == ["a", "b"]
    lay("m", {SECOND: OTHER_HALF | B})
    with pytest.raises(ptfile.CorruptError, match=r"'a'.*different values"):
        ptfile.open("m")
    assert ptfile.verify("m").problems[0].tensors == ("a",)


def test_ranks_of_different_steps_are_not_joined():
    lay(".", {"0.pt": A | {"step": 10}, "1.pt": B | {"step": 20}})
    with pytest.raises(ptfile.UsageError, match=r"'step'.*different times"):
        ptfile.open(["0.pt", "1.pt"])
