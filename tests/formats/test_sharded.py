import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard

import ptfile
from ptfile.formats.containers import compressed
from ptfile.tensors import streaming
from tests.formats import ranks
from tests.oracle import assert_same, bits
from tests.support import FIXTURES, STATE, flipped, members, put, python, signature, written, zipped

WHOLE = ranks.whole_tensors()
TRAINER = {"step": 7, "groups": [{"lr": 0.5}, {"lr": 0.25}]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, ranks.__file__, folder], check=True, timeout=300)
    return folder


def in_order(tensors):
    return {name: tensors[name] for name in WHOLE}


@pytest.mark.parametrize("name", ["dcp", "dcp_zstd", "dcp_safetensors", "dcp_by_rank"])
def test_a_distributed_checkpoint_is_assembled(run, name):
    tree = ptfile.load(run / name)
    assert_same(in_order(tree["model"]), WHOLE)
    assert tree["trainer"] == TRAINER
    assert ptfile.verify(run / name).ok
    ptfile.convert(run / name, "model.safetensors", key="model", transpose="grid")
    assert_same(in_order(ptfile.load("model.safetensors")), WHOLE | {"grid": WHOLE["grid"].t()})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_chunk_that_compresses_well_is_inflated_once_on_any_number_of_threads(monkeypatch):
    tensor = (torch.arange(1024) % 7).float().expand(1024, 1024).contiguous()
    writer = dcp.FileSystemWriter("dcp", _extensions=[ZStandard()])
    dcp.save({"w": tensor}, storage_writer=writer, no_dist=True)
    monkeypatch.setattr(streaming, "BLOCK", 64 << 10)
    inflated, read = [], compressed.read
    monkeypatch.setattr(compressed, "read", lambda *given: inflated.append(1) or read(*given))
    ptfile.convert("dcp", "model.safetensors", threads=4)
    assert len(inflated) == 1
    assert bits(ptfile.load("model.safetensors")["w"]) == bits(tensor)


def test_a_slice_opens_only_the_chunks_that_it_touches(run):
    with ptfile.open(run / "dcp", key="model") as checkpoint:
        tensor = pickle.loads(pickle.dumps(checkpoint["uneven"]))
        assert bits(tensor[3:5, ::2]) == bits(WHOLE["uneven"][3:5, ::2])
        assert [chunk.tensor._opened is not None for chunk in tensor.shards] == [False, True, False]
        assert bits(checkpoint["grid"][::-2, 2:6]) == bits(WHOLE["grid"].numpy()[::-2, 2:6])


def test_a_distributed_checkpoint_is_found_in_a_folder_or_an_archive(run):
    shutil.copytree(run / "dcp", "nemo/weights")
    put("nemo/context/model.yaml", b"a: 1")
    for source in ("nemo", "nemo/weights/.metadata", shutil.make_archive("m", "tar", "nemo")):
        assert_same(in_order(ptfile.load(source, key="model")), WHOLE)


def test_a_missing_or_damaged_chunk_is_named(run):
    shutil.copytree(run / "dcp", "dcp")
    path = Path("dcp/__1_0.distcp")
    path.write_bytes(flipped(path.read_bytes(), WHOLE["uneven"][3].numpy()))
    assert [problem.tensors for problem in ptfile.verify("dcp").problems] == [("model.uneven",)]
    with pytest.raises(ptfile.ChecksumError, match=r"model\.uneven"):
        ptfile.load("dcp")
    path.unlink()
    with pytest.raises(ptfile.CorruptError, match=r"__1_0\.distcp"):
        ptfile.open("dcp")
    assert "model.uneven" in ptfile.convert("dcp", "rest.pt", salvage=True).lost


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_rank_file_that_is_cut_short_or_missing_is_one_problem():
    dcp.save({name: torch.ones(10_000) for name in "abc"}, checkpoint_id="m", no_dist=True)
    os.truncate("m/__0_0.distcp", 60_000)
    assert [problem.tensors for problem in ptfile.verify("m").problems] == [("b", "c")]
    os.remove("m/__0_0.distcp")
    assert [problem.tensors for problem in ptfile.verify("m").problems] == [("a", "b", "c")]


def test_the_files_of_all_ranks_join_in_any_order(run):
    tree = ptfile.load([run / f"rank_{rank}.pt" for rank in (2, 0, 3, 1)])
    assert_same(tree["model"], WHOLE)
    assert tree["trainer"] == TRAINER


def test_a_ranks_part_is_never_passed_off_as_the_whole(run):
    for source in (run / "rank_1.pt", [run / f"rank_{rank}.pt" for rank in range(2)]):
        with pytest.raises(ptfile.UnsupportedError, match=r"model\.uneven.*shard"):
            ptfile.load(source)
        with pytest.raises(ptfile.UnsupportedError, match="shard"):
            ptfile.convert(source, "out.pt")
    tensor = ptfile.open(run / "rank_1.pt")["model.uneven"]
    ((offsets, local),) = tensor.shards
    assert (tensor.shape, offsets, bits(local)) == ((9, 5), (3, 0), bits(WHOLE["uneven"][3:6]))
    with pytest.raises(ptfile.UnsupportedError, match="shard"):
        tensor.numpy()
    with pytest.raises(ptfile.UnsupportedError, match="Partial"):
        ptfile.load([run / f"partial_{rank}.pt" for rank in range(4)])


def test_tensor_parallel_ranks_join_on_the_axes_given():
    q, o, norm = np.arange(36.0).reshape(12, 3), np.arange(24.0).reshape(2, 12), np.ones(3)
    files = [
        put(
            f"consolidated.{i}.pth",
            written({"q": q[i : i + 1], "o": o[:, i : i + 1], "norm": norm}),
        )
        for i in range(12)
    ]
    ptfile.convert(sorted(files), "whole.pt", concat=["q:0", "o:-1"])
    assert signature(ptfile.load("whole.pt")) == signature({"q": q, "o": o, "norm": norm})
    for call in (
        lambda: ptfile.convert(files, "out.pt", concat="q:0"),
        lambda: ptfile.open(files, key="o"),
    ):
        with pytest.raises(ptfile.UsageError, match=r"repeated.*concat="):
            call()
    with pytest.raises(ptfile.UsageError, match="matches nothing"):
        ptfile.convert(files, "out.pt", concat="typo:0")


@pytest.fixture
def index():
    report = ptfile.convert(written(), "hub", max_shard_size=40, format="zip")
    put("hub/training_args.bin", written({"lr": 1}))
    return Path(report.outputs[-1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hub_folder_or_index_opens_however_the_index_was_saved(index, encoding):
    index.write_bytes(index.read_text().replace("\n", "\r\n").encode(encoding))
    archive = zipped({f"m/{p.name}": p.read_bytes() for p in Path("hub").glob("pytorch*")})
    for source in ("hub", index, archive):
        assert signature(ptfile.load(source)) == signature(STATE)


def test_the_links_of_the_hub_cache_are_followed(index):
    os.makedirs("snapshot")
    for path in Path("hub").iterdir():
        os.symlink(f"../hub/{path.name}", f"snapshot/{path.name}")
    assert signature(ptfile.load("snapshot")) == signature(STATE)


@pytest.mark.parametrize(
    "shard",
    ["../outside.pt", "a/../../outside.pt", "..\\outside.pt", "C:outside.pt", "/outside.pt"],
)
def test_an_index_cannot_point_outside_its_folder(index, shard):
    put("outside.pt", written())
    index.write_text(json.dumps({"weight_map": {"stem.weight": shard}}))
    with pytest.raises(ptfile.CorruptError, match="outside the folder"):
        ptfile.open("hub")


def test_a_missing_or_mistaken_shard_is_named(index):
    shard = Path("hub/pytorch_model-00002-of-00003.bin")
    shard.write_bytes(b"version https://git-lfs.github.com/spec/v1\nsize 5\n")
    with pytest.raises(ptfile.NotACheckpointError, match=f"{shard.name}.*git lfs pull"):
        ptfile.open("hub")
    shard.unlink()
    with pytest.raises(ptfile.CorruptError, match=shard.name):
        ptfile.open("hub")
    assert not ptfile.verify("hub").ok
    assert ptfile.convert("hub", "rest.pt", salvage=True).lost == ("norm.steps",)


@pytest.mark.skipif(os.name == "nt", reason="lowers the limit on descriptors")
def test_a_thousand_shards_need_few_descriptors():
    code = """import resource, numpy as np, ptfile
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
ptfile.save({str(i): np.full(2, i) for i in range(1000)}, "one.pt")
ptfile.convert("one.pt", "hub", max_shard_size=16)
print([sum(a[0] for a in ptfile.load("hub", mmap=m).values()).item() for m in (False, True)], ptfile.verify("hub").ok)"""
    assert python(code) == "[499500, 499500] True\n"


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts the descriptors")
@pytest.mark.parametrize(("limit", "spare"), [(256, 0), (1024, 384), (1 << 20, 512)])
def test_checkpoints_share_the_descriptors_that_the_process_can_spare(limit, spare):
    ptfile.save({str(i): torch.ones(2) for i in range(299)}, "hub/", max_shard_size=8)
    code = f"""
import os, ptfile
os.sysconf = lambda name: {limit}
checkpoints = [ptfile.open("hub") for _ in range(4)]
print(len(os.listdir("/proc/self/fd")))
"""
    assert spare + 48 < int(python(code)) < spare + 4 * 48 + 10


def test_deepspeed_slices_missing_ranks_and_placeholders():
    step = shutil.copytree(FIXTURES / "deepspeed" / "zero3" / "global_step2", "step")
    with ptfile.open(step) as checkpoint:
        weight = checkpoint["fc.weight"]
        assert bits(weight[3:11:2, 1:]) == bits(weight.numpy()[3:11:2, 1:])
    with pytest.warns(ptfile.FileWarning, match="placeholders"):
        ptfile.open("step/zero_pp_rank_0_mp_rank_00_model_states.pt")
    os.remove("step/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt")
    with pytest.raises(ptfile.CorruptError, match="bf16_zero_pp_rank_1_mp_rank_00_optim"):
        ptfile.open(step)


def test_stage_1_keeps_frozen_parameters_and_needs_no_stage_field():
    flat, frozen = torch.arange(8.0), torch.ones(2).bfloat16()
    model = {
        "module": {"w": flat[:6].half(), "frozen": frozen},
        "buffer_names": [],
        "param_shapes": [{"w": torch.Size([2, 3])}],
        "shared_params": {},
    }
    os.mkdir("step")
    torch.save(model, "step/mp_rank_00_model_states.pt")
    for rank, part in enumerate(flat.chunk(2)):
        state = {"partition_count": [2], "single_partition_of_fp32_groups": [part.clone()]}
        torch.save(
            {"optimizer_state_dict": state}, f"step/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        )
    assert_same(ptfile.load("step"), {"frozen": frozen, "w": flat[:6].view(2, 3)})


def test_a_file_that_is_missing_from_a_numbered_set_is_named(index, run):
    index.unlink()
    shards = sorted(Path("hub").glob("pytorch_model-*"))
    assert signature(ptfile.load(shards)) == signature(STATE)
    shards.pop().unlink()
    for source in (shards, "hub"):
        with pytest.raises(ptfile.CorruptError, match="00003-of-00003"):
            ptfile.load(source)
    with pytest.raises(ptfile.CorruptError, match=r"r\.01\.pt"):
        ptfile.convert([put(f"r.0{i}.pt", written()) for i in (0, 2)], "out.pt", concat="*:0")
    for name, lost in (("dcp", ".metadata"), ("dcp_by_rank", "__1.metadata")):
        os.remove(f"{shutil.copytree(run / name, name)}/{lost}")
        with pytest.raises(ptfile.CorruptError, match=lost):
            ptfile.open(name)


def test_files_that_are_not_of_one_checkpoint_do_not_join(run):
    data = (run / "rank_0.pt").read_bytes()
    other_step = zipped(
        members(data) | {"rank_0/data/0": bytes(len(members(data)["rank_0/data/0"]))}
    )
    with pytest.raises(ptfile.UsageError, match="different values for one shard"):
        ptfile.open([data, other_step])
    with pytest.raises(ptfile.UsageError, match="differently built"):
        ptfile.open([written({"opt": None}), written({"opt": STATE})])
