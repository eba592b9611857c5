import json
import os
import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
import torch
from moto.server import ThreadedMotoServer

import ptfile
from ptfile.sources.remote import failures
from tests.oracle import assert_same, save_as_holes
from tests.support import STATE, flipped, put, quiet, run, signature, written
from tests.webserver import WebServer

LARGE = {f"layer.{i}.weight": np.full((64, 256), i, "f4") for i in range(300)}


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr(failures, "FIRST_DELAY", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    put("m.pt", written())
    with WebServer(os.getcwd()) as server:
        yield server


@pytest.fixture(scope="module")
def s3_server():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch, request):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    options = {"endpoint_url": s3_server, "key": "dummy", "secret": "dummy"}
    fs, bucket = fsspec.filesystem("s3", **options), f"bucket-{abs(hash(request.node.name))}"
    fs.mkdir(bucket)
    return f"s3://{bucket}", options, fs


@pytest.mark.parametrize("format", ["zip", "safetensors"])
def test_listing_and_one_tensor_cost_little(web, format):
    tree = {f"model.layers.{i}.self_attn.q_proj.weight": torch.empty(840_000) for i in range(300)}
    if format == "zip":
        save_as_holes(tree, "big")  # 1 GB
    else:
        entries = {
            n: {
                "dtype": "F32",
                "shape": [840_000],
                "data_offsets": [i * 3_360_000, (i + 1) * 3_360_000],
            }
            for i, n in enumerate(tree)
        }
        header = json.dumps(entries).encode()
        os.truncate(
            put("big", len(header).to_bytes(8, "little") + header),
            8 + len(header) + 300 * 3_360_000,
        )
    with quiet(), ptfile.open(f"{web.url}/big") as checkpoint:
        assert list(checkpoint) == list(tree)
        assert len(web.requests) <= 4 and web.sent <= 1 << 20
        web.reset()
        tensor = checkpoint["model.layers.150.self_attn.q_proj.weight"]
        assert not tensor.numpy().any()
        assert web.sent <= tensor.nbytes + (128 << 10)


@pytest.mark.parametrize("format", ["zip", "legacy", "safetensors"])
def test_whole_reads_merge_neighbours_and_keep_several_in_flight(web, format):
    url, web.delay = f"{web.url}/{put('large', written(LARGE, format))}", 0.05
    assert_same(ptfile.load(url), LARGE)
    assert len(web.requests) < 15 and web.most_in_flight > 1
    web.reset()
    ptfile.convert(url, "out.safetensors")
    assert len(web.requests) < 25
    assert_same(ptfile.load("out.safetensors"), LARGE)


@pytest.mark.parametrize("fault", [429, 500, 503, "short", "silent"])
def test_passing_faults_are_retried_a_bounded_number_of_times(web, fault):
    options = {"storage_options": {"timeout": 0.3}}
    web.faults = [fault, fault]
    assert signature(ptfile.load(f"{web.url}/m.pt", **options)) == signature(STATE)
    web.faults = [fault] * 50
    with pytest.raises(ptfile.Error, match="after 5 attempts"):
        ptfile.load(f"{web.url}/m.pt", **options)
    assert len(web.faults) >= 40


@pytest.mark.parametrize(
    ("status", "kind"),
    [(401, PermissionError), (403, PermissionError), (404, FileNotFoundError), (503, OSError)],
)
def test_a_refusal_is_said_plainly_and_without_secrets(web, status, kind):
    web.faults = [status] * 20
    url = web.url.replace("//", "//me:" + "hunter2@") + "/m.pt?X-Signature=a%2Fb" + "SECRET"
    with pytest.raises(kind, match=rf"{web.url}/m\.pt: .*{status}") as caught:
        ptfile.open(url)
    shown = "".join(traceback.format_exception(caught.value)) + run("verify", url, status=2)[1]
    assert "SECRET" not in shown and "hunter2" not in shown
    assert web.requests[0][0] == "/m.pt?X-Signature=a%2FbSECRET"


def test_headers_are_passed_on(web):
    ptfile.open(f"{web.url}/m.pt", storage_options={"headers": {"Authorization": "Bearer x"}})
    assert web.requests[0][1]["Authorization"] == "Bearer x"


def test_a_file_that_changes_while_it_is_read_is_an_error(web):
    put("large", written(LARGE, "safetensors"))
    with ptfile.open(f"{web.url}/large") as checkpoint:
        os.utime("large", (1, 1))
        with pytest.raises(ptfile.CorruptError, match="changed"):
            checkpoint["layer.99.weight"].numpy()


def test_a_server_without_ranges_gets_one_download(web):
    web.honours_ranges = False
    with pytest.warns(ptfile.FileWarning, match="Range"):
        assert_same(ptfile.load(f"{web.url}/{put('large', written(LARGE))}"), LARGE)
    assert len(web.requests) == 1


def test_folders_indexes_and_damage_over_http(web):
    ptfile.convert("m.pt", "hub", max_shard_size=40)
    for path in ("hub", "hub/", "hub/model.safetensors.index.json?token=1"):
        assert signature(ptfile.load(f"{web.url}/{path}")) == signature(STATE)
    put("bad.pt", flipped(written(), STATE["norm.steps"])), put("empty.pt", b"")
    assert ptfile.verify(f"{web.url}/bad.pt").problems[0].tensors == ("norm.steps",)
    assert "empty" in ptfile.verify(f"{web.url}/empty.pt").problems[0].message


def test_a_tensor_travels_as_a_reference_and_reads_only_its_slice(web):
    array = np.arange(1_000_000).reshape(1000, 1000)
    with ptfile.open(f"{web.url}/{put('one', written(array))}") as checkpoint:
        parcel = pickle.dumps(checkpoint["tensor"])
    web.reset()
    assert np.array_equal(pickle.loads(parcel)[500:502], array[500:502])
    assert len(parcel) < 1500 and web.sent < 50_000


def test_s3_reads_writes_shards_and_searches(s3):
    url, options, _ = s3
    ptfile.save(LARGE, f"{url}/runs/a.pt", storage_options=options)
    ptfile.convert(
        f"{url}/runs/a.pt", f"{url}/runs/hub", max_shard_size="8MB", storage_options=options
    )
    assert_same(ptfile.load(f"{url}/runs/hub", storage_options=options), LARGE)
    with pytest.raises(ptfile.UsageError, match="exists"):
        ptfile.convert(written(), f"{url}/runs/a.pt", storage_options=options)
    with pytest.raises(FileNotFoundError, match="not found"):
        ptfile.open(f"{url}/absent.pt", storage_options=options)
    flags = [
        word for name, value in options.items() for word in ("--storage-option", f"{name}={value}")
    ]
    assert "2 files: 2 ok" in run("verify", "--recursive", f"{url}/runs", *flags)[1]
    assert (
        json.loads(run("info", f"{url}/*/*.pt", "--json", *flags)[0])["file"] == f"{url}/runs/a.pt"
    )


def test_s3_notices_a_change_and_an_empty_object(s3):
    url, options, fs = s3
    fs.pipe(f"{url}/m", written(LARGE, "safetensors"))
    with ptfile.open(f"{url}/m", storage_options=options) as checkpoint:
        fs.pipe(f"{url}/m", written({n: a + 1 for n, a in LARGE.items()}, "safetensors"))
        with pytest.raises(ptfile.CorruptError, match="changed"):
            checkpoint["layer.99.weight"].numpy()
    fs.pipe(f"{url}/m", b"")
    with pytest.raises(ptfile.NotACheckpointError, match="empty"):
        ptfile.open(f"{url}/m", storage_options=options)


@pytest.mark.parametrize("tree", [STATE, LARGE], ids=["one part", "many parts"])
def test_a_failed_upload_leaves_no_object(s3, tree):
    url, options, fs = s3
    source = flipped(written(tree), list(tree.values())[-1])
    with pytest.raises(ptfile.ChecksumError):
        ptfile.convert(source, f"{url}/out.pt", storage_options=options)
    assert fs.find(url) == fs.list_multipart_uploads(url[5:]) == []


def test_any_other_file_system_works_too():
    fs = fsspec.filesystem("memory")
    ptfile.save(STATE, "memory://here/m.pt")
    with pytest.raises(ptfile.ChecksumError):
        ptfile.convert(flipped(written(), STATE["head.weight"]), "memory://here/m.pt", force=True)
    assert fs.find("/here") == ["/here/m.pt"]
    assert (
        signature(ptfile.load("memory://here/m.pt"))
        == signature(ptfile.load("memory://here"))
        == signature(STATE)
    )


def test_google_storage_through_its_download_address(web, monkeypatch):
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv(
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false"
    )  # it has an endpoint of its own
    put("download/storage/v1/b/bucket/o/large.pt", written(LARGE))
    options = {"endpoint_url": web.url, "token": "anon", "project": "none"}
    with ptfile.open("gs://bucket/large.pt", storage_options=options) as checkpoint:
        assert len(web.requests) <= 4
        assert checkpoint["layer.200.weight"][3, 3] == 200


def test_a_batch_keeps_its_order_and_goes_on_after_a_failure():
    sources, seen = [put("a.pt", written()), "absent.pt", put("b.pt", b"junk")], []
    with ThreadPoolExecutor(2) as pool:
        for executor in (None, pool):
            reports = ptfile.batch(ptfile.info, sources, executor, on_result=seen.append)
            assert [(r.file, r.ok) for r in reports] == [
                ("a.pt", True),
                ("absent.pt", False),
                ("b.pt", False),
            ]
    assert len(seen) == 6
    assert ptfile.batch("scan", sources[:1], allow="*")[0].ok


def test_a_failing_shard_request_is_not_taken_for_damage(web):
    ptfile.convert("m.pt", "hub", max_shard_size=40)
    web.faults = [None, None, 403]
    with pytest.raises(PermissionError):
        ptfile.convert(f"{web.url}/hub/model.safetensors.index.json", "out.pt", salvage=True)


def test_a_chain_of_file_systems(web):
    options = {"simplecache": {"cache_storage": "cache"}}
    found = ptfile.load(f"simplecache::{web.url}/m.pt", storage_options=options)
    assert signature(found) == signature(STATE)
