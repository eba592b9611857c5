"""Each fast path against the general one."""

import collections
import io
import json
import pickletools
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import ptfile
from ptfile.formats.sharded import frames, hub
from ptfile.formats.torch.archive import TorchArchive
from ptfile.rebuild import dialect, shortcut
from ptfile.sources import reader
from ptfile.tensors import memory
from ptfile.trees import names
from tests.oracle import saved
from tests.ranks import save_as_ranks
from tests.support import flipped, members, signature, zipped


def varied_tensors():
    torch.manual_seed(0)
    flat, tree = torch.randn(400), collections.OrderedDict()
    for i in range(20):
        tree[f"é{i}.weight"] = torch.randn(2, 3)
        tree[f"{i}.t"] = torch.randn(300, 2).half().t()
        tree[f"{i}.deep"] = torch.zeros(1, 2, 1, 2, 1, dtype=torch.int16)
        tree[f"{i}.slice"] = flat[i * 17 : i * 17 + 5]
        tree[f"{i}.grad"] = torch.randn(2, requires_grad=True)
        tree[i] = torch.nn.Parameter(torch.randn(2))
        tree[f"{i}.again"] = [tree[f"{i}.t"], f"é{i}.weight", torch.tensor(1.0)]
    return tree


def described(data):
    def describe(t):
        return (
            t.dtype,
            t.shape,
            t.strides,
            t.offset,
            t.device,
            t.requires_grad,
            t._form,
            t.storage.key,
        )

    try:
        with ptfile.open(data) as checkpoint:
            found = [(n, describe(t), t.numpy().tobytes()) for n, t in checkpoint.items()]
            return repr(checkpoint.tree), repr(found), len(set(map(id, checkpoint.values())))
    except (ptfile.Error, ptfile.FileWarning) as error:
        return type(error)


@pytest.fixture
def both_ways(monkeypatch):
    def compare(data):
        fast = described(data)
        with monkeypatch.context() as patch:
            patch.setattr(dialect.TorchDialect, "shortcut_for", "")
            assert fast == described(data)
        return fast

    return compare


@pytest.mark.parametrize("container", ["zip", "legacy"])
def test_whole_tensor_runs_give_the_general_tree(container, both_ways, monkeypatch):
    passed_over = []
    real = shortcut.read_tensors

    def read_tensors(*args):
        pos = real(*args)
        passed_over.append(pos - args[-1])
        return pos

    monkeypatch.setattr(shortcut, "read_tensors", read_tensors)
    assert isinstance(both_ways(saved(varied_tensors(), container)), tuple)
    assert sum(passed_over) > 50 * 80  # a run has about 80 bytes


def test_whole_tensor_runs_agree_on_damaged_pickles_too(both_ways):
    records = members(saved({f"w{i}": torch.zeros(2, 3) + i for i in range(50)}))
    good, chance = records["archive/data.pkl"], random.Random(0)
    for at in range(len(good) - 1100, len(good) - 700):
        both_ways(zipped(records | {"archive/data.pkl": flipped(good, at, chance.randrange(8))}))


def test_a_reference_into_a_run_is_honoured(both_ways):
    records = members(saved([torch.zeros(2) for _ in range(70)]))
    good = records["archive/data.pkl"]
    puts = [index for op, index, _ in pickletools.genops(good) if op.name == "LONG_BINPUT"]
    for index in puts[-140:-126]:
        edited = good[:-1] + b"j" + index.to_bytes(4, "little") + b"\x86."
        assert isinstance(both_ways(zipped(records | {"archive/data.pkl": edited})), tuple)


@pytest.mark.parametrize("container", ["zip", "legacy"])
def test_reading_neighbours_together_gives_what_single_reads_give(container, monkeypatch):
    data = saved(varied_tensors(), container)
    together = signature(ptfile.load(data))
    monkeypatch.setattr(reader, "SMALL_RECORD", -1)
    monkeypatch.setattr(reader, "LOCAL_PIECE", 64)
    assert signature(ptfile.load(data, threads=3)) == together
    monkeypatch.setattr(memory.Loader, "_fills", lambda *args: False)
    assert signature(ptfile.load(data)) == together == signature(ptfile.open(data).tree)


def test_storages_in_the_directorys_order_are_those_that_a_look_up_finds(monkeypatch):
    records = list(members(saved(varied_tensors())).items())
    shuffled = records[:50] + random.Random(0).sample(records[50:], len(records) - 50)
    in_order = [
        described(zipped(found)) for found in (records, shuffled, records[:60] + records[61:])
    ]
    monkeypatch.setattr(TorchArchive, "records_from", lambda *args: iter(()))
    assert in_order == [described(zipped(records))] * 2 + [ptfile.CorruptError]


def read_chunks(folder, **options):
    """The values of each tensor in turn, or its error."""
    found = []
    with ptfile.open(folder, **options) as checkpoint:
        for tensor in checkpoint.values():
            try:
                found.append(tensor.numpy().tobytes())
            except ptfile.Error as error:
                found.append((type(error), str(error)))
    return found


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("verify", [True, False])
def test_chunks_that_are_opened_by_their_frame_are_those_read_in_full(
    verify, tmp_path, monkeypatch
):
    torch.manual_seed(0)
    tree = {name: torch.randn(3, 4) for name in "abc"}
    tree |= {"d": torch.randn(4, 3).t(), "e": torch.randn(4, 3).t(), "f": torch.ones(3, 4).int()}
    dcp.save(tree, checkpoint_id=tmp_path, no_dist=True)
    framed, open_by_frame = [], frames.Frame.open

    def noting(frame, chunk):
        framed.append(tensor := open_by_frame(frame, chunk))
        return tensor

    monkeypatch.setattr(frames.Frame, "open", noting)
    assert read_chunks(tmp_path, verify=verify) == [t.numpy().tobytes() for t in tree.values()]
    assert [tensor is not None for tensor in framed] == [True, True, False, True]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_frame_hides_no_damage_in_its_own_chunk_or_a_later_one(tmp_path, monkeypatch):
    torch.manual_seed(0)
    dcp.save({name: torch.randn(3, 4) for name in "ab"}, checkpoint_id=tmp_path, no_dist=True)
    path = tmp_path / "__0_0.distcp"
    data, errors = path.read_bytes(), 0
    for at in range(0, len(data), 23):
        path.write_bytes(flipped(data, at, at % 8))
        quick = read_chunks(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(frames, "LARGEST_FRAME", 0)
            assert quick == read_chunks(tmp_path), at
        errors += any(type(each) is tuple for each in quick)
    assert errors > 25


def consolidate(folder):
    """The bytes of a conversion, or its error."""
    try:
        ptfile.convert(folder, output := io.BytesIO(), format="safetensors")
    except ptfile.Error as error:
        return type(error), str(error)
    return output.getvalue()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_small_chunks_of_many_ranks_are_read_in_one_call_each(
    axis, is_transposed, tmp_path, monkeypatch
):
    tree = {
        name: torch.randn(12, 12, generator=torch.manual_seed(0)) + n for n, name in enumerate("ab")
    }
    save_as_ranks({n: t.t() if is_transposed else t for n, t in tree.items()}, tmp_path, 6, axis)
    taken, take = [], frames.Frame.take_storage
    monkeypatch.setattr(
        frames.Frame, "take_storage", lambda *given: taken.append(1) or take(*given)
    )
    found = ptfile.load(consolidate(tmp_path))
    assert all(np.array_equal(found[n], t.t() if is_transposed else t) for n, t in tree.items())
    assert len(taken) == (0 if is_transposed else 11)


def test_reading_a_small_chunk_in_one_call_hides_no_damage(tmp_path, monkeypatch):
    save_as_ranks({"a": torch.arange(48.0).reshape(6, 8)}, tmp_path, 3, 0)
    path = tmp_path / "__1_0.distcp"
    data, errors = path.read_bytes(), 0
    for at in range(0, len(data), 23):
        path.write_bytes(flipped(data, at, at % 8))
        quick = consolidate(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(frames, "LARGEST_FRAME", 0)
            assert quick == consolidate(tmp_path), at
        errors += type(quick) is tuple
    assert errors > 12


@pytest.mark.parametrize("format", ["safetensors", "zip"])
def test_a_folders_index_is_parsed_once_and_gives_the_order(format, tmp_path, monkeypatch):
    tree = {f"w{i}": np.full(4, i, "f4") for i in range(12)}
    ptfile.save(tree, f"{tmp_path}/model/", format=format, max_shard_size=48)
    (index,) = (tmp_path / "model").glob("*.index.json")
    index.write_text(json.dumps(json.loads(index.read_text()), sort_keys=True))
    parsed, parse = [], hub.weight_map
    monkeypatch.setattr(hub, "weight_map", lambda *given: parsed.append(1) or parse(*given))
    quick = ptfile.load(tmp_path / "model")
    assert len(parsed) == 1 and list(quick) == sorted(tree)
    monkeypatch.setattr(hub, "_are_as_listed", lambda mapped, shards: False)
    assert signature(quick) == signature(ptfile.load(tmp_path / "model"))


def test_naming_a_state_dict_at_once_gives_the_same_names(monkeypatch):
    state = {f"w{i}": torch.zeros(1) for i in range(9)}
    data = saved({"a.w3": torch.ones(1), "a": state, "b": [state]})

    def named():
        with pytest.warns(ptfile.FileWarning, match="a.w3"):
            return list(ptfile.open(data).paths.items())

    fast = named()
    monkeypatch.setattr(names, "is_state_dict", lambda node: False)
    assert fast == named()
    assert ("a.w3#2", ("a", "w3")) in fast


def test_a_crc_is_combined_from_pieces_in_any_order(monkeypatch):
    monkeypatch.setattr(reader, "LOCAL_PIECE", 100)
    array = np.random.default_rng(0).random(2000)
    data = saved(torch.from_numpy(array))
    assert np.array_equal(ptfile.load(data, threads=4), array)
    for at in (0, 777, 1999):
        with pytest.raises(ptfile.ChecksumError):
            ptfile.load(flipped(data, array[at]), threads=4)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"shape": [2.0]}, "not an integer"),
        ({"data_offsets": [8, 12]}, "do not fit"),
        ({"dtype": "F16"}, "do not fit"),
    ],
)
def test_an_entry_that_only_resembles_the_one_before_it_is_checked(change, problem):
    first = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"a": first, "b": first | {"data_offsets": [8, 16]} | change}).encode()
    with pytest.raises(ptfile.CorruptError, match=problem):
        ptfile.load(len(header).to_bytes(8, "little") + header + bytes(16))
