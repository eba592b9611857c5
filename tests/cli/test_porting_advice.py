"""What `match` and `convert` say to the usual slips in porting a tuned model."""

import re
import shlex

import numpy as np
import pytest

import ptfile
from tests.support import put, run

RANDOM = np.random.default_rng(0)
BASE = {f"{name}.weight": RANDOM.normal(size=(16, 8)).astype("f4") for name in "abcd"}
NOISE = RANDOM.normal(size=(16, 8)).astype("f4")


def save_pair():
    """Save a base, and a nested port of it, which only a template can make."""
    ptfile.save(BASE, "base.safetensors")
    ptfile.save({"net": {name[0]: values.T for name, values in BASE.items()}}, "port.pt")


def test_a_tuning_in_place_of_the_base_gets_no_command_that_mixes_two_models():
    save_pair()
    ptfile.save(BASE | {"b.weight": BASE["b.weight"] + NOISE / 50}, "tuned.safetensors")
    said = run("match", "tuned.safetensors", "port.pt", "--write", "m.json", status=1)[0]
    assert "one looks like a tuning of the other" in said and "ptfile convert" not in said
    words = ["tuned.safetensors", "o.pt", "--map=m.json", "--like=port.pt", "--accept=incomplete"]
    told = run("convert", *words)[1]
    assert "wrote o.pt (zip): 4 tensors" in told
    assert "3 computed or rearranged by the map" in told and "renamed" not in told


def test_a_map_of_a_small_part_gets_no_command():
    ptfile.save({"a.weight": BASE["a.weight"]}, "part.safetensors")
    ptfile.save(BASE, "whole.safetensors")
    said = run("match", "part.safetensors", "whole.safetensors", "--by=names", status=1)[0]
    assert "less than half of B" in said and "--accept" not in said


@pytest.mark.parametrize("suffix", [".gguf", ".onnx", ".keras", ".h5"])
def test_a_target_that_needs_a_template_is_told_so_first(suffix):
    ptfile.save(BASE, "tuned/")
    put("tuned/config.json", b'{"model_type": "toy"}')
    for source in ("tuned/", "tuned/model.safetensors"):
        said = " ".join(run("convert", source, f"x{suffix}", status=2)[1].split())
        assert "--like TEMPLATE" in said and "`match`" in said and "--accept" not in said


def test_the_command_after_a_probe_asks_for_the_real_model_and_then_converts_it():
    save_pair()
    run("convert", "base.safetensors", "probe.safetensors", "--probe")
    probe = ptfile.load("probe.safetensors")
    ptfile.save({"net": {name[0]: values.T for name, values in probe.items()}}, "probe.pt")
    said = run("match", "probe.safetensors", "probe.pt", "--write", "m.json")[0]
    command = re.search("your model, run this with it as the source:\nptfile (.*)", said)[1]
    run(*shlex.split(command.replace("probe.safetensors", "base.safetensors")))
    assert ptfile.diff("converted.pt", "port.pt").ok


def test_a_map_that_does_not_fit_names_the_slip():
    save_pair()
    ptfile.match("base.safetensors", "port.pt", write="m.json")
    ptfile.match("port.pt", "base.safetensors", write="swapped.json")
    ptfile.save({"base_model.model.a.lora_A.weight": NOISE}, "adapter.safetensors")
    for source, map, like, advice in (
        ("adapter.safetensors", "m.json", "port.pt", "the source is an adapter"),
        ("base.safetensors", "swapped.json", "port.pt", "A and B swapped"),
        ("base.safetensors", "m.json", "base.safetensors", "the file that was match's B"),
    ):
        with pytest.raises(ptfile.UsageError, match=advice):
            ptfile.convert(source, "o" + like, map=map, like=like)
