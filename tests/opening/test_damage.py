import gzip
import pickle
import random
import re
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import ptfile
from tests.oracle import saved
from tests.support import FIXTURES, STATE, flipped, members, quiet, signature, written, zipped

TENSORS = {name: torch.from_numpy(array) for name, array in STATE.items()}
SWAPPED = members(written({name: array.byteswap() for name, array in STATE.items()}))
BIG_ENDIAN = SWAPPED | {"archive/byteorder": b"big"}
GOOD = {
    "zip": saved(TENSORS),
    "deflated": zipped(members(saved(TENSORS)), zipfile.ZIP_DEFLATED),
    "big-endian": zipped(BIG_ENDIAN),
    "wrapped": zipped({"w.pt": saved(TENSORS, "legacy")}),
    "legacy": saved(TENSORS, "legacy"),
    "tar": written(STATE, "tar"),
    "safetensors": written(STATE, "safetensors"),
    "npz": written(STATE, "npz"),
    "gzip": gzip.compress(saved(TENSORS), mtime=0),
    "pickle": pickle.dumps(STATE, 4),
}
CHECKSUMMED = ("zip", "deflated", "big-endian", "wrapped", "gzip")


def salvaged(data, **options):
    with quiet():
        report = ptfile.convert(data, "out.safetensors", salvage=True, force=True, **options)
    found = ptfile.load("out.safetensors")
    assert signature(found) == signature({name: STATE[name] for name in found})
    return list(found), report


@pytest.mark.parametrize("kind", GOOD)
def test_a_file_cut_at_any_byte_is_truncated_or_right(kind):
    data = GOOD[kind]
    for length in range(1, len(data)):
        try:
            assert signature(ptfile.load(data[:length])) == signature(STATE), length
        except ptfile.TruncatedError as error:
            has, needs = map(
                int, re.search(r"has (\d+) bytes and needs at least (\d+)", str(error)).groups()
            )
            assert has == length < needs <= len(data), length


@pytest.mark.parametrize("kind", GOOD)
def test_a_flipped_bit_raises_only_our_errors_and_never_fools_a_checksum(kind):
    data, chance = GOOD[kind], random.Random(0)
    for at in range(len(data)):
        damaged = flipped(data, at, chance.randrange(8))
        with quiet():
            try:
                found = signature(ptfile.load(damaged))
            except ptfile.Error:
                continue
        assert kind not in CHECKSUMMED or found == signature(STATE), at


def zt():
    """Version 2, whose manifest has a digest too."""
    with pytest.importorskip("ztensor").Writer("a.zt") as file:
        file.add("w", shape=[4, 6], data=STATE["stem.weight"].tobytes(), dtype="f32")
    return Path("a.zt").read_bytes()


@pytest.mark.parametrize("make", [zt, (FIXTURES / "formats" / "keras.keras").read_bytes])
def test_a_flipped_bit_never_fools_the_checksum_of_a_foreign_format(make):
    data, chance = make(), random.Random(0)
    wanted, filled = signature(ptfile.load(data)), [at for at, byte in enumerate(data) if byte]
    values = [data.index(content) for *_, content in wanted]
    for at in values + chance.sample(filled, min(len(filled), 250)):
        with quiet(), suppress(ptfile.Error):
            assert signature(ptfile.load(flipped(data, at, chance.randrange(8)))) == wanted, at


def test_a_truncated_zip_knows_about_how_much_is_missing():
    with pytest.raises(ptfile.TruncatedError, match=r"needs at least 400\d\d\d;"):
        ptfile.open(saved(torch.zeros(100_000))[:5000])


def test_verify_names_every_damaged_tensor_and_its_ties():
    data = written(STATE | {"tied": STATE["head.weight"]})
    report = ptfile.verify(flipped(flipped(data, STATE["head.weight"]), STATE["stem.weight"]))
    found = [(problem.kind, problem.tensors) for problem in report.problems]
    assert found == [
        ("ChecksumError", ("stem.weight",)),
        ("ChecksumError", ("head.weight", "tied")),
    ]
    assert not report.ok


@pytest.mark.parametrize("kind", GOOD)
def test_verify_says_whether_there_were_checksums(kind):
    report = ptfile.verify(GOOD[kind])
    assert (report.ok, report.tensors) == (True, 3)
    assert report.checksums is (kind in (*CHECKSUMMED, "npz"))
    assert any("no checksums" in note for note in report.notes) is not report.checksums
    assert not ptfile.verify(GOOD[kind][: len(GOOD[kind]) // 2]).ok


def test_verify_checks_unnamed_tensors_other_records_and_every_member():
    weight = torch.ones(2)
    weight.mask = torch.arange(50.0)
    assert ptfile.verify(flipped(saved({"w": weight}), weight.mask.numpy())).problems[
        0
    ].tensors == ("w.mask",)
    extra = np.arange(9)
    assert (
        "notes"
        in ptfile.verify(
            flipped(zipped(members(written()) | {"archive/notes": extra.tobytes()}), extra)
        )
        .problems[0]
        .message
    )
    two = zipped({"a.pt": written(), "b.pt": flipped(written(), STATE["norm.steps"])})
    assert ptfile.verify(two).problems[0].tensors == ("b.pt.norm.steps",)
    assert ptfile.verify(b"Not Found").problems[0].kind == "NotACheckpointError"


@pytest.mark.parametrize("kind", ["zip", "legacy", "tar", "safetensors", "big-endian", "wrapped"])
def test_salvage_takes_exactly_the_tensors_that_are_whole(kind):
    data = GOOD[kind]
    stored = {n: (a.byteswap() if kind == "big-endian" else a).tobytes() for n, a in STATE.items()}
    ends = {name: data.index(raw) + len(raw) for name, raw in stored.items()}
    if kind == "big-endian":  # its byte order comes before its storages
        assert data.index(b"big") < min(ends.values())
    for length in range(min(ends.values()), min(max(ends.values()) + 30, len(data)), 3):
        names, report = salvaged(data[:length])
        assert names == [name for name in STATE if ends[name] <= length], length
        assert list(report.lost) == [name for name in STATE if name not in names]
        assert report.ok is (len(names) == 3)


def test_salvage_steps_over_damage_and_fills_nothing_with_zeros():
    data = GOOD["zip"]
    assert salvaged(flipped(data, STATE["norm.steps"]))[0] == ["stem.weight", "head.weight"]
    assert salvaged(flipped(data, data.rindex(b"PK\1\2")))[0] == list(STATE)
    unfinished = data[: data.index(STATE["head.weight"].tobytes()) + 4].ljust(len(data), b"\0")
    assert salvaged(unfinished)[1].lost == ("head.weight",)
    assert salvaged(GOOD["gzip"][:-9])[0] == list(STATE)


def test_salvage_trusts_nothing_under_a_wrapper_whose_checksum_fails():
    data = gzip.compress(GOOD["legacy"], compresslevel=0)
    with pytest.raises(ptfile.ChecksumError):
        salvaged(flipped(data, STATE["stem.weight"]))
