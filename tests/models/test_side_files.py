"""Which files are published with a model, and what becomes of those that the target has."""

import json
import os
import pickle
import re
import shutil
import zipfile
from fractions import Fraction
from pathlib import Path

import fsspec
import pytest
import torch
from torch.distributed import checkpoint as dcp

import ptfile
from ptfile.formats.table import OWN_WEIGHTS
from ptfile.models.loader_files import find_group
from tests.support import quiet, run
from tests.writing.test_model_folders import (
    CONFIG,
    SIDE,
    TEMPLATE,
    WEIGHTS,
    config_of,
    held,
    lay,
    model,
    pipeline,
)

POSIX = pytest.mark.skipif(os.name == "nt", reason="needs links and names that Windows lacks")
USUAL = {"config.json", "model.safetensors", *SIDE}
OUT_DIR = ("convert", "m", "--out-dir", "out", "--max-shard-size", "1GB")


def fates(report):
    return {change.name: change.detail for change in report.changes if change.kind == "file"}


PRIVATE = ["run.sh", "train.py", "Untitled.ipynb", "slurm-1.out", "args.json", "openai_key.txt"]
PRIVATE += ["hf_token.txt", ".env", "train_config.json", "tokens.txt", "tokenizer_training.log"]
PRIVATE += ["license_key.txt", "notice_hf_token.txt"]


@pytest.mark.parametrize("source", ["m", "m/model.safetensors", "a.zip"])
def test_only_what_a_loader_reads_is_copied_and_the_rest_is_listed(source):
    read = ["generation_config.json", "README.md", "LICENSE-MODEL", "Notice.txt", "qwen.tiktoken"]
    read += ["additional_chat_templates/tools.jinja", "qformer_tokenizer/vocab.txt", "merges.txt"]
    below = ["data/a.csv", "wandb/run-1/files/config.json", "venv/lib/README.md"]
    lay(model(), dict.fromkeys(PRIVATE + read + below, b"x"))
    shutil.make_archive("a", "zip", ".", "m")
    report = ptfile.convert(source, "out/")
    assert set(held("out")) == USUAL | set(read)
    assert {
        name: fate for name, fate in fates(report).items() if fate != "copied"
    } == dict.fromkeys([*PRIVATE, "data/", "wandb/", "venv/"], "left out: no loader reads it")


def test_each_file_of_transformers_tokenizers_is_a_side_file():
    import transformers

    code = "".join(p.read_text() for p in Path(transformers.__path__[0]).rglob("tokenization_*.py"))
    tables = re.findall(r"VOCAB_FILES_NAMES = \{(.*?)\}", code, re.DOTALL)
    names = set(re.findall(r': "([^"]+)"', "".join(tables)))
    assert "spiece.model" in names and set(map(find_group, names)) == {"tokenizer"}


@pytest.mark.parametrize(
    ("globs", "added"),
    [
        ("*.sh", {"run.sh"}),
        ("**/*.sh", {"run.sh", "tools/a.sh", "tools/deep/b.sh"}),
        (["tools", ".env"], {"tools/a.sh", "tools/deep/b.sh", ".env"}),
        ("*", {"run.sh", "tools/a.sh", "tools/deep/b.sh", "labels.pkl"}),
    ],
)
def test_copy_adds_files_as_a_shell_would_match_them(globs, added):
    others = ["run.sh", "tools/a.sh", "tools/deep/b.sh", "tools/.key.sh", ".env"]
    lay(model(), dict.fromkeys(others, b"x") | {"labels.pkl": pickle.dumps([])})
    ptfile.convert("m", "out/", copy=globs, max_shard_size=100)
    assert {name for name in held("out") if not name.startswith("model")} == (
        USUAL - {"model.safetensors"} | added
    )
    assert "model.safetensors" not in held("out")


def test_a_copy_that_can_copy_nothing_is_an_error():
    assert "matches nothing" in run("convert", model(), "out/", "--copy", "*.sh", status=2)[1]
    assert "with a slash" in run("convert", "m", "out.pt", "--copy", "LICENSE", status=2)[1]
    assert os.listdir() == ["m"]


def test_the_code_of_a_custom_model_is_copied_with_what_it_imports():
    auto_map = {"AutoModel": "me/toy--modeling.Toy", "AutoConfig": "../train.Config"}
    code = {
        "modeling.py": b"import os, helper\nfrom .layers.core import A\nfrom . import (\n  ops as o,\n)",
        "layers/core.py": b"if True:\n    from ..shared import b  # , train\nfrom ...up import c",
        "ops.py": b"from .modeling import Toy",
        "shared.py": b"",
        "helper.py": b"# import train",
        "words.py": b'VOCAB_FILES_NAMES = {"vocab_file": "world.txt"}',
        "world.txt": b"a",
    }
    tokenizer = {"tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["words.Words", None]}}}
    lay(model(config=CONFIG | {"auto_map": auto_map}), code | tokenizer | {"train.py": b"secret"})
    lay(".", {"up.py": b"secret", "train.py": b"secret"})
    ptfile.convert("m", "out/")
    assert set(held("out")) == {*USUAL, *code, *tokenizer}


def test_the_code_that_a_pipeline_names_is_copied():
    index = json.loads(Path(pipeline(), "model_index.json").read_text())
    index |= {"_class_name": ["my_pipeline", "P"], "unet": ["my_unet", "U"]}
    code = dict.fromkeys(["my_pipeline.py", "unet/my_unet.py", "unet/train.py", "train.py"], b"")
    ptfile.convert(lay("p", code | {"model_index.json": index}), "out/")
    assert {name for name in held("out") if ".py" in name} == {"my_pipeline.py", "unet/my_unet.py"}


@pytest.mark.parametrize("source", ["m", "a.zip", "m/model.safetensors"])
def test_no_name_gets_a_pickle_or_weights_copied(source):
    foreign = pickle.dumps(Fraction(1, 3))
    pickles = dict.fromkeys(("extra.pkl", "vocab.bin", "tokenizer.pt", "vocab.txt"), foreign)
    pickles |= {"extra/saved.pt": {"a": Fraction(1, 3)}}
    pickles["merges.txt"] = b"I1\n0cfractions\nFraction\n."  # which has no signature
    lay(model(), pickles | {"vocab_head.safetensors": WEIGHTS})
    shutil.copy("m/vocab_head.safetensors", "m/tokenizer.model")
    if source == "a.zip":
        os.remove("m/vocab_head.safetensors"), os.remove("m/tokenizer.model")
        shutil.make_archive("a", "zip", ".", "m")
    member = ["--member", "m/model.safetensors"] if source == "a.zip" else []
    assert "as it is a pickle" in run("convert", source, "out/", *member, status=2)[1]
    _, told = run("convert", source, "out/", *member, "--accept", "incomplete")
    assert set(held("out")) == USUAL
    assert "left out: a pickle: 'merges.txt', 'vocab.txt'" in told


@POSIX
@pytest.mark.parametrize(
    ("link", "end"),
    [
        ("tokenizer.json", "../home/note"),
        ("vocab.txt", ".env"),
        ("unet/vocab.txt", "../../home/note"),
    ],
)
def test_a_link_to_what_may_be_private_is_followed_only_if_it_is_named(link, end):
    lay(pipeline(), {".env": b"private"}), lay("home", {"note": b"private"})
    os.symlink(end, f"p/{link}")
    with pytest.raises(ptfile.Error, match=f"'{link}' cannot be copied.*copy=\"{link}\""):
        ptfile.convert("p", "out/")
    ptfile.convert("p", "out/", copy=link)
    assert held("out")[link] == b"private"


@POSIX
def test_links_within_the_folder_and_to_its_parts_are_followed():
    pipeline(), lay("home", {"note": b"private"}), os.rename("p/vae", "vae")
    links = {"vae": "../vae", "generation_config.json": "unet/config.json", "unet/loop": ".."}
    for link, end in (links | {"data": "../home", "NOTICE": "../home/note"}).items():
        os.symlink(end, f"p/{link}")
    report = ptfile.convert("p", "out/")
    assert {"vae/config.json", "generation_config.json"} < set(held("out"))
    assert b"private" not in held("out").values() and "link" in fates(report)["NOTICE"]


def test_a_tokenizer_that_is_a_git_lfs_pointer_is_refused():
    lay(model(), {"tokenizer.json": b"version https://git-lfs.github.com/spec/v1\nsize 1\n"})
    assert "git lfs pull" in run("convert", "m", "out/", status=2)[1]


@pytest.mark.parametrize(("weights", "config"), OWN_WEIGHTS.items())
def test_weights_keep_the_name_by_which_their_own_loader_finds_them(weights, config):
    lay("m", {weights: WEIGHTS, config: {}})
    for index, source in enumerate(["m", f"m/{weights}"]):
        ptfile.convert(source, f"{index}/", dtype="float16", max_shard_size=50)
        assert set(held(str(index))) == {
            weights.replace("pytorch_model.bin", "model.safetensors"),
            config,
        }


@pytest.mark.parametrize("options", [(), ("--dry-run",)])
def test_the_terminal_has_a_line_for_each_fate(options):
    lay(model(), {"optimizer.pt": WEIGHTS, "hf_token.txt": b"x"}), lay("out", {"LICENSE": b"mine"})
    assert {
        f"copied: '{TEMPLATE}', 'config.json', 'tokenizer.json'",
        "kept: the target has its own: 'LICENSE'",
        "left out: no loader reads it: 'hf_token.txt'",
        "left out: training state: 'optimizer.pt'",
    } < set(run("convert", "m", "out/", *options)[1].splitlines())


@pytest.mark.parametrize("subfolder", ["best_model", "checkpoint-500"])
@pytest.mark.parametrize("source", ["run", "a.tar"])
def test_side_files_come_from_where_the_weights_lie(subfolder, source):
    model(f"run/{subfolder}"), lay("run", {"config.json": {"lr": 0.1}})
    shutil.make_archive("a", "tar", "run")
    ptfile.convert(source, "out/")
    assert set(held("out")) == USUAL and config_of("out") == CONFIG


def test_only_a_models_config_is_taken_from_above_its_weights():
    lay(
        "run", {"best/model.safetensors": WEIGHTS, "best/vocab.txt": b"a", "config.json": {"lr": 1}}
    )
    ptfile.convert("run", "a/")
    assert set(held("a")) == {"model.safetensors", "vocab.txt"}
    ptfile.convert(lay("run", {"config.json": CONFIG}), "b/")
    assert config_of("b") == CONFIG


@POSIX
@pytest.mark.parametrize("name", ["1:1 notes.txt", "\\x", "modules.json", "model_index.json"])
def test_an_odd_side_file_is_copied_and_listed_after_the_weights(name):
    report = ptfile.convert(lay(model(), {name: b'["a"]'}), "out", max_shard_size=100, copy=name)
    assert held("out")[name] == b'["a"]' and report.shards == 2
    assert all("model-0000" in path for path in report.outputs[:2])


@pytest.mark.parametrize(
    "name", ["a/" * 1200 + "x.txt", "x" * 300, "additional_chat_templates", "../../x.txt"], ids=len
)
def test_a_member_that_can_be_no_file_of_the_target_is_left_out(name):
    with zipfile.ZipFile(shutil.make_archive("a", "zip", model()), "a") as archive:
        archive.writestr(name, b"x")
    with quiet():
        report = ptfile.convert("a.zip", "out/", copy=name, accept="incomplete")
    assert set(held("out")) == USUAL
    assert sum(fate.startswith("left out") for fate in fates(report).values()) == 1


@POSIX
def test_a_name_that_a_url_cannot_hold_is_refused(tmp_path):
    lay(model(), {"ab::c.txt": b"x"})
    with pytest.raises(ptfile.Error, match=r"cannot hold the name 'ab::c.txt'"):
        ptfile.convert("m", f"memory://{tmp_path.name}/", copy="*.txt")
    ptfile.convert("m", f"memory://{tmp_path.name}/", copy="*.txt", accept="incomplete")
    found = fsspec.filesystem("memory").find(tmp_path.name)
    assert {path.split("/", 2)[2] for path in found} == USUAL


def test_out_dir_renews_and_removes_its_own_copies_file_by_file():
    model(), run(*OUT_DIR)
    lay("out/m", {"README.md": b"card", "LICENSE": b"mine"})
    lay("m", {"config.json": CONFIG | {"layers": 4}, "tokenizer.json": {"new": 1}})
    shutil.rmtree("m/additional_chat_templates")
    assert "its own: 'LICENSE'" in run(*OUT_DIR)[1]
    found = held("out/m")
    assert config_of("out/m")["layers"] == 4 and json.loads(found["tokenizer.json"]) == {"new": 1}
    assert (found["README.md"], found["LICENSE"]) == (b"card", b"mine")
    assert not os.path.exists("out/m/additional_chat_templates")
    told = run(*OUT_DIR)[1]
    assert "skipped" in told and held("out/m")["LICENSE"] == b"mine"


def test_out_dir_removes_its_copy_from_a_store(tmp_path):
    command = ("convert", model(), "--out-dir", f"memory://{tmp_path.name}", *OUT_DIR[4:])
    run(*command), os.remove("m/LICENSE"), run(*command)
    found = fsspec.filesystem("memory").find(f"{tmp_path.name}/m")
    assert set(SIDE) - {path.split("/", 3)[3] for path in found} == {"LICENSE"}


def test_out_dir_without_a_receipt_also_looks_at_the_side_files():
    def without_receipt(*options, status=0):
        os.remove("out/.m.ptfile.json")
        return run(*OUT_DIR, *options, status=status)[1]

    model(), run(*OUT_DIR), os.remove("out/m/config.json")
    assert "wrote" in without_receipt() and config_of("out/m") == CONFIG
    assert "--force" in without_receipt("--config", "layers=1", status=2)
    run(*OUT_DIR, "--config", "layers=1", "--force")
    assert "skipped" in without_receipt("--config", "layers=1")
    lay("m", {"LICENSE": b"new"}), run(*OUT_DIR)
    assert config_of("out/m") == CONFIG and held("out/m")["LICENSE"] == b"new"


@POSIX
def test_a_tokenizer_that_a_tar_holds_as_a_dead_link_is_refused():
    model()
    os.symlink("../blobs/1234", "m/tokenizer.model")
    shutil.make_archive("a", "tar", ".", "m")
    with quiet(), pytest.raises(ptfile.UnsupportedError, match=r"'tokenizer\.model' cannot be"):
        ptfile.convert("a.tar", "out/")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_files_of_a_distributed_checkpoint_are_not_said_to_be_left_out():
    dcp.save({"w": torch.ones(2)}, checkpoint_id="run", no_dist=True)
    Path("run/config.json").write_text("{}")
    Path("run/notes.txt").write_text("notes")
    changes = ptfile.convert("run", "out/").changes
    assert [change.name for change in changes if change.reason == "left out"] == ["notes.txt"]
