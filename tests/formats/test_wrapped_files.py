import bz2
import gzip
import io
import lzma
import os
import pickle
import tarfile
import zipfile
import zlib

import dill
import joblib
import lz4.frame
import numpy as np
import pytest
import torch
import zstandard

import ptfile
from tests.oracle import Net, assert_same, saved
from tests.support import FORMATS, STATE, flipped, members, put, signature, written, zipped

OTHER = {"ema": np.ones(3)}
RECORDS = {name.removeprefix("archive/"): data for name, data in members(written()).items()}


def tarred(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def under(folder):
    return {folder + name: data for name, data in RECORDS.items()}


WRAPPERS = {
    "gzip": gzip.compress,
    "gzip in pieces": lambda data: gzip.compress(data[:99]) + gzip.compress(data[99:]),
    "zlib": zlib.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": zstandard.compress,
    "lz4": lz4.frame.compress,
    "zip": lambda data: zipped({"README": b"hello", "d/w.pth": data, "__MACOSX/d/._w.pth": b"x"}),
    "deflated zip": lambda data: zipped(
        {"w.bin": data, "a.pkl": pickle.dumps([1])}, zipfile.ZIP_DEFLATED
    ),
    "tar": lambda data: tarred({"./config.yaml": b"a: 1", "./weights.ckpt": data}),
    "tar.gz": lambda data: gzip.compress(tarred({"w": bz2.compress(data)})),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_file_opens_like_the_clean_one(wrapper, format):
    path = put("wrong.txt", WRAPPERS[wrapper](written(STATE, format)))
    assert signature(ptfile.load(path)) == signature(STATE)
    assert ptfile.open(path).format == format


@pytest.mark.parametrize("wrapper", ["gzip", "zstd", "deflated zip"])
def test_a_wrapped_file_too_large_for_memory_is_spooled(wrapper):
    tree = {"w": np.arange(1_000_000) // 999}
    assert signature(ptfile.load(WRAPPERS[wrapper](written(tree)))) == signature(tree)


@pytest.mark.parametrize(
    "data",
    [
        zipped(RECORDS),
        zipped(under("dl/x/") | {"dl/": b"", "notes.txt": b"hi", "dl/x/metadata.pkl": b"N."}),
        zipped(
            {"__MACOSX/m/._data.pkl": b"junk"} | dict(sorted(under("m/").items(), reverse=True))
        ),
        zipped({name.replace("/", "\\"): data for name, data in under("m/").items()}),
        zipped({"m/data.pkl": written()}),
        written() + b"\0" * 300_000,
        written() + b"PK\5\6 trailing",
        zipped([(zipfile.ZipInfo(""), b"a record without a name"), *under("m/").items()]),
        tarred(under("m/")),
    ],
    ids=range(9),
)
def test_a_rezipped_checkpoint_opens(data):
    assert signature(ptfile.load(data)) == signature(STATE)


def test_an_unzipped_checkpoint_opens_from_three_places():
    for name, data in under("outer/inner/").items():
        put(name, data)
    for source in ("outer", "outer/inner", "outer/inner/data.pkl"):
        assert signature(ptfile.load(source)) == signature(STATE)


@pytest.mark.parametrize("wrap", [zipped, tarred])
def test_several_members_must_be_chosen_among(wrap):
    data = wrap({"d/policy.pth": written(), "d/ema.pkl": pickle.dumps(OTHER)})
    for member, words in ((None, "member="), ("nope", "no member")):
        with pytest.raises(ptfile.UsageError, match=words) as caught:
            ptfile.load(data, member=member)
        assert "'d/ema.pkl', 'd/policy.pth'" in str(caught.value)
    assert list(ptfile.load(data, member="d/ema.pkl")) == ["ema"]
    assert list(ptfile.load(data, member="policy.pth")) == list(STATE)


@pytest.mark.parametrize(
    "formats", [("zip", "zip"), ("legacy", "legacy"), ("zip", "legacy"), ("legacy", "zip")]
)
def test_saves_one_after_another_are_never_cut_down_to_one(formats):
    data = written(STATE, formats[0]) + written(OTHER, formats[1]) + pickle.dumps({"step": 1})
    for source in (data, data[:-200]):
        with pytest.raises(ptfile.UsageError, match="member"):
            ptfile.load(source)
    assert [list(ptfile.load(data, member=i)) for i in (0, "1", 2)] == [
        list(STATE),
        ["ema"],
        ["step"],
    ]


@pytest.mark.parametrize("suffixes", [("partaa", "partab", "partac"), ("001", "002", "003")])
def test_parts_join_in_any_order_and_a_gap_is_named(suffixes):
    data = written(STATE, "legacy")
    size = len(data) // 3 + 1
    parts = [put(f"m.pt.{suffix}", data[i * size :][:size]) for i, suffix in enumerate(suffixes)]
    assert signature(ptfile.load(parts[::-1])) == signature(STATE)
    with pytest.raises(ptfile.CorruptError, match=f"{suffixes[1]}' is missing"):
        ptfile.load(parts[::2])


def test_a_stream_that_cannot_seek():
    reading, writing = os.pipe()
    os.write(writing, written())
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert signature(ptfile.load(pipe)) == signature(STATE)


@pytest.mark.parametrize("dumps", [pickle.dumps, dill.dumps, lambda tree: pickle.dumps(tree, 0)])
def test_a_plain_pickle_of_a_module(dumps):
    net = Net()
    with ptfile.open(dumps(net)) as checkpoint:
        assert checkpoint.format == "pickle"
        assert_same(checkpoint, net.state_dict())


@pytest.mark.parametrize("compress", [0, 3, ("xz", 1), ("lzma", 1)])
def test_joblib_arrays_lie_between_the_opcodes(compress):
    arrays = STATE | {
        "f": np.asfortranarray(STATE["stem.weight"]),
        "none": np.zeros((0, 2)),
        "t": torch.ones(2),
    }
    joblib.dump(
        arrays | {"names": np.array(["a", None], object), "u": np.array(["b"])}, "j", compress
    )
    found = ptfile.load("j")
    assert_same(ptfile.flatten(found), arrays)
    assert (found["names"].tolist(), found["u"].tolist()) == (["a", None], ["b"])


def test_a_checkpoint_kept_as_bytes_is_pointed_out():
    with pytest.warns(ptfile.FileWarning, match=r"'net\.module_'.*ptfile\.load"):
        outer = ptfile.load(saved({"net": {"module_": written()}}))
    assert signature(ptfile.load(outer["net"]["module_"])) == signature(STATE)


def test_burns_dialect_of_the_tar():
    storages = (
        b"\x80\2K\1.\x80\2(U\x010U\3cpuctorch\nFloatStorage\nt.\2\0\0\0\0\0\0\0"
        + np.array([1, 2], "f4").tobytes()
    )
    tensor = b"ctorch._utils\n_rebuild_tensor_v2\n((U\7storagectorch\nFloatStorage\nU\x010U\3cpuK\2tK\0K\2\x85K\1\x85\x89NtR"
    tree = b"\x80\2ccollections\nOrderedDict\n]U\1w" + tensor + b"\x86a\x85R."
    assert ptfile.load(tarred({"pickle": tree, "storages": storages}))["w"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (
            b"version https://git-lfs.github.com/spec/v1\r\noid sha256:ab\r\nsize 440473133\r\n",
            "440473133.*git lfs pull",
        ),
        (b"\n<!DOCTYPE html><title>Quota &amp; more</title>", "HTML.*Quota & more"),
        (b"<?xml version='1.0'?><Error><Code>AccessDenied</Code></Error>", "XML.*AccessDenied"),
        (b'\xef\xbb\xbf{"error": {"message": "Invalid token"}}', "JSON.*Invalid token"),
        (b"Entry not found", "Entry not found"),
        (b"could not\x1b[31m connect\nto host\n", r"could not\\x1b"),
        (b"", "empty"),
        (bytes(5000), "5000 bytes are zero"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (b"4\n1\n3\nV 1", "Lua Torch file in text mode"),
        (zipped({"a.txt": b"hello"}), "no checkpoint in this archive.*a.txt"),
        (gzip.compress(b"Not Found"), "Not Found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_checkpoint_gets_a_diagnosis(data, words):
    with pytest.raises(ptfile.NotACheckpointError, match=words):
        ptfile.load(put("model.pt", data))


def test_a_lone_data_pkl_says_what_is_missing():
    with pytest.raises(ptfile.CorruptError, match="data/"):
        ptfile.load(put("data.pkl", RECORDS["data.pkl"]))


@pytest.mark.parametrize("read", [ptfile.open, ptfile.load])
def test_a_missing_or_short_storage_is_named_by_its_tensor(read):
    without = {name: data for name, data in RECORDS.items() if name != "data/2"}
    for records, words in (
        (without, "missing"),
        (RECORDS | {"data/2": b"abc"}, "3 bytes and needs 20"),
    ):
        with pytest.raises(ptfile.CorruptError, match=rf"'head\.weight'.*{words}"):
            read(zipped(records))


@pytest.mark.parametrize("twin", ["a/data.pkl", "a/DATA.PKL"])
def test_two_different_records_of_one_name_are_damage(twin):
    with pytest.raises(ptfile.CorruptError, match="two different records"):
        ptfile.load(zipped([*under("a/").items(), (twin, b"\x80\2N.")]))


def test_a_wrappers_checksum_guards_a_format_that_has_none():
    data = zipped({"w.pt": written(STATE, "legacy")})
    with pytest.raises(ptfile.ChecksumError):
        ptfile.load(flipped(data, STATE["stem.weight"]))


def test_a_cut_file_does_not_pass_for_the_zip_inside_one_of_its_tensors():
    inner = written(OTHER)
    data = saved({"blob": torch.frombuffer(bytearray(inner), dtype=torch.uint8)})
    assert list(ptfile.load(data)) == ["blob"]
    with pytest.raises(ptfile.TruncatedError):
        ptfile.load(data[: data.index(inner) + len(inner)])


@pytest.mark.parametrize(
    ("first", "between", "second"),
    [
        (pickle.dumps(STATE, 0), b"", pickle.dumps(OTHER, 0)),
        (written(), bytes(512), gzip.compress(written(OTHER))),
        (gzip.compress(written()), b"\n", written(OTHER)),
        (lzma.compress(written()), bytes(4), lzma.compress(written(OTHER))),
        (tarred({"a.pt": written()}), b"", tarred({"a.pt": written(OTHER)})),
    ],
    ids=range(5),
)
def test_a_second_save_is_found_behind_padding_or_in_another_wrapper(first, between, second):
    with pytest.raises(ptfile.UsageError, match="member"):
        ptfile.load(first + between + second)
    assert list(ptfile.load(first + between + second, member=1)) == ["ema"]


def test_things_that_only_look_like_a_second_checkpoint():
    labelled = zipped({"m.pt": written(), "labels.txt": b"cat\ndog\npig\n"})
    skippable = b"\x50\x2a\x4d\x18\4\0\0\0abcd" + zstandard.compress(written())
    for data in (labelled, skippable):
        assert signature(ptfile.load(data)) == signature(STATE)
        assert ptfile.verify(data).ok


def test_parts_are_ordered_by_a_number_anywhere_in_their_names():
    data = written(STATE, "safetensors")
    size = len(data) // 12 + 1
    parts = [put(f"m.part{i + 1}.bin", data[i * size :][:size]) for i in range(12)]
    assert signature(ptfile.load(sorted(parts))) == signature(STATE)
