"""An output is whole and current, and a source never gives the values of two versions."""

import io
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
from moto.server import ThreadedMotoServer
from safetensors.numpy import load_file, save_file

import ptfile
from tests.support import files_here, put, run, written
from tests.webserver import WebServer

POSIX = pytest.mark.skipif(os.name == "nt", reason="needs links, forks or renames of open files")
SHARDED = ("--max-shard-size", "4kB")


def model(value, count=3):
    return {f"t{i}": np.full(1000, value, np.float32) for i in range(count)}


def values(source, **options):
    return {float(x) for array in ptfile.load(source, **options).values() for x in array}


def is_skipped(*words, out="out", **how):
    return json.loads(run("convert", *words, "--out-dir", out, "--json", **how)[0])["skipped"]


@pytest.fixture(scope="module")
def s3_options():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = "http://{}:{}".format(*server.get_host_and_port())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        options = {"endpoint_url": address, "key": "dummy", "secret": "dummy-secret"}
        fsspec.filesystem("s3", **options).mkdir("outputs")
        yield options
    server.stop()


@pytest.mark.parametrize(("more", "output"), [((), "out/a.safetensors"), (SHARDED, "out/a")])
def test_out_dir_redoes_its_output_when_the_source_or_an_option_changes(more, output):
    ptfile.save(model(1), "a.pt")
    assert [is_skipped("a.pt", *more), is_skipped("a.pt", *more, "--threads", 1)] == [False, True]
    before = os.stat("a.pt")
    put("a.pt", written(model(2)))
    os.utime("a.pt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not is_skipped("a.pt", *more)
    assert values(output) == {2}
    assert not is_skipped("a.pt", *more, "--metadata", "k=v")
    assert len(run("verify", "--recursive", "out", "--json")[0].splitlines()) == 1


@pytest.mark.parametrize("source", ["hub", "hub/model.safetensors.index.json"])
def test_out_dir_notices_one_changed_shard_of_a_source(source):
    ptfile.save(model(1), "hub", max_shard_size="4kB")
    assert [is_skipped(source), is_skipped(source)] == [False, True]
    ptfile.save({"t2": model(5)["t2"]}, "hub/model-00003-of-00003.safetensors")
    assert not is_skipped(source)
    assert values("out") == {1, 5}


def test_out_dir_never_takes_standard_input_for_unchanged():
    for value in (1, 2):
        assert not is_skipped("-", input=written(model(value)))
    assert values("out/-.safetensors") == {2}


def test_out_dir_keeps_the_output_of_another_source():
    put("x/a.pt", written(model(1))), put("y/a.pt", written(model(2)))
    is_skipped("x/a.pt")
    assert "--force" in run("convert", "y/a.pt", "--out-dir", "out", status=2)[1]
    assert values("out/a.safetensors") == {1}
    put("z/a.pt", written(model(1)))
    assert is_skipped("z/a.pt")


@pytest.mark.parametrize("has_record", [False, True])
def test_another_writers_output_is_skipped_if_equal_and_else_needs_force(has_record):
    ptfile.save(model(1), "a.pt")
    os.mkdir("out")
    if has_record:
        is_skipped("a.pt")
    for theirs in (b"some notes of mine", written(model(7), "safetensors")):
        put("out/a.safetensors", theirs)
        assert "--force" in run("convert", "a.pt", "--out-dir", "out", status=2)[1]
        assert Path("out/a.safetensors").read_bytes() == theirs
    assert not is_skipped("a.pt", "--force")
    assert load_file("out/a.safetensors")["t0"][0] == 1
    save_file(model(1), "out/a.safetensors")
    assert is_skipped("a.pt")


def test_shards_with_no_record_are_compared_by_value():
    ptfile.save(model(1), "a.pt")
    ptfile.save(model(2), "out/a", max_shard_size="4kB")
    run("convert", "a.pt", "--out-dir", "out", *SHARDED, status=2)
    ptfile.save(model(1), "out/a", max_shard_size="4kB")
    assert is_skipped("a.pt", *SHARDED, "--dry-run")
    assert os.listdir("out") == ["a"]


def test_a_record_holds_nothing_of_an_address(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    ptfile.save(model(1), "a.pt")
    with WebServer(os.getcwd()) as web:
        assert [is_skipped(f"{web.url}/a.pt?token=hush") for _ in range(2)] == [False, True]
    assert "hush" not in Path("out/.a.safetensors.ptfile.json").read_text()


@pytest.mark.parametrize(("more", "output"), [((), "a.safetensors"), (SHARDED, "a")])
def test_a_remote_out_dir_is_kept_current(s3_options, more, output):
    words = [word for k, v in s3_options.items() for word in ("--storage-option", f"{k}={v}")]
    for value in (1, 2):
        ptfile.save(model(value), "a.pt")
        runs = [is_skipped("a.pt", *more, *words, out="s3://outputs/out") for _ in range(2)]
        assert runs == [False, True]
        assert values(f"s3://outputs/out/{output}", storage_options=s3_options) == {value}


KILLED = """
import os, sys, ptfile
left = int(sys.argv[1])
def count(event, arguments):
    global left
    if event == "os.rename" and (left := left - 1) < 0:
        os._exit(9)
sys.addaudithook(count)
ptfile.convert("new.pt", "hub", max_shard_size="4kB", force=True)
"""


def test_no_kill_leaves_old_and_new_shards_together():
    ptfile.save(model(2), "new.pt")
    for renames in range(20):
        shutil.rmtree("hub", ignore_errors=True)
        ptfile.save(model(1), "hub", max_shard_size="4kB")
        status = subprocess.run([sys.executable, "-c", KILLED, str(renames)]).returncode
        shards = [values(path) for path in Path("hub").glob("model-*")]
        assert len(set().union(*shards)) <= 1
        if status != 9:
            break
    assert renames > 3 and values("hub") == {2} and len(os.listdir("hub")) == 4


def test_an_interrupted_replacement_puts_the_old_shards_back(monkeypatch):
    ptfile.save(model(1), "hub", max_shard_size="4kB")
    replace = os.replace

    def interrupted(source, target):
        if "00003-of" in target and source.endswith(".tmp"):
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ptfile.save(model(2), "hub", max_shard_size="4kB")
    assert values("hub") == {1} and len(os.listdir("hub")) == 4


@pytest.mark.parametrize("place", ["t.pt", "memory://raced/t.pt", "s3://outputs/t.pt"])
def test_a_target_that_appears_meanwhile_stays(place, s3_options):
    options = {"storage_options": s3_options if place.startswith("s3") else None}

    def other_writer(*_):
        ptfile.save(model(9), place, **options)

    with pytest.raises(ptfile.UsageError, match="force=True"):
        ptfile.convert(model(1), place, progress=other_writer, **options)
    assert values(place, **options) == {9}
    assert not [name for name in files_here() if name.endswith(".tmp")]


def test_no_shard_is_left_beside_one_that_appeared_meanwhile():
    def other_writer(*_):
        put("hub/model-00002-of-00003.safetensors", b"theirs")

    with pytest.raises(ptfile.UsageError, match="exists"):
        ptfile.convert(model(1), "hub", max_shard_size="4kB", progress=other_writer)
    assert [path.read_bytes() for path in Path("hub").iterdir()] == [b"theirs"]


@POSIX
def test_a_link_is_written_through_unless_it_leads_to_a_hub_caches_blob():
    put("repo/blobs/ab12", written(model(1))), put("plain.pt", written(model(1)))
    os.makedirs("repo/snapshots/main")
    os.symlink("../../blobs/ab12", "repo/snapshots/main/m.pt")
    os.symlink("repo/snapshots/main/m.pt", "mine.pt")
    os.symlink("plain.pt", "link.pt")
    for link in ("mine.pt", "repo/snapshots/main/m.pt", "link.pt"):
        ptfile.save(model(2), link)
        assert values(link) == {2}
    with pytest.raises(ptfile.UsageError, match="blob"):
        ptfile.save(model(2), "repo/blobs/ab12")
    assert (values("repo/blobs/ab12"), values("plain.pt")) == ({1}, {2})


@pytest.mark.parametrize("format", ["safetensors", "legacy", "zip", "npz"])
@pytest.mark.parametrize("as_object", [False, True])
def test_a_source_that_is_rewritten_in_place_is_an_error(format, as_object):
    put("m", written(model(1), format))
    os.utime("m", (1, 1))
    with open("m", "rb") as file, ptfile.open(file if as_object else "m") as checkpoint:
        put("m", written(model(2), format))
        for part in (np.s_[5], np.s_[:], np.s_[::400]):
            with pytest.raises(ptfile.CorruptError, match="changed"):
                checkpoint["t1"][part]


def test_a_buffer_that_is_rewritten_keeps_its_old_values():
    buffer = io.BytesIO(written(model(1), "safetensors"))
    with ptfile.open(buffer) as checkpoint:
        buffer.seek(0)
        buffer.write(written(model(2), "safetensors"))
        assert checkpoint["t1"][5] == 1


@POSIX
def test_a_source_may_be_renamed_linked_chmodded_and_saved_over():
    ptfile.save(model(1), "a.pt")
    with ptfile.open("a.pt") as checkpoint:
        os.rename("a.pt", "b.pt")
        os.link("b.pt", "c.pt")
        os.chmod("b.pt", 0o600)
        ptfile.save(model(2), "b.pt")
        assert checkpoint["t1"][5] == 1


def in_a_fork(function):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def report():
        try:
            results.put(function())
        except Exception as error:
            results.put(repr(error))

    process = context.Process(target=report)
    process.start()
    process.join()
    return results.get()


@POSIX
def test_a_fork_reads_a_plain_file_without_moving_its_shared_position():
    with tempfile.NamedTemporaryFile(dir=".") as file:
        file.write(written(model(3)))
        with ptfile.open(file) as checkpoint:
            os.lseek(file.fileno(), 7, os.SEEK_SET)
            assert in_a_fork(lambda: float(checkpoint["t1"][5])) == 3
            assert os.lseek(file.fileno(), 0, os.SEEK_CUR) == 7


@POSIX
def test_a_fork_refuses_any_other_file_object():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("m", written(model(3)))
    with zipfile.ZipFile("a.zip") as archive, ptfile.open(archive.open("m")) as checkpoint:
        assert "before a fork" in in_a_fork(lambda: float(checkpoint["t1"][5]))
        assert checkpoint["t1"][5] == 3
