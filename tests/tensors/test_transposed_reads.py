"""Tensors that are read against the grain: each byte is fetched at most twice."""

import gzip
import io
import os
import tempfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import ptfile
from ptfile.sources import compression
from ptfile.sources.files import FileSource
from ptfile.tensors import grains, spooling, streaming
from tests.support import CountingFile
from tests.webserver import WebServer

# The shape as it is stored, and the order in which its axes are wanted.
LAYOUTS = {
    "square": ((500, 520), (1, 0)),
    "tall": ((40_000, 7), (1, 0)),
    "wide": ((7, 40_000), (1, 0)),
    "long strips": ((60, 4099), (1, 0)),
    "channels last": ((2, 90, 100, 15), (0, 3, 1, 2)),
    "small images": ((300, 9, 10, 11), (0, 3, 1, 2)),
    "reversed": ((30, 1, 41, 200), (3, 2, 1, 0)),
    "outer axes": ((5, 3, 20_000), (1, 0, 2)),
}
EVERY_LAYOUT = pytest.mark.parametrize(("shape", "axes"), LAYOUTS.values(), ids=LAYOUTS)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(streaming, "BLOCK", 16 << 10)
    monkeypatch.setattr(streaming, "REMOTE_PIECE", 64 << 10)
    monkeypatch.setattr(streaming, "BLOCK_ACROSS", 96 << 10)
    monkeypatch.setattr(grains, "LONG_STRIP", 512)
    monkeypatch.setattr(compression, "PIECE", 8 << 10)


@pytest.fixture
def spools(monkeypatch):
    """The temporary files that have been made."""
    files, start = [], spooling.Spool.__init__

    def noting(self, *args):
        start(self, *args)
        files.append(self._file)

    monkeypatch.setattr(spooling.Spool, "__init__", noting)
    return files


@pytest.fixture
def local_reads(monkeypatch):
    """The lengths of the reads of m.pt."""
    lengths = []

    def count(method, lengths_of):
        read = getattr(FileSource, method)

        def counting(self, *args):
            if self.name.endswith("m.pt"):
                lengths.extend(lengths_of(*args))
            return read(self, *args)

        monkeypatch.setattr(FileSource, method, counting)

    count("_get", lambda _, length: [length])
    count("_fill", lambda _, view: [len(view)])
    count("read_many", lambda offsets, length: [length] * len(offsets))
    return lengths


def stored(tree, *, deflated=False):
    torch.save(tree, "m.pt")
    if deflated:
        with (
            zipfile.ZipFile(io.BytesIO(Path("m.pt").read_bytes())) as old,
            zipfile.ZipFile("m.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name))
    return CountingFile(Path("m.pt").read_bytes())


def converted(source, **options):
    ptfile.convert(source, "out.safetensors", **options)
    return load_file("out.safetensors")["w"]


def assert_read_once(count, path="m.pt"):
    assert 0.9 < count / os.path.getsize(path) < 1.2


@EVERY_LAYOUT
@pytest.mark.parametrize("deflated", [False, True])
def test_a_permuted_tensor_in_a_file_object_is_read_once(shape, axes, deflated):
    tensor = torch.randn(shape).permute(axes)
    file = stored({"w": tensor}, deflated=deflated)
    assert torch.equal(converted(file, threads=4), tensor)
    assert_read_once(file.count)


@EVERY_LAYOUT
@pytest.mark.parametrize("deflated", [False, True])
def test_transposing_and_casting_a_url_fetches_it_once(shape, axes, deflated):
    tensor = torch.randn(shape)
    stored({"w": tensor}, deflated=deflated)
    with WebServer(".") as server:
        ptfile.open(f"{server.url}/m.pt").close()
        opening = server.sent
        found = converted(f"{server.url}/m.pt", transpose={"w": axes}, dtype="bfloat16")
    assert torch.equal(found, tensor.permute(axes).bfloat16())
    assert server.sent - 2 * opening < 1.2 * os.path.getsize("m.pt")


@EVERY_LAYOUT
def test_a_local_file_is_read_at_most_twice_and_not_in_crumbs(shape, axes, local_reads):
    tensor = torch.randn(shape).permute(axes)
    stored({"w": tensor})
    assert torch.equal(converted("m.pt", threads=4), tensor)
    assert tensor.nbytes <= sum(local_reads) < 2.05 * tensor.nbytes
    assert len(local_reads) < tensor.nbytes / 512


def test_a_local_matrix_with_long_strips_needs_no_temporary_file(spools):
    tensor = torch.randn(60, 4099).t()
    stored({"w": tensor})
    assert torch.equal(converted("m.pt"), tensor)
    assert not spools


@EVERY_LAYOUT
def test_stats_and_diff_read_a_permuted_tensor_once(shape, axes):
    tensor = torch.randn(shape).permute(axes)
    changed = tensor.contiguous()
    changed.view(-1)[[5, -3]] += 1
    other, file = stored({"w": changed}), stored({"w": tensor})
    (row,) = ptfile.stats(file).tensors
    assert (row.max, row.mean) == (tensor.max(), pytest.approx(tensor.double().mean().item()))
    assert_read_once(file.count)
    file.count = 0
    (difference,) = ptfile.diff(file, other).changed
    assert difference.differing == 2
    assert_read_once(file.count)
    assert_read_once(other.count)


def test_a_fortran_array_is_saved_in_one_read():
    array = np.asfortranarray(np.random.default_rng(0).random((50, 60, 70)).astype(">f8"))
    np.savez_compressed("m.npz", w=array)
    file = CountingFile(Path("m.npz").read_bytes())
    with ptfile.open(file) as checkpoint:
        ptfile.save({"w": checkpoint["w"]}, "out.safetensors")
    assert np.array_equal(load_file("out.safetensors")["w"].numpy(), array)
    assert_read_once(file.count, "m.npz")


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("transpose", [None, "w"])
def test_ranks_that_are_stored_in_different_orders_are_read_once(axis, transpose):
    parts = [torch.randn(500, 500).t(), torch.randn(500, 500), torch.randn(500, 500).t()]
    files = [stored({"w": part}) for part in parts]
    found = converted(files, concat={"w": axis}, transpose=transpose)
    assert torch.equal(found.t() if transpose else found, torch.cat(parts, axis))
    for file in files:
        assert_read_once(file.count)


@pytest.mark.parametrize("both_transposed", [False, True])
def test_replicas_without_checksums_are_compared_in_one_read(both_transposed):
    tensor, files = torch.randn(500, 520).t(), []
    for replica in (tensor, tensor if both_transposed else tensor.contiguous()):
        torch.save({"w": replica}, "m.pt", _use_new_zipfile_serialization=False)
        files.append(CountingFile(Path("m.pt").read_bytes()))
    assert torch.equal(converted(files), tensor)
    assert all(file.count < 2.2 * tensor.nbytes for file in files)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("transpose", [None, "w"])
def test_a_distributed_checkpoint_is_read_at_most_twice(transpose):
    tensor = torch.randn(40_000, 7) if transpose else torch.randn(40_000, 7).t()
    dcp.save({"w": tensor}, checkpoint_id="dcp", no_dist=True)
    with WebServer(".") as server:
        found = converted(f"{server.url}/dcp/.metadata", transpose=transpose)
    assert torch.equal(found, tensor.t() if transpose else tensor)
    assert server.sent < 2 * tensor.nbytes


@pytest.mark.parametrize("shape", [(500, 520), (60, 4099)])
@pytest.mark.parametrize("threads", [1, 4])
def test_damage_is_found_and_leaves_nothing_behind(shape, threads, spools):
    data = bytearray(stored({"w": torch.randn(shape).t()}).getvalue())
    data[len(data) // 2] ^= 1
    Path("m.pt").write_bytes(data)
    with pytest.raises(ptfile.ChecksumError, match="'w'"):
        converted("m.pt", threads=threads)
    assert not os.path.exists("out.safetensors")
    assert all(file.closed for file in spools)


def test_temporary_disk_is_given_back_as_each_tensor_ends(spools):
    file, held = stored({name: torch.randn(500, 520).t() for name in "uvw"}), []
    converted(file, threads=1, progress=lambda *_: held.append(sum(not f.closed for f in spools)))
    assert (len(spools), max(held), held[-1]) == (3, 1, 0)


def test_large_blocks_are_made_by_the_same_two_threads(monkeypatch):
    tensor, makers, read = torch.randn(500, 520).t(), set(), streaming.Pass.bytes

    def noting(self, *args):
        makers.add(threading.current_thread())
        return read(self, *args)

    monkeypatch.setattr(streaming.Pass, "bytes", noting)
    assert torch.equal(converted(stored({"w": tensor}), threads=4), tensor)
    assert len(makers) <= 2


def test_many_storages_whose_views_alternate_are_each_fetched_once():
    matrices = [torch.randn(1024, 8) for _ in range(40)]
    tree = {f"c{j}.m{i}": matrix[:, j] for j in range(8) for i, matrix in enumerate(matrices)}
    file = stored(tree)
    ptfile.convert(file, "out.safetensors")
    assert file.count < 1.5 * os.path.getsize("m.pt")
    written = load_file("out.safetensors")
    assert all(torch.equal(written[name], column) for name, column in tree.items())


def test_overflows_are_counted_once():
    file = stored({"w": torch.full((500, 520), 1e6).t()})
    changes = ptfile.convert(file, "out.safetensors", dtype="float16", accept="overflow").changes
    assert [c.detail.split()[0] for c in changes if c.kind == "overflow"] == ["260,000"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_temporary_folder_is_named(monkeypatch):
    file = stored({"w": torch.randn(500, 520).t()})
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: io.FileIO("/dev/full", "r+"))
    with pytest.raises(OSError, match=r"No space.*TMPDIR"):
        converted(file, threads=4)
    assert not os.path.exists("out.safetensors")
    with pytest.raises(OSError, match=r"No space.*TMPDIR"):
        ptfile.open(gzip.compress(Path("m.pt").read_bytes() + bytes(1 << 20), 1))


@pytest.mark.parametrize("deflated", [False, True])
def test_the_columns_of_one_storage_are_fetched_once_and_checked(deflated):
    matrix = torch.randn(1500, 1200)
    tree = {f"c{n}": part.t() if n % 2 else part for n, part in enumerate(matrix.chunk(12, 1))}
    file = stored(tree, deflated=deflated)
    ptfile.convert(file, "out.safetensors")
    assert file.count < 1.5 * os.path.getsize("m.pt")
    written = load_file("out.safetensors")
    assert all(torch.equal(written[name], part) for name, part in tree.items())
    damaged = bytearray(Path("m.pt").read_bytes())
    damaged[len(damaged) // 2] ^= 1
    with pytest.raises(ptfile.CorruptError):
        ptfile.stats(CountingFile(bytes(damaged)))
