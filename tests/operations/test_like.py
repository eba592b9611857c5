"""`convert(like=)`: the output is the template, with the source's weights."""

import json
import os
import shlex
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ptfile
from tests.oracle import assert_same_tree
from tests.support import files_here, run
from tests.webserver import WebServer

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def make_weights(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"fc.weight": (4, 6), "fc.bias": (4,)}
    return {
        name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()
    }


def halve(weights):
    return {name: tensor.half() for name, tensor in weights.items()}


def write_model(folder, weights, tokens="abc", shard=None, **config):
    ptfile.save(weights, f"{folder}/", max_shard_size=shard)
    Path(folder, "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    vocabulary = {token: number for number, token in enumerate(tokens)}
    Path(folder, "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
    return folder


def refuse(match, *arguments, **options):
    before = files_here()
    with pytest.raises(ptfile.Error, match=match):
        ptfile.convert(*arguments, **options)
    assert files_here() == before


@pytest.mark.parametrize("container", ["zip", "legacy", "tar"])
def test_a_torch_template_keeps_its_container_nesting_and_values(container):
    tree = {"model": make_weights(0, torch.float16), "epoch": 3, "names": ("cat", "dog")}
    ptfile.save(tree, "old.pt", format=container)
    report = ptfile.convert(make_weights(1), "new.pt", like="old.pt", rename="^=model.")
    assert_same_tree(
        torch.load("new.pt", weights_only=False), tree | {"model": halve(make_weights(1))}
    )
    assert report.format == ptfile.open("new.pt").format == container
    assert [tensor.dtype for tensor in report.tensors] == ["float16"] * 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_whole_module_runs_with_the_new_weights_and_has_sound_checksums():
    old, new, x = torch.nn.Linear(6, 4), torch.nn.Linear(6, 4), torch.randn(2, 6)
    torch.save(old, "old.pt")
    torch.jit.script(old).save("script.pt")
    ptfile.convert(new.state_dict(), "new.pt", like="old.pt")
    ptfile.convert(new.state_dict(), "new_script.pt", like="script.pt")
    assert torch.equal(torch.load("new.pt", weights_only=False, mmap=True)(x), new(x))
    assert torch.equal(torch.jit.load("new_script.pt")(x), new(x))
    with zipfile.ZipFile("new.pt") as archive:
        assert archive.testzip() is None
        assert not [name for name in archive.namelist() if "serialization_id" in name]


def make_views(base):
    views = {"all": base, "tied": base, "turned": base.T, "row": base[1], "columns": base[:, 1::2]}
    other = base * 2
    return views | {"left": other[:, :3], "right": other[:, 3:], "wide": base[0, :1].expand(5)}


@pytest.mark.parametrize("shape", [(4, 6), (700, 600)])
def test_views_stay_views_and_must_agree(shape):
    torch.save(make_views(torch.randn(shape)), "old.pt")
    new = {name: view.clone() for name, view in make_views(torch.randn(shape)).items()}
    ptfile.convert(new, "new.pt", like="old.pt")
    loaded = torch.load("new.pt")
    assert all(torch.equal(loaded[name], new[name]) for name in new)
    assert loaded["row"].data_ptr() == loaded["all"][1].data_ptr()
    refuse("differ", new | {"row": new["row"] + 1}, "bad.pt", like="old.pt")
    refuse("ties 'tied' to 'all'", new | {"tied": new["all"] + 1}, "bad.pt", like="old.pt")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_keeps_each_array_s_order_and_byte_order(save):
    save("old.npz", a=np.zeros((3, 4), ">f4"), b=np.zeros((3, 4), "f2", order="F"))
    new = {"a": np.arange(12.0).reshape(3, 4), "b": np.arange(12.0).reshape(3, 4) + 1}
    ptfile.convert(new, "new.npz", like="old.npz")
    with np.load("new.npz") as loaded:
        assert (loaded["a"].dtype, loaded["b"].dtype) == (">f4", "f2")
        assert all(np.array_equal(loaded[name], new[name]) for name in new)


def test_flax_keeps_its_dotted_keys_and_chunks(monkeypatch):
    from flax import serialization

    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 40)
    tree = {"params": {"blocks.0": {"kernel": np.zeros((4, 6), "f4")}}, "step": 7}
    Path("old.msgpack").write_bytes(serialization.msgpack_serialize(tree))
    kernel = np.arange(24, dtype="f4").reshape(4, 6)
    ptfile.convert({"params.blocks.0.kernel": kernel}, "new.msgpack", like="old.msgpack")
    tree["params"]["blocks.0"]["kernel"] = kernel
    assert Path("new.msgpack").read_bytes() == serialization.msgpack_serialize(tree)


def test_metadata_is_the_template_s_without_its_hashes():
    save_file(make_weights(0), "old.safetensors", {"title": "old", "modelspec.hash_sha256": "0x1"})
    save_file(make_weights(1), "tuned.safetensors", {"title": "tuned"})
    ptfile.convert("tuned.safetensors", "new.safetensors", like="old.safetensors")
    assert safe_open("new.safetensors", "pt").metadata() == {"title": "old"}
    assert_same_tree(load_file("new.safetensors"), load_file("tuned.safetensors"))


def test_a_folder_keeps_its_shards_index_and_side_files_also_from_a_url():
    write_model("old", make_weights(0, torch.float16), shard=50, dtype="float16")
    write_model("want", halve(make_weights(1)), shard=50, dtype="float16")
    write_model("tuned", make_weights(1), dtype="float32", use_cache=False)
    assert ptfile.convert("tuned", "new/", like="old", dry_run=True).shards == 2
    assert not os.path.exists("new")
    ptfile.convert("tuned", "new", like="old")
    with WebServer(Path()) as server, pytest.warns(ptfile.FileWarning, match="cannot be listed"):
        ptfile.convert("tuned", "fetched/", like=f"{server.url}/old/")
    for folder in ("new", "fetched"):
        assert read_folder(folder) == read_folder("want")


def read_folder(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_another_model_in_the_target_folder_goes_only_by_force():
    write_model("old", make_weights(0), shard=100)
    write_model("new", make_weights(2))
    refuse("another model", make_weights(0), "new/", like="old")
    ptfile.convert(make_weights(0), "new/", like="old", force=True)
    assert read_folder("new") == read_folder("old")


def test_each_part_of_a_pipeline_is_filled():
    def write(root, weights):
        for number, part in enumerate(("unet", "vae")):
            os.makedirs(f"{root}/{part}")
            save_file(weights(number), f"{root}/{part}/diffusion_pytorch_model.safetensors")
            Path(root, part, "config.json").write_text('{"_class_name": "Net"}')
        os.mkdir(f"{root}/scheduler")
        Path(root, "scheduler/scheduler_config.json").write_text('{"prediction_type": "epsilon"}')
        index = {part: ["diffusers", "Net"] for part in ("unet", "vae", "scheduler")}
        Path(root, "model_index.json").write_text(json.dumps(index))

    write("old", lambda number: make_weights(5 + number, torch.float16))
    write("tuned", make_weights)
    write("want", lambda number: halve(make_weights(number)))
    ptfile.convert("tuned", "new/", like="old")
    assert read_folder("new") == read_folder("want")
    Path("tuned/scheduler/scheduler_config.json").write_text('{"prediction_type": "v_prediction"}')
    refuse("scheduler: 'prediction_type'", "tuned", "bad/", like="old")
    refuse("its parts are", "tuned/unet", "bad/", like="old")


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"tokens": "abcd"}, "differ in 1 token: 'd'"),
        ({"rope_parameters": {"rope_theta": 5}}, "'rope_theta' is 5"),
        ({"rope_scaling": {"type": "yarn"}}, "'rope_type' is \"yarn\""),
    ],
)
def test_a_source_with_another_tokenizer_or_config_is_refused(change, match):
    write_model("old", make_weights(0), rope_theta=10, rope_scaling=None)
    write_model("tuned", make_weights(1), **change)
    refuse(match, "tuned", "new/", like="old")
    assert ptfile.convert("tuned", "new/", like="old", accept="mismatch").ok


def write_adapter(folder, alpha):
    factors = {"lora_A": torch.ones(1, 6), "lora_B": torch.ones(4, 1)}
    os.mkdir(folder)
    weights = {f"base_model.model.fc.{name}.weight": factor for name, factor in factors.items()}
    save_file(weights, f"{folder}/adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": alpha, "target_modules": ["fc"]}
    Path(folder, "adapter_config.json").write_text(json.dumps(config))


def test_an_adapter_s_own_tokenizer_and_settings_count():
    write_model("base", make_weights(0))
    write_adapter("adapter", alpha=2)
    ptfile.convert("base", "new/", lora="adapter", like="base")
    assert torch.equal(
        load_file("new/model.safetensors")["fc.weight"], make_weights(0)["fc.weight"] + 2
    )
    Path("adapter/tokenizer.json").write_text('{"model": {"vocab": {"z": 0, "b": 1, "c": 2}}}')
    refuse("differ in 2 tokens", "base", "bad/", lora="adapter", like="base")
    write_adapter("other", alpha=8)
    refuse("'lora_alpha' is 8", "other", "bad/", like="adapter")


def test_tied_and_untied_models_fill_each_other_if_their_values_allow():
    old, new = torch.randn(3, 4), torch.randn(3, 4)
    write_model("tied", {EMBEDDING: new}, tie_word_embeddings=True)
    write_model("untied", {EMBEDDING: old, HEAD: old + 1}, tie_word_embeddings=False)
    ptfile.convert("tied", "copied/", like="untied")
    assert torch.equal(load_file("copied/model.safetensors")[HEAD], new)
    ptfile.convert("copied", "again/", like="tied")
    assert read_folder("again") == read_folder("tied")
    refuse("ties 'lm_head.weight'", "untied", "bad/", like="tied")


def test_no_weight_is_left_over_on_either_side():
    ptfile.save(weights := make_weights(0), "old.pt")
    less, more = {"fc.weight": weights["fc.weight"]}, weights | {"extra": torch.ones(2)}
    refuse(
        "nothing replaces 1 weight.*'fc.bias'", less, "new.pt", like="old.pt", accept="incomplete"
    )
    refuse("no place for 1 tensor: 'extra'", more, "new.pt", like="old.pt")
    refuse('strip_prefix="module."', {"module": weights}, "new.pt", like="old.pt")
    refuse(r"shape \[5\]", weights | {"fc.bias": torch.ones(5)}, "new.pt", like="old.pt")
    assert ptfile.convert(more, "new.pt", like="old.pt", exclude="extra").excluded == ("extra",)


def test_an_optimizer_s_state_and_an_ema_copy_stay_only_if_accepted():
    optimizer = {"state": {0: {"exp_avg": torch.ones(4)}}, "param_groups": [{"params": [0]}]}
    torch.save({"model": make_weights(0), "ema": make_weights(2), "optimizer": optimizer}, "old.pt")
    refuse("may describe its old weights", {"model": make_weights(1)}, "new.pt", like="old.pt")
    report = ptfile.convert(
        {"model": make_weights(1)}, "new.pt", like="old.pt", accept="incomplete"
    )
    kept = {change.name for change in report.changes if change.kind == "kept"}
    assert kept == {"ema.fc.weight", "ema.fc.bias", "optimizer.state.0.exp_avg"}


def test_what_a_map_cannot_make_stays_only_if_accepted():
    ptfile.save(make_weights(0), "tuned.pt")
    ptfile.save(make_weights(0) | {"table": torch.randn(5)}, "old.pt")
    ptfile.match("tuned.pt", "old.pt", write="map.json")
    refuse("'table'", "tuned.pt", "new.pt", like="old.pt", map="map.json")
    report = ptfile.convert(
        "tuned.pt", "new.pt", like="old.pt", map="map.json", accept="incomplete"
    )
    assert [change.name for change in report.changes if change.kind == "kept"] == ["table"]


def test_a_merge_is_rounded_once_and_an_overflow_is_refused():
    ptfile.save(make_weights(0, torch.float16), "old.pt")
    one, two = make_weights(1, torch.bfloat16), make_weights(2, torch.bfloat16)
    ptfile.merge([one, two], "new.pt", like="old.pt")
    wanted = {name: (one[name].float() + two[name].float()) / 2 for name in one}
    assert_same_tree(torch.load("new.pt"), halve(wanted))
    refuse(
        "too large for float16", one | {"fc.bias": torch.full((4,), 1e6)}, "bad.pt", like="old.pt"
    )


@pytest.mark.parametrize(
    ("target", "options", "match"),
    [
        ("new.pt", {"dtype": "float16"}, "dtype cannot go with like"),
        ("new.pt", {"format": "zip"}, "format cannot go"),
        ("new/", {"max_shard_size": 9}, "max_shard_size cannot go"),
        ("new.safetensors", {}, "format is zip"),
        ("new/", {}, "the template is a file"),
        ("old.pt", {"force": True}, "would replace the template"),
        ("link.pt", {"force": True}, "would replace the template"),
    ],
)
def test_what_contradicts_or_harms_a_template_is_refused(target, options, match):
    ptfile.save(make_weights(0), "old.pt")
    os.link("old.pt", "link.pt")
    refuse(match, make_weights(1), target, like="old.pt", **options)


def test_a_template_folder_is_no_target_and_makes_no_single_file():
    write_model("old", make_weights(0))
    refuse("would replace the template", make_weights(1), "./old/", like="old", force=True)
    refuse("the template is a folder", make_weights(1), "new.safetensors", like="old")


def test_an_array_inside_a_pickle_is_refused_by_name():
    torch.save({"w": np.ones(3, "f4")}, "old.pt")
    refuse("'w'.*cannot be replaced", {"w": np.zeros(3, "f4")}, "new.pt", like="old.pt")


@pytest.mark.parametrize("flags", [[], ["--key-b", "net"]])
def test_the_command_that_match_prints_gives_b_s_nesting(flags):
    ptfile.save(make_weights(0), "a.safetensors")
    torch.save(tree := {"net": halve(make_weights(0)), "dims": 4}, "b.pt")
    printed, _ = run("match", "a.safetensors", "b.pt", "--write", "map.json", *flags)
    run(*shlex.split(printed.splitlines()[-1])[1:])
    assert_same_tree(torch.load("converted.pt"), tree)
