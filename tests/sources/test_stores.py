"""Object stores with few rights, options for two stores at once, and interrupted uploads."""

import gzip
import io
import os
import signal
import threading
import time
import uuid
import zipfile
from pathlib import Path
from urllib.parse import unquote

import boto3
import fsspec
import numpy as np
import pytest
import safetensors.numpy
from moto.s3.models import FakeMultipart
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

import ptfile
from ptfile.cli.storage import storage_options
from ptfile.sources.locations import split_url
from ptfile.sources.remote.schemes import store_for
from ptfile.sources.remote.stores import Store
from tests.support import STATE, put, run, signature, written

LARGE = {"w": np.arange(2_500_000, dtype="f4")}  # two parts of an upload


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_GCE_CHECK": "true",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def serve():
    servers = []

    def start(application):
        servers.append(server := make_server("127.0.0.1", 0, application, threaded=True))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()


@pytest.fixture(scope="module")
def moto():
    return DomainDispatcherApplication(create_backend_app)


def refusal(code, status=403):
    return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)


class Bucket:
    """moto behind a policy. `owner` goes around it."""

    def __init__(self, moto, serve):
        self.moto, self.name = moto, uuid.uuid4().hex
        self.url = f"s3://{self.name}"
        self.rights = {"get", "list", "put", "delete", "abort"}
        self.code, self.steps, self.takes_conditions = "AccessDenied", [], True
        self.before_reply = lambda step: None
        self.owner = boto3.client("s3", endpoint_url=serve(moto))
        self.owner.create_bucket(Bucket=self.name)
        self.options = {"endpoint_url": serve(self), "key": "dummy", "secret": "dummy"}
        self.access = {"storage_options": self.options}
        self.flags = [f"--storage-option=s3.{name}={text}" for name, text in self.options.items()]

    def __call__(self, environ, start):
        request = Request(environ, populate_request=False)
        if request.method in ("GET", "HEAD"):
            step = "get" if request.path.strip("/") != self.name else "list"
        elif request.method == "DELETE":
            step = "abort" if "uploadId" in request.args else "delete"
        elif request.method == "POST":
            step = "begin" if "uploads" in request.args else "complete"
        else:
            step = "put"
        self.steps.append(step)
        if {"begin": "put", "complete": "put"}.get(step, step) not in self.rights:
            reply = refusal(self.code)
        elif "If-None-Match" in request.headers and not self.takes_conditions:
            reply = refusal("NotImplemented", 501)
        else:
            reply = Response.from_app(self.moto, environ, buffered=True)
            if reply.status_code == 404 and "list" not in self.rights:
                reply = refusal(self.code)
        self.before_reply(step)
        return reply(environ, start)

    def keys(self):
        listed = self.owner.list_objects_v2(Bucket=self.name).get("Contents", [])
        return [entry["Key"] for entry in listed]

    def read(self, key):
        return self.owner.get_object(Bucket=self.name, Key=key)["Body"].read()

    def tensors(self):
        files = [self.read(key) for key in self.keys() if key.endswith(".safetensors")]
        found = {k: v for data in files for k, v in safetensors.numpy.load(data).items()}
        return signature({name: found[name] for name in STATE if name in found})

    def open_uploads(self):
        return self.owner.list_multipart_uploads(Bucket=self.name).get("Uploads", [])


@pytest.fixture
def bucket(moto, serve):
    return Bucket(moto, serve)


@pytest.fixture
def site(serve):
    """The working folder, on a web server that answers 403 for what is absent."""
    root, seen = Path.cwd(), []

    @Request.application
    def application(request):
        seen.append(request.headers)
        if not (path := root / request.path[1:]).is_file():
            return Response(status=403)
        data = path.read_bytes()
        return Response(data).make_conditional(request, True, len(data))

    return serve(application), seen


@pytest.mark.parametrize("ending", ["", "/", "/model.safetensors.index.json"])
def test_a_model_is_read_without_the_right_to_list(bucket, site, ending):
    ptfile.save(STATE, "m", max_shard_size=40)
    ptfile.save(STATE, f"{bucket.url}/m", max_shard_size=40, **bucket.access)
    bucket.rights = {"get"}
    for url in (bucket.url, site[0]):
        assert signature(ptfile.load(f"{url}/m{ending}", **bucket.access)) == signature(STATE)


def test_an_unzipped_checkpoint_needs_none_of_its_optional_files(site):
    with zipfile.ZipFile(io.BytesIO(written())) as archive:
        for name in archive.namelist():
            put("m/" + name.partition("/")[2], archive.read(name))
    assert signature(ptfile.load(f"{site[0]}/m/")) == signature(STATE)


def test_the_folder_of_an_index_is_never_listed(bucket):
    ptfile.save(STATE, f"{bucket.url}/m", max_shard_size=40, **bucket.access)
    bucket.steps.clear()
    index = f"{bucket.url}/m/model.safetensors.index.json"
    ptfile.convert(index, "out.pt", **bucket.access)
    assert set(bucket.steps) == {"get"}


def test_a_refused_shard_is_not_called_missing(site):
    ptfile.save(STATE, "m", max_shard_size=40)
    min(Path("m").glob("*.safetensors")).unlink()
    with pytest.raises(PermissionError, match="00001-of"):
        ptfile.convert(f"{site[0]}/m/", "out.pt", salvage=True)


@pytest.mark.parametrize("command", ["verify", "scan"])
def test_a_search_that_may_not_list_fails_rather_than_passes_over_files(bucket, command):
    ptfile.save(STATE, f"{bucket.url}/m/model.safetensors", **bucket.access)
    bucket.rights = {"get"}
    assert "denied" in run(command, "-r", f"{bucket.url}/m", *bucket.flags, status=2)[1]


@pytest.mark.parametrize("code", ["AccessDenied", "InvalidAccessKeyId"])
def test_a_wrong_credential_is_not_called_not_found(bucket, code):
    bucket.rights, bucket.code = set(), code
    for name in ("m", "m/", "m.pt"):
        with pytest.raises(PermissionError):
            ptfile.open(f"{bucket.url}/{name}", **bucket.access)
    with pytest.raises(PermissionError):
        ptfile.convert(written(), f"{bucket.url}/m.pt", **bucket.access)


@pytest.mark.parametrize("name, size", [("m.safetensors", None), ("m", 40)])
def test_a_write_only_bucket_is_written_and_replaced_only_by_force(bucket, name, size):
    bucket.rights = {"put", "abort"}
    zeros = {key: np.zeros_like(value) for key, value in STATE.items()}
    target, how = f"{bucket.url}/{name}", {"max_shard_size": size, **bucket.access}
    ptfile.convert(written(), target, **how)
    with pytest.raises(ptfile.UsageError, match="the target exists"):
        ptfile.convert(written(zeros), target, **how)
    assert bucket.tensors() == signature(STATE)
    ptfile.convert(written(zeros), target, force=True, **how)
    assert bucket.tensors() == signature(zeros)
    assert bucket.open_uploads() == []


def test_a_target_that_cannot_be_checked_in_any_way_needs_force(bucket):
    bucket.rights, bucket.takes_conditions = {"put", "abort"}, False
    with pytest.raises(ptfile.UsageError, match=r"does not say.*force"):
        ptfile.convert(written(), f"{bucket.url}/m.safetensors", **bucket.access)
    assert bucket.keys() == bucket.open_uploads() == []
    ptfile.convert(written(), f"{bucket.url}/m.safetensors", force=True, **bucket.access)
    assert bucket.tensors() == signature(STATE)


@pytest.mark.parametrize("shards", [[], ["--max-shard-size", "40"]])
@pytest.mark.parametrize("rights", [{"put"}, {"put", "get"}])
def test_out_dir_needs_only_to_write_and_resumes_if_it_may_read(bucket, shards, rights):
    bucket.rights = rights
    words = ["convert", put("m.pt", written()), "--out-dir", bucket.url, *shards, *bucket.flags]
    run(*words)
    assert bucket.tensors() == signature(STATE)
    if "get" in rights:
        assert "skipped" in "".join(run(*words))


@pytest.mark.parametrize("form", ["plain", "keyed", "command"])
def test_each_of_two_stores_gets_its_own_options(bucket, site, form):
    put("m.pt", written())
    source, target = f"{site[0]}/m.pt", f"{bucket.url}/m.safetensors"
    s3 = bucket.options | {"client_kwargs": {"region_name": "us-east-1"}}
    web = {"headers": {"X-Pass": "1"}, "timeout": 30}
    if form == "command":
        run("convert", source, target, *bucket.flags, "--storage-option=http.headers.X-Pass=1")
    else:
        options = s3 | web if form == "plain" else {"s3": s3, "http": web}
        ptfile.convert(source, target, storage_options=options)
    assert bucket.tensors() == signature(STATE)
    assert {headers["X-Pass"] for headers in site[1]} == {"1"}
    assert "dummy" not in str(site[1])


def test_a_hub_token_does_not_reach_s3(bucket):
    assert store_for(bucket.url, bucket.options | {"token": "hf_dummy"}).fs.token is None
    assert store_for(bucket.url, bucket.options | {"token": "session"}).fs.token == "session"


def test_options_keyed_https_are_not_sent_in_the_clear(site):
    put("m.pt", written())
    ptfile.load(f"{site[0]}/m.pt", storage_options={"https": {"headers": {"X-Pass": "1"}}})
    assert "X-Pass" not in site[1][0]


@pytest.mark.parametrize(
    "name, text, value",
    [
        *[("anon", text, False) for text in ("False", "false", "FALSE", "no", "off")],
        ("anon", "True", True),
        ("anon", "0", 0),
        ("auto_mkdir", "False", False),
        ("check_hostname", "no", False),
        ("cache_dir", "2024", "2024"),
        ("endpoint_url", "None", None),
        ("timeout", "2.5", 2.5),
        ("port", "2121", 2121),
        ("secret", "1234", "1234"),
        ("password", "{no", "{no"),
        ("profile", "no", "no"),
        ("project", "42", "42"),
        ("token", "123", "123"),
        ("token", "False", False),
        ("s3", '{"anon": true}', {"anon": True}),
    ],
)
def test_a_flag_has_the_type_that_it_looks_like_unless_a_secret_or_name(name, text, value):
    assert repr(storage_options({name: text})) == repr({name: value})


@pytest.mark.parametrize("is_sent_as_stored", [False, True])
def test_a_gzip_encoded_google_object_costs_one_download(serve, is_sent_as_stored):
    data, whole = written(LARGE, "safetensors"), []
    packed = gzip.compress(data, 1)

    @Request.application
    def google(request):
        if not unquote(request.path).endswith("m.safetensors"):
            return Response(status=404)
        reply = Response(data, headers={"x-goog-generation": "1"})
        if is_sent_as_stored or "gzip" in request.accept_encodings:
            reply.data, reply.content_encoding = packed, "gzip"
            reply.make_conditional(request, True, len(packed))
        whole.append(reply.status_code == 200)
        return reply

    options = {"endpoint_url": serve(google), "token": "anon", "project": "none"}
    with pytest.warns(ptfile.FileWarning, match="all of it was downloaded"):
        found = ptfile.load("gs://b/m.safetensors", storage_options=options)
    assert np.array_equal(found["w"], LARGE["w"])
    assert whole.count(True) == 1


def test_an_s3_server_that_ignores_ranges_costs_one_download(serve):
    data, seen = written(LARGE, "safetensors"), []
    url = serve(Request.application(lambda request: seen.append(1) or Response(data)))
    with pytest.warns(ptfile.FileWarning, match="all of it was downloaded"):
        found = ptfile.load("s3://b/m.safetensors", storage_options={"endpoint_url": url})
    assert np.array_equal(found["w"], LARGE["w"])
    assert len(seen) == 1


def test_a_reply_longer_than_its_range_is_refused(serve):
    data = written()
    url = serve(Response(b"junk" + data, 206, {"Content-Range": f"bytes 0-9/{len(data)}"}))
    with pytest.raises(ptfile.Error, match="range"):
        ptfile.load("s3://b/m.pt", storage_options={"endpoint_url": url})


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="it needs POSIX signals")
@pytest.mark.parametrize("step", ["begin", "put", "complete"])
@pytest.mark.parametrize("tree, size", [(LARGE, None), (STATE, None), (STATE, 40)])
def test_an_interrupt_during_any_request_leaves_no_open_upload(bucket, step, tree, size):
    def interrupt(now):
        if now == step and bucket.steps.count(step) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(0.1)  # the store has acted, and its answer is on the way

    bucket.before_reply = interrupt
    former = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    target = f"{bucket.url}/m" + ("" if size else ".safetensors")
    try:
        with pytest.raises(KeyboardInterrupt):
            ptfile.convert(written(tree), target, max_shard_size=size, **bucket.access)
    finally:
        signal.signal(signal.SIGUSR1, former)
    assert bucket.open_uploads() == []
    assert bucket.keys() == (["m.safetensors"] if step == "complete" and not size else [])


def test_a_hash_in_an_objects_name_does_not_hide_its_suffix():
    url = f"memory://{uuid.uuid4().hex}/run#1.safetensors"
    ptfile.save({"w": np.arange(3)}, url)
    with fsspec.open(url) as file:
        assert safetensors.numpy.load(file.read())["w"].tolist() == [0, 1, 2]


ODD_NAMES = ["best?", "seed[1]", "a*b", "run#1", "what?lr=0.1"]


@pytest.mark.parametrize("store", ["s3", "memory"])
def test_a_name_with_the_signs_of_a_glob_or_a_query_means_itself(bucket, store):
    root = f"{store}://{bucket.name}"
    access, flags = (bucket.access, bucket.flags) if store == "s3" else ({}, [])
    fs = fsspec.filesystem(store, **access.get("storage_options", {}))
    for decoy in ("best1", "seed1", "a_b"):
        fs.pipe_file(f"{bucket.name}/{decoy}/{decoy}.safetensors", b"not this one")
    for name in ODD_NAMES:
        file = f"{root}/{name}/{name}.safetensors"
        ptfile.save(STATE, file, **access)
        assert safetensors.numpy.load(fs.cat_file(file)).keys() == STATE.keys()
        assert run("verify", file, *flags)[0].startswith(f"{file}: ok")
        assert run("verify", "-r", f"{root}/{name}", *flags)[0].startswith(f"{file}: ok")
    assert len(fs.find(bucket.name)) == 8
    assert run("verify", f"{root}/ru?#[0-9]/*.safetensors", *flags)[0].count(": ok") == 1


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such names")
def test_side_files_keep_odd_names_in_a_store(bucket):
    ptfile.save(STATE, "m/")
    for name in ODD_NAMES:
        put(f"m/{name}.txt", name.encode())
    ptfile.convert("m", f"{bucket.url}/out[0]/", copy="*.txt", **bucket.access)
    ptfile.convert(f"{bucket.url}/out[0]", "back/", copy="*.txt", **bucket.access)
    assert [Path(f"back/{name}.txt").read_text() for name in ODD_NAMES] == ODD_NAMES


def test_a_back_end_that_parses_urls_gets_the_whole_name():
    url = "ftp://127.0.0.1/run#1/best?.pt"
    assert Store(None, "ftp").path(url) == "/run#1/best?.pt"


@pytest.mark.parametrize("query", ["?versionId=3", "?a=b&X-Amz-Signature=x", "#" + "1" * 16])
def test_a_version_or_a_secret_is_no_part_of_a_name(query):
    assert split_url(f"s3://b/what?/m.pt{query}") == ("s3://b/what?/m.pt", query)


def test_all_parts_of_an_upload_but_the_last_have_one_size(bucket, monkeypatch):
    sizes, set_part = [], FakeMultipart.set_part

    def note(upload, number, data):
        sizes.append(len(data))
        return set_part(upload, number, data)

    monkeypatch.setattr(FakeMultipart, "set_part", note)
    tree = {f"w{n}": np.full(700_001 * n, n, "f4") for n in (1, 2, 4)}
    ptfile.save(tree, f"{bucket.url}/m.safetensors", **bucket.access)
    assert sizes[0] == sizes[1] > sizes[2]
    assert bucket.read("m.safetensors") == written(tree, "safetensors")


@pytest.mark.parametrize("root", ["", "memory://globs/"])
def test_a_glob_in_a_folder_with_brackets_stays_in_that_folder(root):
    for name in ("run[1]/meant.pt", "run1/other.pt"):
        with fsspec.open(root + name, "wb", expand=False) as file:
            file.write(written(STATE, "zip"))
    shown = run("verify", f"{root}run[1]/*.pt")[0]
    assert "meant.pt: ok" in shown and "other.pt" not in shown
