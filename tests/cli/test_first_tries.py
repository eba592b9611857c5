"""What people type before they have read the help works, or they are told what to type."""

import json
import re
import shlex
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import ptfile
from ptfile.errors import EXTRAS
from tests.support import ROOT, files_here, put, run, written
from tests.webserver import WebServer

LAYERS = {f"h.{n}.weight": np.full(n + 1, n, "f4") for n in (3, 10, 2)}


@pytest.fixture(autouse=True)
def files(in_a_folder_of_its_own):
    put("a.pt", written(LAYERS))
    put("b.pt", written({name: 3 * values for name, values in LAYERS.items()}))


def refusal(line):
    return run(*shlex.split(line), status=2)[1]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("a.pt", "ls a.pt"),
        ("a.pt --json", "ls a.pt --json"),
        ("list a.pt", "ls a.pt"),
        ("compare a.pt a.pt", "diff a.pt a.pt"),
        ("help", "--help"),
        ("help merge", "merge --help"),
    ],
)
def test_a_plain_first_try_works(typed, meant):
    assert run(*typed.split()) == run(*meant.split())


@pytest.mark.parametrize(
    ("typed", "advised"),
    [
        ("covnert a.pt c.pt", "convert a.pt c.pt"),
        ("inspect a.pt", "info a.pt"),
        ("a.pt verify", "verify a.pt"),
        ("a.pt c.npz", "convert a.pt c.npz"),
        ("convert a.pt", "convert a.pt a.safetensors"),
        ("convert a.pt safetensors", "convert a.pt a.safetensors"),
        ("convert a.pt .npz", "convert a.pt a.npz"),
        ("convert a.pt to c.npz", "convert a.pt c.npz"),
        ("convert a.pt fp16", "convert a.pt a.safetensors --dtype fp16"),
        ("merge a.pt b.pt c.pt", "merge a.pt b.pt -o c.pt"),
    ],
)
def test_a_near_miss_writes_nothing_and_gives_a_command_that_works(typed, advised):
    assert refusal(typed).endswith(f"run: ptfile {advised}\n")
    assert files_here() == ["a.pt", "b.pt"]
    run(*advised.split())


def test_an_advised_command_repeats_no_secret():
    assert "hush" not in refusal("lss https://me:hush@localhost/a?t=hush --storage-option key=hush")


@pytest.mark.parametrize("weights", [" 2 -0.5", "=2 -0.5", " 2, -0.5", " '2 -0.5'"])
def test_weights_may_be_parted_by_spaces(weights):
    run(*shlex.split(f"merge --weights{weights} a.pt b.pt -o m.pt"))
    assert ptfile.load("m.pt")["h.2.weight"].tolist() == [1, 1, 1]


def test_a_source_that_is_named_by_a_number_is_no_weight():
    Path("b.pt").rename("100")
    run("merge", "--weights", "0.5", "0.5", "100", "a.pt", "-o", "m.pt")
    assert ptfile.load("m.pt")["h.2.weight"].tolist() == [4, 4, 4]


def test_fp8_is_answered_with_a_full_name():
    dtype = re.search(r"write --dtype (\w+)", refusal("convert a.pt c.pt --dtype fp8"))[1]
    run("convert", "a.pt", "c.pt", "--dtype", dtype)
    assert "float8_e4m3fn" in run("ls", "c.pt")[0]


def test_a_name_on_the_hub_is_spelt_out_and_the_hub_is_not_asked(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    assert refusal("ls owner/model-1.5b").endswith("write hf://owner/model-1.5b\n")
    assert "hf://" not in refusal("ls runs/last.ckpt")
    for page, url in {
        "o/m": "o/m",
        "o/m/tree/v2/vae": "o/m@v2/vae",
        "o/m/blob/main/a.bin": "o/m/a.bin",
    }.items():
        assert f"write 'hf://{url}'" in refusal(f"ls https://huggingface.co/{page}")


def test_a_mirrors_page_about_a_file_leads_to_the_file():
    for kind, content in (("blob", b"<!DOCTYPE html><html>"), ("resolve", written(LAYERS))):
        Path(f"o/m/{kind}/main").mkdir(parents=True)
        put(f"o/m/{kind}/main/a.pt", content)
    with WebServer(".") as server:
        address = refusal(f"ls {server.url}/o/m/blob/main/a.pt").split()[-1]
        assert run("ls", address) == run("ls", "a.pt")


@pytest.mark.parametrize("absent", [["fsspec"], ["fsspec", "s3fs"]])
def test_a_missing_extra_is_asked_for_once_by_its_name(monkeypatch, absent):
    monkeypatch.setitem(sys.modules, "s3fs", sys)
    for module in absent:
        monkeypatch.setitem(sys.modules, module, None)
    assert re.findall("pip install .*", refusal("info s3://b/1.pt s3://b/2.pt")) == [
        "pip install 'ptfile[s3]'"
    ]


def test_each_advised_extra_installs_its_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    for module, extra in EXTRAS.items():
        listed = " ".join(project["optional-dependencies"][extra]).replace("-", "_")
        assert module.replace("aiohttp", "fsspec[http]") in listed


def test_ls_sorts_numbers_in_their_order_and_sizes_from_the_largest():
    def order(*flags):
        return [row["shape"][0] - 1 for row in json.loads(run("ls", "a.pt", "--json", *flags)[0])]

    assert order() == [3, 10, 2]
    assert order("--sort", "name") == [2, 3, 10]
    assert order("--sort", "size") == [10, 3, 2]


def test_a_merge_reports_all_that_decided_it():
    line = "merge a.pt b.pt --base a.pt --method dare --weights h.2.*=1,0 --seed 7 -o m.pt"
    said = run(*line.split())[1]
    assert "weights for 'h.2.*': 1, 0\nmethod: dare, density 1, seed 7," in said
    assert "dare drops nothing" in said
    assert "drops nothing" not in run(*line.split(), "--density", "0.5", "--force")[1]


def test_diff_gives_no_ratio_to_a_value_that_became_zero():
    ptfile.save({"w": np.array([0.5, 4])}, "c.pt")
    ptfile.save({"w": np.array([0.0, 4])}, "d.pt")
    assert run("diff", "c.pt", "d.pt", status=1)[0] == "~ w  max abs 0.5; rel norm 0.125\n"


def test_set_offers_the_whole_path():
    ptfile.save({"groups": [{"lr": 0.1}], "lrs": 2, "w": np.ones(1)}, "c.pt")
    assert "the nearest: 'groups.0.lr';" in refusal("convert c.pt d.pt --set lr=1")


def test_a_run_is_said_to_hold_its_steps():
    for step in (10, 2):
        Path(f"run/step-{step}").mkdir(parents=True)
        for name in ("a.pt", "b.pt"):
            put(f"run/step-{step}/{name}", written())
    assert "2 checkpoints in folders ('step-2', 'step-10')" in refusal("ls run")


def save_model(folder):
    tensors = {f"h.{n}.weight": np.ones((2, 2), "f4") for n in range(4)}
    Path(folder).mkdir(parents=True)
    ptfile.save(tensors, f"{folder}/model.safetensors")
    Path(folder, "config.json").write_text('{"model_type": "gpt2", "n_layer": 4}')


def test_fewer_layers_in_the_config_lead_to_the_flag_that_drops_them():
    save_model("m")
    flags = re.search(r"--drop-layers \S+\d", refusal("convert m out/ --config n_layer=2"))[0]
    said = run("convert", "m", "out/", "--config", "n_layer=2", *flags.split())[1]
    assert "config key n_layer: 4 became 2" in said
    assert list(ptfile.load("out")) == ["h.0.weight", "h.1.weight"]


@pytest.fixture
def pipeline():
    for part in ("unet", "vae"):
        save_model(f"p/{part}")
    index = {"_class_name": "P", "unet": ["diffusers", "U"], "vae": ["diffusers", "V"]}
    Path("p/model_index.json").write_text(json.dumps(index))
    return Path("p/unet/model.safetensors")


def test_a_glob_for_an_absent_part_is_answered_with_the_parts(pipeline):
    assert "the parts are 'unet', 'vae'" in refusal("convert p o/ --dtype bf16 --keep-dtype te/*")


@pytest.mark.parametrize(
    ("shard", "index"),
    [
        ("model-00001-of-00001.safetensors", "model.safetensors.index.json"),
        ("model.safetensors-00001-of-00001.safetensors", "model.safetensors.index.json"),
        ("model.non-ema-00001-of-00001.safetensors", "model.safetensors.index.non-ema.json"),
        ("model.fp16-00001-of-00001.safetensors", "model.safetensors.index.fp16.json"),
        ("model-00001-of-00001.fp16.safetensors", "model.safetensors.index.fp16.json"),
    ],
)
def test_a_part_whose_shards_lack_their_index_is_not_called_weightless(pipeline, shard, index):
    pipeline.rename(f"p/unet/{shard}")
    assert f"'{index}' is missing" in run("verify", "p", status=1)[0]


def test_salvage_does_not_advise_keeping_what_is_damaged(pipeline):
    tensors = ptfile.load(pipeline) | {"norm.weight": np.ones(2, "f4")}
    pipeline.write_bytes(written(tensors, format="safetensors")[:-4])
    assert "fetch the source again, or --accept incomplete" in refusal("convert p o/ --salvage")
    run("convert", "p", "o/", "--salvage", "--accept", "incomplete", status=1)


def test_a_folder_of_ranks_is_answered_with_join():
    Path("run").mkdir()
    for rank in range(2):
        ptfile.save({f"w{rank}": np.ones(2)}, f"run/rank_{rank}.pt")
    assert "with --join" in refusal("convert run out/")


def test_a_diff_that_passes_by_a_tolerance_says_so():
    for name, value in (("a.pt", 1.0), ("b.pt", 1.5)):
        ptfile.save({"w": np.full(2, value)}, name)
    assert "no differences beyond the tolerance" in run("diff", "a.pt", "b.pt", "--atol", "1")[1]


def test_a_check_of_many_tensors_ends_with_those_that_failed():
    tensors = {f"w{n}": np.full(2, n) for n in range(5)}
    ptfile.save(tensors, "a.pt")
    Path("SUMS").write_text(run("hash", "a.pt", "--per-tensor")[0])
    ptfile.save(tensors | {"w1": np.zeros(2, int)}, "a.pt")
    assert "a.pt: 1 tensor failed: 'w1'" in run("hash", "--check", "SUMS", status=1)[1]
