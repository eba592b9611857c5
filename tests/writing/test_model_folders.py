"""A model folder becomes a model folder: weights, side files, config and parts."""

import json
import os
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ptfile
from ptfile.operations.batch import receipts
from tests.support import quiet, run
from tests.webserver import WebServer

CONFIG = {"model_type": "toy", "torch_dtype": "float32", "layers": 2}
WEIGHTS = {"a.weight": torch.arange(6.0).reshape(2, 3) / 7, "b.weight": torch.ones(40)}
TEMPLATE = "additional_chat_templates/tools.jinja"
SIDE = {"tokenizer.json": b"\xef\xbb\xbf{}\r\n", "LICENSE": b"", TEMPLATE: b"hello"}
DIFFUSION = "diffusion_pytorch_model.safetensors"


def lay(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif name.endswith(".json"):
            path.write_text(json.dumps(content))
        else:
            (save_tensors if name.endswith(".safetensors") else torch.save)(content, path)
    return folder


def save_tensors(arrays, path):
    save_file({name: torch.as_tensor(array) for name, array in arrays.items()}, path)


def held(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def model(folder="m", config=CONFIG):
    return lay(folder, {"config.json": config, "model.safetensors": WEIGHTS, **SIDE})


def pipeline(folder="p", scale=1):
    part = {"_diffusers_version": "0.30.0", "size": 8}
    files = {
        "model_index.json": {"_class_name": "P", "safety_checker": [None, None]}
        | {name: ["library", "Class"] for name in ("unet", "vae", "text_encoder", "scheduler")},
        "scheduler/scheduler_config.json": {},
        "unet/config.json": part,
        "unet/diffusion_pytorch_model.bin": {"down.weight": torch.ones(2, 3) * scale},
        "vae/config.json": part,
        "vae/diffusion_pytorch_model.fp16.safetensors": {"up.weight": torch.ones(4).half()},
        "text_encoder/config.json": CONFIG,
        "text_encoder/model.safetensors": WEIGHTS,
    }
    return lay(folder, files)


def sentence_model(folder="s"):
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")]
    dense = {"2_Dense/config.json": {}, "2_Dense/pytorch_model.bin": {"w": torch.ones(50)}}
    return lay(model(folder), {"modules.json": modules, "1_Pooling/config.json": {}, **dense})


def link_to_blob(file, link):
    blob = shutil.copy(file, f"hub/blobs/{len(os.listdir('hub/blobs'))}")
    os.symlink(os.path.abspath(blob), link)


@pytest.mark.parametrize("shards", [None, "4KB"])
def test_a_trainer_checkpoint_loads_with_equal_logits(shards):
    from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

    net = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=50, n_positions=8))
    net.config.save_pretrained("checkpoint-5")
    lay("checkpoint-5", {"pytorch_model.bin": net.state_dict(), "optimizer.pt": WEIGHTS})
    ptfile.convert("checkpoint-5", "out/", dtype="bfloat16", max_shard_size=shards)
    loaded, ids = AutoModelForCausalLM.from_pretrained("out", dtype="auto"), torch.tensor([[1, 2]])
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert torch.equal(loaded(ids).logits, net.bfloat16().eval()(ids).logits)


def test_side_files_are_copied_and_the_rest_is_reported():
    state = ["optimizer.pt", "scheduler.pt", "rng_state_1.pth", "training_args.bin", "latest"]
    state += ["trainer_state.json", "runs/a", "global_step5/a", "checkpoint-1/config.json"]
    state += [".gitattributes", "pytorch_model.bin.index.json"]
    others = {"model.fp16.safetensors": WEIGHTS, "onnx/model.onnx": b"x", "onnx/config.json": {}}
    lay(model(), dict.fromkeys(state, b"x") | others)
    with pytest.warns(ptfile.FileWarning, match="not read"):
        plan = ptfile.convert("m", "out/", dry_run=True)
        assert not os.path.exists("out")
        report = ptfile.convert("m", "out/")
    source, found = held("m"), held("out")
    assert sorted(report.outputs) == sorted(os.path.join("out", *n.split("/")) for n in found)
    assert report.nbytes == sum(map(len, found.values())) and plan.changes == report.changes
    assert found.pop("model.safetensors")
    assert found == {name: source[name] for name in ("config.json", *SIDE)}
    details = {change.name: change.detail for change in report.changes}
    assert details["runs/"] == details["optimizer.pt"] == "left out: training state"
    assert details["onnx/"] == "left out: other weights" and "model.safetensors" not in details


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        *product(["zip", "gztar", "links", "url"], [model, pipeline, sentence_model]),
        *product(["open"], [model, sentence_model]),
    ],
)
def test_every_kind_of_source_gives_the_same_folder(kind, make):
    ptfile.convert(make("m"), "expected/", dtype="bfloat16")
    expected = held("expected")
    if kind == "url":
        with WebServer(os.getcwd()) as server:
            if make is pipeline:  # a variant cannot be found without a listing
                os.rename("m/vae/diffusion_pytorch_model.fp16.safetensors", f"m/vae/{DIFFUSION}")
            with pytest.warns(ptfile.FileWarning, match="cannot be listed"):
                url = f"http://127.0.0.1:{server.server_port}/m/"
                ptfile.convert(url, "out/", dtype="bfloat16")
        expected.pop(TEMPLATE, None)
    elif kind == "links":
        os.makedirs("hub/blobs")
        shutil.copytree("m", "hub/snapshots/main", copy_function=link_to_blob)
        ptfile.convert("hub/snapshots/main", "out/", dtype="bfloat16")
        assert not any(path.is_symlink() for path in Path("out").rglob("*"))
    elif kind == "open":
        with quiet(), ptfile.open("m") as checkpoint:
            ptfile.convert(checkpoint, "out/", dtype="bfloat16")
    else:
        ptfile.convert(shutil.make_archive("a", kind, ".", "m"), "out/", dtype="bfloat16")
    assert held("out") == expected


def test_one_file_brings_only_what_surely_belongs_to_it():
    lay(model(), {"taxes.pdf": b"x", "other.pt": WEIGHTS})
    ptfile.convert("m/model.safetensors", "a/")
    assert set(held("a")) == {"model.safetensors", "config.json", *SIDE}
    (change,) = ptfile.convert("m/other.pt", "b/").changes
    assert (change.name, change.reason) == ("config.json", "left out")
    assert set(held("b")) == {"model.safetensors"}


def test_an_adapter_keeps_its_name():
    lay("m", {"adapter_config.json": {"r": 2}, "adapter_model.bin": WEIGHTS})
    ptfile.convert("m", "out/", dtype="float16", config="r=4")
    assert set(held("out")) == {"adapter_config.json", "adapter_model.safetensors"}
    assert json.loads(held("out")["adapter_config.json"]) == {"r": 4}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_config_follows_the_cast_and_the_user_wins(encoding):
    towers = {"text_config": {"dtype": "float32"}, "vision_config": {"dtype": "float32"}}
    text = json.dumps(CONFIG | towers | {"name": "é"}, indent=1, ensure_ascii=False)
    model(config=text.replace("\n", "\r\n").encode(encoding))
    edits = ["vision_config.dtype=float32", "rope.factor=2.5", "layers=3"]
    ptfile.convert("m", "out/", dtype="bf16", config=edits)
    changed = {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}, "layers": 3}
    assert config_of("out") == CONFIG | towers | changed | {"name": "é", "rope": {"factor": 2.5}}


def test_float8_is_no_dtype_for_a_config():
    ptfile.convert(model(), "out/", dtype="float8_e4m3fn")
    assert config_of("out") == CONFIG


def test_a_folder_converts_in_place():
    ptfile.convert(model(), "expected/", dtype="float16")
    ptfile.convert("m", "m/", dtype="float16", force=True)
    assert held("m") == held("expected")


@pytest.mark.parametrize(
    ("source", "target", "options", "message"),
    [
        ("m", "out.pt", {"config": "a=1"}, "end the target with a slash"),
        (WEIGHTS, "out/", {"config": "a=1"}, "no config.json to edit"),
        ("m", "out/", {"config": "layers.a=1"}, "has no keys"),
        ("broken", "out/", {"dtype": "bf16"}, r"config\.json.*cut short"),
        ("m", "out/", {"config": "a." * 1500 + "a=1"}, "more than 100 steps"),
        ("p", "out/", {"config": "size=1"}, "unet/size"),
        ("p", "out/", {"drop_layers": "down:0"}, "is for one model"),
        ("p", "out/", {"exclude": "nowhere"}, "matches nothing"),
        ("p", "out/", {"rename": "nowhere=x"}, "matches nothing"),
        ("p", "out/", {"transpose": "nowhere"}, "matches nothing"),
        ("p", "out/", {"dtype": "bf16", "keep_dtype": "nowhere"}, "matches nothing"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(source, target, options, message):
    model(), pipeline(), model("broken", b"{")
    with pytest.raises(ptfile.Error, match=message):
        ptfile.convert(source, target, **options)
    assert sorted(os.listdir()) == ["broken", "m", "p"]


def test_a_failure_leaves_no_file_and_no_folder():
    def fail(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ptfile.convert(pipeline(), "deep/out/", progress=fail)
    assert os.listdir() == ["p"]


def test_a_pipeline_converts_part_by_part():
    options = {"exclude": "b", "rename": "down=low", "transpose": "low.*", "config": "unet/size=4"}
    options["accept"] = "incomplete"
    report = ptfile.convert(pipeline(), "out/", dtype="bfloat16", keep_dtype="vae/*", **options)
    assert [(t.name, t.dtype, t.shape) for t in report.tensors] == [
        ("unet/low.weight", "bfloat16", (3, 2)),
        ("vae/up.weight", "float16", (4,)),
        ("text_encoder/a.weight", "bfloat16", (2, 3)),
    ]
    weights = {f"unet/{DIFFUSION}", f"vae/{DIFFUSION}", "text_encoder/model.safetensors"}
    assert set(held("out")) == weights | {name for name in held("p") if name.endswith(".json")}
    assert config_of("out/unet")["size"] == 4 and config_of("out/vae")["size"] == 8
    assert config_of("out/text_encoder")["torch_dtype"] == "bfloat16"
    assert report.excluded == ("text_encoder/b.weight",)


def test_only_the_transformer_of_a_sentence_model_is_sharded():
    report = ptfile.convert(sentence_model(), "out", max_shard_size=100)
    assert {"model.safetensors.index.json", "2_Dense/model.safetensors"} < set(held("out"))
    assert report.shards == 2 and not report.passed_over


def test_folders_with_parts_merge():
    ptfile.merge([pipeline("a"), pipeline("b", 3)], "out/")
    assert torch.equal(load_file(f"out/unet/{DIFFUSION}")["down.weight"], torch.full((2, 3), 2.0))
    assert len(ptfile.merge([sentence_model("c"), sentence_model("d")], "both/").tensors) == 3


def test_every_source_of_a_merge_is_opened_by_its_parts():
    lay(pipeline("a"), {"vae/diffusion_pytorch_model.fp16.bin": {"up.weight": torch.zeros(4)}})
    ptfile.merge([shutil.make_archive("a", "zip", ".", "a"), "a", pipeline("b", 4)], "out/")
    assert torch.equal(load_file(f"out/unet/{DIFFUSION}")["down.weight"], torch.full((2, 3), 2.0))
    assert torch.equal(load_file(f"out/vae/{DIFFUSION}")["up.weight"], torch.ones(4).half())
    lay(
        "b", {"model_index.json": {name: ["library", "Class"] for name in ("unet", "text_encoder")}}
    )
    for sources, message in (
        (["a.zip", "b"], "only it has 'vae'"),
        (["b", "a"], "only a has 'vae'"),
        ([sentence_model(), model()], "only it has '2_Dense'"),
    ):
        with quiet(), pytest.raises(ptfile.UsageError, match=message):
            ptfile.merge(sources, "other/")


@pytest.mark.parametrize(("large", "small"), [("float16", "float32"), ("float32", "float16")])
def test_a_merges_config_names_the_type_that_holds_the_most_bytes(large, small):
    types = dict(zip(WEIGHTS, (getattr(torch, small), getattr(torch, large)), strict=True))
    first = {name: tensor.to(types[name]) for name, tensor in WEIGHTS.items()}
    ptfile.merge([first, model(config=CONFIG | {"text_config": {"dtype": "float32"}})], "out/")
    assert config_of("out") == CONFIG | {"torch_dtype": large, "text_config": {"dtype": large}}


@pytest.mark.parametrize(("make", "part"), [(pipeline, "unet"), (sentence_model, "2_Dense")])
def test_a_part_that_lacks_its_weights_is_refused(make, part):
    lay(make("m"), {"2_Dense/config.json": {"in_features": 5}})
    next(Path("m", part).glob("*.bin")).unlink()
    with pytest.raises(ptfile.Error, match=f"'{part}' has a config, and no weights"):
        ptfile.convert("m", "out/")
    assert not os.path.exists("out")
    report = ptfile.convert("m", "out/", accept="incomplete")
    assert [change.name for change in report.changes if change.kind == "accepted"] == ["incomplete"]


def test_a_dtype_with_torchs_prefix_follows_the_cast():
    ptfile.convert(model(config={"dtype": "torch.float32"}), "out/", dtype="bf16")
    assert config_of("out") == {"dtype": "bfloat16"}


def test_a_deep_config_does_not_grow_by_its_depth():
    text = b'{"dtype": "float32", "a":' + b"[" * 500 + b"0," * 5000 + b"0" + b"]" * 500 + b"}"
    ptfile.convert(model(config=text), "out/", dtype="bf16")
    assert config_of("out") == json.loads(text) | {"dtype": "bfloat16"}
    assert os.path.getsize("out/config.json") < 2 * len(text)


def test_keys_that_an_edit_needs_are_set():
    halves = {name: tensor.half() for name, tensor in WEIGHTS.items()}
    ptfile.merge([halves, model()], "out/")
    assert config_of("out")["torch_dtype"] == "float16"


@pytest.mark.parametrize(("make", "name"), [(model, "LICENSE"), (pipeline, "unet/config.json")])
def test_out_dir_keeps_side_files_current(make, name):
    command = ("convert", make("m"), "--out-dir", "out", "--max-shard-size", "1GB")
    run(*command)
    assert "skipped" in run(*command)[1]
    changed = b'{"_diffusers_version": "1"}'
    lay("m", {name: changed})
    assert "wrote" in run(*command)[1] and held("out/m")[name] == changed
    os.remove(f"out/m/{name}")
    assert "wrote" in run(*command)[1] and held("out/m")[name] == changed
    os.remove("out/.m.ptfile.json")
    assert "skipped" in run(*command)[1]
    lay("out/m", {name: b'{"mine": 1}'})
    assert "skipped" in run(*command)[1] and held("out/m")[name] == b'{"mine": 1}'
    run(*command, "--force")
    assert held("out/m")[name] == (b'{"mine": 1}' if name == "LICENSE" else changed)


@pytest.mark.parametrize(
    ("keyword", "given", "changed"),
    [
        ("lora", "a", "adapter_model.safetensors"),
        ("lora", "a/adapter_model.safetensors", "adapter_config.json"),
        ("map", "a/map.json", "map.json"),
    ],
)
def test_a_receipt_covers_the_files_that_options_name(keyword, given, changed):
    lay("a", {"adapter_config.json": {}, "adapter_model.safetensors": WEIGHTS, "map.json": {}})
    options = dict.fromkeys(("member", "limits", "storage_options", "max_shard_size"))
    before = receipts.recipe_digest([model()], options | {keyword: given})
    assert before and before == receipts.recipe_digest(["m"], options | {keyword: given})
    lay("a", {changed: b"other"})
    assert before != receipts.recipe_digest(["m"], options | {keyword: given})


def test_slips_in_a_config_edit_or_a_missing_slash_are_pointed_out():
    lay("m", {"config.json": CONFIG | {"num_hidden_layers": 2}, "model.safetensors": WEIGHTS})
    said = run("convert", "m", "out/", "--config=num_hiden_layers=1", status=2)[1]
    assert "write 'num_hidden_layers'" in said and "--accept guess" in said
    Path("out").mkdir()
    assert "with a slash" in run("convert", "m", "out", status=2)[1]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("scheduler/scheduler_config.json", None, "'scheduler' is listed, and has no files"),
        ("scheduler/scheduler_config.json", b"", "empty or cut short"),
        ("scheduler/scheduler_config.json", b'{"beta": 0.', "empty or cut short"),
        ("unet/config.json", None, "'unet' has weights, and no config"),
    ],
)
def test_a_pipeline_that_has_lost_a_config_is_refused_and_fails_verify(name, content, cause):
    path = Path(pipeline(), name)
    assert ptfile.verify("p").ok
    path.unlink() if content is None else path.write_bytes(content)
    assert cause in str(ptfile.verify("p").problems)
    with pytest.raises(ptfile.Error, match=cause):
        ptfile.convert("p", "out/")
    assert not os.path.exists("out")


def test_a_tokenizer_that_is_cut_short_is_not_copied():
    lay(model(), {"tokenizer.json": b'{"model": {"vocab": {"a": 0, "b'})
    with pytest.raises(ptfile.Error, match="empty or cut short"):
        ptfile.convert("m", "out/")


def test_a_diffusers_part_gets_the_name_that_its_loader_reads():
    os.remove(Path(pipeline(), "unet/diffusion_pytorch_model.bin"))
    ptfile.convert(lay("p", {"unet/model.safetensors": WEIGHTS}), "out/")
    assert set(held("out/unet")) == {"config.json", DIFFUSION}


def test_config_sets_a_key_of_a_part_without_weights():
    ptfile.convert(pipeline(), "out/", config="scheduler/beta_end=0.02")
    assert json.loads(held("out")["scheduler/scheduler_config.json"]) == {"beta_end": 0.02}
    assert config_of("out/unet") == config_of("p/unet")


def test_one_part_does_not_replace_a_whole_pipeline():
    before = held(pipeline("out"))
    with pytest.raises(ptfile.UsageError, match="give the subfolder"):
        ptfile.convert(pipeline() + "/unet", "out/", force=True)
    assert held("out") == before


def test_a_decimal_comma_does_not_turn_a_number_into_text():
    with pytest.raises(ptfile.UsageError, match="is no number"):
        ptfile.convert(model(), "out/", config="layers=0,001")
