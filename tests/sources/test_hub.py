"""hf://, through huggingface_hub itself, against a hub on loopback."""

import base64
import gc
import json
import multiprocessing
import os
import pickle
import tempfile
from urllib.parse import quote, unquote

import numpy as np
import pytest
from huggingface_hub import constants

import ptfile
from tests.oracle import assert_same
from tests.support import flipped, put, run, written
from tests.webserver import WebServer

TREE = {f"t{i}": np.arange(50_000, dtype="f4") + i for i in range(4)}
SHA = "a" * 40


class Hub:
    """One repository. Large files are sent ahead of their commit, and served by a second host."""

    def __init__(self, web, cdn):
        self.web, self.cdn, self.commits, self.blobs = web, cdn, [], {}
        self.digests, self.ignored = {}, ()
        self.options = {"endpoint": web.url, "token": "dummy-token"}
        web.answer = self.answer

    def answer(self, request):
        path = request.path.partition("?")[0]
        if "/resolve/" in path:
            name = unquote(path.partition("/resolve/main/")[2])
            if not os.path.isfile(f"repo/{name}"):
                return 404, {"X-Error-Code": "EntryNotFound"}, b""
            return 302, {"Location": f"{self.cdn.url}/repo/{quote(name)}"}, b""
        return 200, {}, json.dumps(self.api(path, request.body)).encode()

    def api(self, path, body):
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            modes = ["lfs" if file["size"] > 10_000 else "regular" for file in files]
            pairs = zip(files, modes, strict=True)
            said = [
                f | {"uploadMode": m, "shouldIgnore": f["path"].endswith(self.ignored)}
                for f, m in pairs
            ]
            return {"files": [file | {"oid": self.digests.get(file["path"])} for file in said]}
        if path.endswith("/objects/batch"):
            return {
                "objects": [
                    blob | {"actions": {"upload": {"href": f"{self.web.url}/blob/{blob['oid']}"}}}
                    for blob in json.loads(body)["objects"]
                ]
            }
        if path.startswith("/blob/"):
            self.blobs[path.removeprefix("/blob/")] = body
        if "/commit/" in path:
            files = [json.loads(line)["value"] for line in body.splitlines()[1:]]
            self.commits.append([file["path"] for file in files])
            for file in files:
                data = self.blobs.get(file.get("oid")) or base64.b64decode(file["content"])
                put(f"repo/{file['path']}", data)
                self.digests[file["path"]] = file.get("oid")
            return {"commitUrl": f"{self.web.url}/o/m/commit/{SHA}", "commitOid": SHA}
        if "/tree/" in path or "/paths-info/" in path:
            sizes = {name: os.path.getsize(f"repo/{name}") for name in os.listdir("repo")}
            return [{"type": "file", "path": n, "size": s, "oid": SHA} for n, s in sizes.items()]
        return {"id": "o/m", "sha": SHA}


@pytest.fixture
def hub(monkeypatch):
    os.mkdir("repo"), os.mkdir("aside")
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("aside"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with WebServer(os.getcwd()) as web, WebServer(os.getcwd()) as cdn:
        for name in ("http_proxy", "https_proxy"):  # nothing leaves loopback, even by mistake
            monkeypatch.setenv(name, cdn.url)
        settings = {"ENDPOINT": web.url, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(constants, name, value, raising=False)
        yield Hub(web, cdn)
    assert not [name for name in os.listdir("aside") if name.startswith("ptfile-")]


def test_a_file_is_one_commit_and_is_resolved_once(hub):
    url = "hf://o/m/my model.safetensors"
    ptfile.save(TREE, url, storage_options=hub.options)
    gc.collect()
    assert hub.commits == [["my model.safetensors"]]
    hub.web.reset()
    with ptfile.open(url, storage_options=hub.options) as checkpoint:
        assert_same({name: checkpoint[name].numpy() for name in checkpoint}, TREE)
    resolves = [headers for path, headers in hub.web.requests if "/resolve/" in path]
    assert len(resolves) == 1 and "dummy-token" in str(resolves)
    assert len(hub.cdn.requests) > 4 and "dummy-token" not in str(hub.cdn.requests)


def test_a_set_of_shards_is_one_commit_also_over_another(hub):
    how = {"max_shard_size": 250_000, "storage_options": hub.options, "force": True}
    for tree in (TREE, {name: array + 9 for name, array in TREE.items()}):
        ptfile.convert(written(tree), "hf://o/m/", **how)
        assert_same(ptfile.load("hf://o/m", storage_options=hub.options), tree)
    assert [len(files) for files in hub.commits] == [5, 5]


@pytest.mark.parametrize(("target", "size"), [("m.pt", None), ("", 250_000)])
def test_a_failed_write_commits_nothing(hub, target, size):
    how = {"max_shard_size": size, "storage_options": hub.options, "force": True}
    with pytest.raises(ptfile.ChecksumError):
        ptfile.convert(flipped(written(TREE), TREE["t3"]), f"hf://o/m/{target}", **how)
    gc.collect()
    assert not hub.commits and not hub.blobs


def test_a_target_that_appears_meanwhile_stays(hub):
    with pytest.raises(ptfile.UsageError, match="exists"):
        ptfile.convert(
            written(TREE),
            "hf://o/m/m.pt",
            storage_options=hub.options,
            progress=lambda done, total: put("repo/m.pt", b"theirs"),
        )
    assert not hub.commits


@pytest.mark.parametrize("path", ["m.pt", ""])
@pytest.mark.parametrize(("status", "kind"), [(401, PermissionError), (404, FileNotFoundError)])
def test_a_private_repository_is_refused_in_the_hubs_words(hub, path, status, kind):
    said = {"X-Error-Code": "RepoNotFound", "X-Error-Message": "Not for you"}
    hub.web.answer = lambda request: (status, said, b"{}")
    with pytest.raises(kind, match=rf"HTTP {status}.*Not for you"):
        ptfile.open(f"hf://o/m/{path}", storage_options=hub.options)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_an_open_checkpoint_works_in_a_forked_child(hub):
    put("repo/m.pt", written(TREE))
    with ptfile.open("hf://o/m/m.pt", storage_options=hub.options) as checkpoint:
        child = multiprocessing.get_context("fork").Process(
            target=lambda: np.testing.assert_array_equal(checkpoint["t2"].numpy(), TREE["t2"])
        )
        child.start()
        child.join(15)
        status = child.exitcode
        child.kill()
    assert status == 0


@pytest.mark.parametrize("end", ["\n", " "])
def test_space_around_a_token_is_dropped(hub, end):
    put("repo/m.pt", written(TREE))
    options = hub.options | {"token": f"hf_{'dummy' * 6}{end}"}
    for given in (options, {"hf": options}):
        assert_same(ptfile.load("hf://o/m/m.pt", storage_options=given), TREE)


def test_a_token_that_cannot_be_sent_is_not_shown(hub):
    options = hub.options | {"token": f"hf_{'dummy' * 6}\n# mine"}
    with pytest.raises(ptfile.Error) as caught:
        ptfile.open("hf://o/m/m.pt", storage_options=options)
    assert "dummy" not in str(caught.value)


def test_unpickled_tensors_share_a_link_until_it_expires_but_a_new_open_asks_again(hub):
    def resolves():
        return sum("/resolve/" in path for path, _ in hub.web.requests)

    put("repo/m.pt", written(TREE))
    with ptfile.open("hf://o/m/m.pt", storage_options=hub.options) as checkpoint:
        parcel = pickle.dumps(checkpoint["t1"])
    assert [pickle.loads(parcel)[i] for i in range(3)] == [1, 2, 3] and resolves() == 1
    hub.cdn.faults = [403]
    assert [pickle.loads(parcel)[i] for i in range(3)] == [1, 2, 3] and resolves() == 2
    ptfile.open("hf://o/m/m.pt", storage_options=hub.options).close()
    assert resolves() == 3


def test_a_commit_that_landed_though_its_reply_was_lost_is_not_made_twice(hub):
    def time_out(request):
        reply = hub.answer(request)
        return (504, {}, b"{}") if "/commit/" in request.path else reply

    hub.web.answer = time_out
    ptfile.save(TREE, "hf://o/m/m.pt", storage_options=hub.options)
    assert hub.commits == [["m.pt"]]


def test_a_file_that_the_repository_ignores_is_refused_and_nothing_is_committed(hub):
    hub.ignored = ".safetensors"
    with pytest.raises(ptfile.UsageError, match=r"\.gitignore covers 'model-00001"):
        ptfile.convert(
            written(TREE), "hf://o/m/", max_shard_size=250_000, storage_options=hub.options
        )
    assert not hub.commits


@pytest.mark.parametrize("repository", ["hf://models/o/m", "hf://models/o/m@main", "hf://o/m"])
def test_a_repository_and_an_odd_name_open_in_every_spelling(hub, repository):
    name = "why[1]#2.safetensors" if os.name == "nt" else "why?[1]#2.safetensors"
    ptfile.save(TREE, f"{repository}/{name}", storage_options=hub.options)
    assert hub.commits == [[name]]
    for url in (repository, f"{repository}/{name}"):
        assert_same(ptfile.load(url, storage_options=hub.options), TREE)
    flags = [f"--storage-option={key}={value}" for key, value in hub.options.items()]
    assert f"{repository}/{name}: ok" in run("verify", f"{repository}/*.safetensors", *flags)[0]


def test_offline_the_local_cache_stands_in_for_the_hub(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", os.path.abspath("cache"))
    put("cache/models--o--m/refs/main", SHA.encode())
    blob = put("cache/models--o--m/blobs/1", written(TREE, "safetensors"))
    os.makedirs(snapshot := f"cache/models--o--m/snapshots/{SHA}")
    os.symlink(os.path.abspath(blob), f"{snapshot}/model.safetensors")
    for url in ("hf://o/m", "hf://models/o/m/model.safetensors", f"hf://o/m@{SHA}/"):
        assert_same(ptfile.load(url, storage_options=hub.options), TREE)
    for words in (["hf://o/m/*.safetensors"], ["-r", "hf://o/m"]):
        assert "hf://o/m/model.safetensors: ok" in run("verify", *words)[0]
    ptfile.convert("hf://o/m", "out/", storage_options=hub.options)
    for url in ("hf://o/other", "hf://o/m@v2", "hf://o/m/absent.pt"):
        with pytest.raises(FileNotFoundError, match=r"local cache.*HF_HUB_OFFLINE"):
            ptfile.open(url, storage_options=hub.options)
    with pytest.raises(ptfile.UsageError, match="HF_HUB_OFFLINE"):
        ptfile.save(TREE, "hf://o/m/new.pt", storage_options=hub.options)
    assert not hub.web.requests and os.listdir(snapshot) == ["model.safetensors"]


def test_offline_no_other_file_stands_in_for_one_that_is_not_cached(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", os.path.abspath("cache[1]"))
    put("cache[1]/models--o--m/refs/main", SHA.encode())
    put("cache[1]/models--o--m/refs/cut", b"")
    put(f"cache[1]/models--o--m/snapshots/{SHA}/vae[1]/a.safetensors", written(TREE, "safetensors"))
    with pytest.raises(ptfile.UsageError, match=r"the cache has only 'vae"):
        ptfile.open("hf://o/m", storage_options=hub.options)
    with pytest.raises(FileNotFoundError, match="local cache"):
        ptfile.open("hf://o/m@cut", storage_options=hub.options)
    assert "hf://o/m/vae[1]/a.safetensors: ok" in run("verify", "hf://o/m/vae[1]/*.safetensors")[0]
