"""What real servers do: redirects, quotas, encodings, refusals. And forks."""

import base64
import email.utils
import gzip
import json
import multiprocessing
import os
import pickle
import re
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import numpy as np
import pytest

import ptfile
from ptfile.sources import locations
from ptfile.sources.remote import failures, waits
from tests.oracle import assert_same
from tests.support import put, run, written
from tests.webserver import WebServer

TREE = {f"t{i}": np.arange(100_000, dtype="f4") + i for i in range(6)}
DATA = written(TREE, "safetensors")
NOON = 1_800_000_000


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr(failures, "FIRST_DELAY", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NETRC", os.path.abspath("netrc"))
    put("m", DATA)
    with WebServer(os.getcwd()) as server:
        yield server


@pytest.fixture
def other(web):
    with WebServer(os.getcwd()) as server:
        yield server


@pytest.fixture(params=["http", "s3", "gs"])
def stored(request, web, monkeypatch):
    """The same file, and the options that reach it, on each kind of store."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    put("bucket/m.safetensors", DATA), put("download/storage/v1/b/bucket/o/m.safetensors", DATA)
    if request.param == "http":
        return f"{web.url}/bucket/m.safetensors", {}
    login = {"s3": {"key": "dummy", "secret": "dummy"}, "gs": {"token": "anon", "project": "none"}}
    options = {"endpoint_url": web.url, **login[request.param]}
    return f"{request.param}://bucket/m.safetensors", options


@pytest.fixture
def slept(monkeypatch):
    """The pauses that were taken, on a clock that only they move."""
    pauses = []
    clock = {"sleep": pauses.append, "monotonic": lambda: sum(pauses)}
    monkeypatch.setattr(waits, "time", SimpleNamespace(**vars(time) | clock))
    monkeypatch.setattr(waits, "_ends", {})
    return pauses


def ranged(request, data=DATA, change=lambda body: body, headers=()):
    start, last = map(int, re.findall(r"\d+", request.headers["Range"]))
    body = data[start : last + 1]
    named = f"bytes {start}-{start + len(body) - 1}/{len(data)}"
    return 206, {"Content-Range": named, **dict(headers)}, change(body)


def in_turn(*answers):
    left = list(answers)
    return lambda request: left.pop(0) if left else None


def one_by_one(url, **options):
    with ptfile.open(url, storage_options=options) as checkpoint:
        return {name: checkpoint[name].numpy() for name in checkpoint}


def test_a_redirect_is_followed_to_the_letter_and_kept_until_it_expires(web, other):
    def link():
        return f"/m?name=UTF-8%27%27a%2Fb%7E{{}}&n={len(web.requests)}"

    web.answer = lambda request: (302, {"Location": other.url + link()}, b"")
    other.answer = lambda request: (403, {}, b"") if len(other.requests) == 4 else None
    assert_same(one_by_one(f"{web.url}/m"), TREE)
    assert len(web.requests) == 2 and len(other.requests) > 6
    assert other.requests[-1][0] == link()


@pytest.mark.parametrize("location", ["/m", "file:///m"])
def test_a_redirect_in_a_circle_or_off_the_web_is_refused(web, location):
    web.answer = lambda request: (302, {"Location": location}, b"")
    with pytest.raises(ptfile.Error, match="redirects"):
        ptfile.open(f"{web.url}/m")


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"Authorization": "Bearer secret", "X-Api-Key": "secret"}},
        {"client_kwargs": {"headers": {"X-Api-Key": "secret"}, "cookies": {"a": "secret"}}},
        {"cookies": {"a": "secret"}, "params": {"key": "secret"}},
    ],
)
def test_credentials_follow_a_redirect_only_within_their_origin(web, other, options):
    put("netrc", b"machine 127.0.0.1 login me password mine\ndefault login any password any\n")
    web.answer = in_turn(*[(307, {"Location": to}, b"") for to in ("/next", f"{other.url}/m")])
    assert_same(one_by_one(web.url.replace("//", "//me:word@") + "/m", **options), TREE)
    assert all("secret" in str(headers) for _, headers in web.requests)
    assert not re.search("secret|Authorization", str(other.requests))


def test_netrc_is_used_unless_there_is_a_token(web):
    put("netrc", b"machine 127.0.0.1 login me password mine\n")
    for headers in ({}, {"authorization": "Bearer x"}):
        web.reset()
        ptfile.open(f"{web.url}/m", storage_options={"headers": headers}).close()
        expected = headers.get("authorization", f"Basic {base64.b64encode(b'me:mine').decode()}")
        assert web.requests[0][1]["Authorization"] == expected


def test_the_environments_proxy_is_used(web, other, monkeypatch):
    monkeypatch.setenv("http_proxy", other.url)
    monkeypatch.setenv("no_proxy", "")
    other.answer = ranged
    assert_same(one_by_one(f"{web.url}/m"), TREE)
    assert not web.requests and other.requests[0][0] == f"{web.url}/m"


def test_names_from_an_index_are_quoted(web):
    names = dict(zip(TREE, ["a b", "a%20b", "c#d", "e%", "é+", "f;g"], strict=True))
    if sys.platform != "win32":
        names["t5"] = "f?g"
    for key, name in names.items():
        put(f"set/{name}", written({key: TREE[key]}, "safetensors"))
    put("set/model.safetensors.index.json", json.dumps({"weight_map": names}).encode())
    for path in ("set/", "set/model.safetensors.index.json?k=1", "set#top"):
        assert_same(ptfile.load(f"{web.url}/{path}"), TREE)


@pytest.mark.parametrize("start", ["file://", "file://localhost", "FILE://"])
def test_a_file_url_is_decoded(start):
    path = Path("my é%41#.pt").resolve()
    url = start + path.as_uri().removeprefix("file://")
    ptfile.save(TREE, url)
    assert os.listdir() == [path.name]
    assert_same(ptfile.load(url), TREE)


def test_a_file_url_names_a_drive_or_a_share_on_windows(monkeypatch):
    monkeypatch.setattr(locations, "sys", SimpleNamespace(platform="win32"))
    for url in ("file:///C:/a%20b/m", "file://localhost/C:/a%20b/m", "file://C:/a b/m"):
        assert locations.local_path(url) == r"C:\a b\m"
    assert locations.local_path("file://server/share/m") == r"\\server\share\m"


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "300"},
        {"Retry-After": email.utils.formatdate(NOON + 300, usegmt=True)},
        {"Retry-After": time.asctime(time.gmtime(NOON + 300))},
        {"Retry-After-Ms": "300000"},
        {"RateLimit": '"api";r=7;t=500, "resolvers";r=0;t=300'},
        {"RateLimit": "limit=10, remaining=0, reset=300"},
        {"RateLimit-Reset": "300"},
        {"X-RateLimit-Reset": str(NOON + 300)},
        {"X-RateLimit-Reset": str((NOON + 300) * 1000)},
    ],
)
def test_a_wait_is_as_long_as_asked_and_is_shown(web, slept, headers, monkeypatch):
    monkeypatch.setattr(
        web.RequestHandlerClass, "date_time_string", lambda _: email.utils.formatdate(NOON)
    )
    web.answer = in_turn((429, headers, b""))
    assert "waiting 300 s" in run("ls", f"{web.url}/m")[1]
    assert slept == [300]


def test_no_wait_is_taken_for_a_quota_with_room_or_past_ten_minutes(web, slept):
    web.answer = in_turn((500, {"RateLimit": '"resolvers";r=9;t=300'}, b""))
    ptfile.open(f"{web.url}/m").close()
    web.answer = in_turn((429, {"Retry-After": "601"}, b""))
    with pytest.raises(ptfile.Error, match="wait of 601 s"):
        ptfile.open(f"{web.url}/m")
    assert not slept


def test_waits_that_the_server_asks_for_use_up_no_attempts_but_come_to_an_end(web, slept):
    refusal = (429, {"Retry-After": "1"}, b"quota exceeded")
    web.answer = in_turn(*[refusal] * 12)
    ptfile.open(f"{web.url}/m").close()
    assert slept == [1] * 12
    web.answer = lambda request: refusal
    with pytest.raises(ptfile.Error, match="after 20 attempts: HTTP 429: quota exceeded"):
        ptfile.open(f"{web.url}/m")


def test_threads_that_are_all_told_to_wait_say_so_once(web):
    together = threading.Barrier(len(TREE))

    def refuse(request):
        if len(web.requests) <= len(TREE):
            together.wait(10)
            return 429, {"Retry-After": "1.5"}, b""
        return None

    with ptfile.open(f"{web.url}/m") as checkpoint, ThreadPoolExecutor(len(TREE)) as pool:
        web.reset()
        web.answer = refuse
        with pytest.warns(ptfile.FileWarning, match="waiting") as shown:
            list(pool.map(lambda name: checkpoint[name][50_000], TREE))
    assert len(shown) == 1


def test_a_body_longer_than_its_range_is_refused_on_every_store(web, stored):
    web.answer = lambda request: ranged(request, change=lambda body: DATA)
    with pytest.raises(ptfile.Error, match=r"more bytes|range"):
        ptfile.load(stored[0], storage_options=stored[1])


def test_a_body_shorter_than_its_range_is_not_used(web):
    web.answer = lambda request: ranged(request, change=lambda body: body[4:])
    with pytest.raises(ptfile.Error, match="short"):
        ptfile.load(f"{web.url}/m")


@pytest.mark.filterwarnings("ignore:.*ignores Range")
@pytest.mark.parametrize("what", ["the stored file", "each range", "the whole reply"])
def test_gzip_is_undone_once_whatever_it_was_applied_to(web, what):
    packed, said = gzip.compress(DATA, 1), {"Content-Encoding": "gzip"}
    web.answer = {
        "the stored file": lambda request: ranged(request, packed, headers=said),
        "each range": lambda request: ranged(request, DATA, lambda b: gzip.compress(b, 1), said),
        "the whole reply": lambda request: (200, said, packed),
    }[what]
    assert_same(ptfile.load(f"{web.url}/m"), TREE)


def test_another_encoding_is_named(web):
    web.answer = lambda request: ranged(request, headers={"Content-Encoding": "br"})
    with pytest.raises(ptfile.Error, match="Content-Encoding: br"):
        ptfile.open(f"{web.url}/m")


def test_a_reply_is_held_to_whichever_validator_it_has(web):
    said = {"ETag": '"1"', "Last-Modified": "Monday"}
    web.answer = lambda request: ranged(request, headers=said)
    with ptfile.open(f"{web.url}/m") as checkpoint:
        del said["ETag"]
        assert checkpoint["t2"][0] == 2
        said["Last-Modified"] = "Tuesday"
        with pytest.raises(ptfile.CorruptError, match="changed"):
            checkpoint["t4"].numpy()


def test_threads_share_the_one_download_of_a_server_that_ignores_ranges(web):
    with ptfile.open(f"{web.url}/m") as checkpoint:
        parcel = pickle.dumps([checkpoint[name] for name in TREE])
    web.honours_ranges, web.delay = False, 0.05
    web.reset()
    with pytest.warns(ptfile.FileWarning, match="Range"), ThreadPoolExecutor(6) as pool:
        arrays = list(pool.map(np.asarray, pickle.loads(parcel)))
    assert_same(dict(zip(TREE, arrays, strict=True)), TREE)
    assert len(web.requests) == 1


def test_converting_into_a_folder_costs_one_download_too(web):
    web.honours_ranges = False
    for _ in ("written", "skipped"):
        web.reset()
        run("convert", f"{web.url}/m", "--out-dir", "out")
        assert len(web.requests) == 1
    assert_same(ptfile.load("out/m.safetensors"), TREE)


def test_a_refusal_keeps_the_stores_reason_on_every_store(web, stored):
    body = b"<Error><Code>InvalidObjectState</Code><Message>It is archived</Message></Error>"
    if stored[0].startswith("gs"):
        body = b'{"error": {"code": 403, "message": "It is archived"}}'
    web.answer = lambda request: (403, {}, body)
    with pytest.raises(PermissionError, match="It is archived"):
        ptfile.open(stored[0], storage_options=stored[1])


def test_a_reason_that_repeats_a_secret_is_shown_without_it(web):
    web.answer = lambda request: (401, {"X-Error-Message": "stale: opensesame, abra/cadabra"}, b"")
    options = {"headers": {"X-Api-Key": "opensesame"}}
    with pytest.raises(PermissionError, match=r"stale: \.\.\., \.\.\.\)"):
        ptfile.open(f"{web.url}/m?s=abra%2Fcadabra", storage_options=options)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_an_open_checkpoint_works_in_a_child_forked_in_the_middle_of_a_read(web, stored):
    arrived, go_on = threading.Event(), threading.Event()

    def hold(request):
        if not arrived.is_set():
            arrived.set()
            go_on.wait(20)

    def read_both():
        assert np.array_equal(tensor.numpy(), TREE["t3"])
        assert np.array_equal(opened["t2"].numpy(), TREE["t2"])

    url, options = stored
    with ptfile.open(url, storage_options=options) as opened, ThreadPoolExecutor(1) as pool:
        tensor, web.answer = pickle.loads(pickle.dumps(opened["t3"])), hold
        reading = pool.submit(tensor.numpy)
        assert arrived.wait(20)
        child = multiprocessing.get_context("fork").Process(target=read_both)
        child.start()
        child.join(15)
        status = child.exitcode
        child.kill()
        go_on.set()
        assert status == 0
        assert np.array_equal(reading.result(), TREE["t3"])
        assert np.array_equal(opened["t4"].numpy(), TREE["t4"])


@pytest.mark.parametrize(
    "replies",
    [
        [{}, {"ETag": "2"}],
        [{"ETag": "1"}, {}],
        [{"ETag": "1"}, {"Last-Modified": "Monday"}],
        [{"Last-Modified": "Monday"} | tag for tag in ({}, {"ETag": "1"}, {"ETag": "2"})],
    ],
)
def test_a_reply_that_cannot_be_tied_to_the_earlier_ones_is_refused(web, replies):
    web.answer = lambda request: ranged(request, headers=replies[len(web.requests) - 1])
    with ptfile.open(f"{web.url}/m") as checkpoint:
        if len(replies) == 3:
            assert checkpoint["t2"][0] == 2
        with pytest.raises(ptfile.CorruptError, match="changed"):
            checkpoint["t4"][0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["headers", "auth"])
def test_the_defaults_of_a_callers_session_stay_within_their_origin(web, other, kind):
    login = aiohttp.BasicAuth("me", "secret")
    defaults = {"headers": {"Authorization": login.encode(), "X-Key": "secret"}, "auth": login}

    async def get_client(**given):
        return aiohttp.ClientSession(**given, **{kind: defaults[kind]})

    put("netrc", b"machine 127.0.0.1 login me password mine\n")
    web.answer = lambda request: (302, {"Location": f"{other.url}/m"}, b"")
    assert_same(one_by_one(f"{web.url}/m", get_client=get_client, skip_instance_cache=True), TREE)
    assert web.requests[0][1]["Authorization"] == login.encode()
    assert not re.search("secret|Authorization", str(other.requests))


@pytest.mark.parametrize("login", ["me:opensesame@", ""])
def test_a_refusal_that_repeats_a_cookie_or_a_login_is_shown_without_them(web, login):
    def repeat(request):
        encoded, cookie = request.headers["Authorization"].split()[1], request.headers["Cookie"]
        said = [encoded, base64.b64decode(encoded).decode(), cookie, cookie.partition("=")[2]]
        return 401, {}, f"Basic authentication failed: {' '.join(said)}".encode()

    put("netrc", b"machine 127.0.0.1 login me password opensesame\n")
    web.answer, url = repeat, web.url.replace("//", f"//{login}")
    with pytest.raises(PermissionError, match=r"Basic authentication failed:( \.\.\.){4}\)"):
        ptfile.open(f"{url}/m", storage_options={"cookies": {"s": "abracadabra"}})


def test_no_part_of_a_password_with_a_hash_is_shown_and_the_advice_works(web):
    url = web.url.replace("//", "//me:open#sesame@") + "/m"
    with pytest.raises(ptfile.UsageError, match="%23") as caught:
        ptfile.open(url)
    assert f"{web.url}/m" in str(caught.value) and not re.search("open|sesame", str(caught.value))
    assert_same(ptfile.load(url.replace("#", "%23")), TREE)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://h/m.pt#top", "https://h/m.pt"),
        ("https://h?user=a@b&sig=secret", "https://h"),
        ("s3://b/r#1.pt?versionId=2", "s3://b/r#1.pt"),
        ("zip://a#1.pt::https://u:p?w@h/a.zip?sig=secret", "zip://a#1.pt::https://h/a.zip"),
    ],
)
def test_a_url_is_shown_with_its_whole_path_and_no_secret(url, shown):
    assert locations.display_name(url) == shown


@pytest.mark.parametrize("start", ["simplecache::", "zip://m::"])
def test_a_chain_follows_a_redirect_to_the_letter_and_without_credentials(web, other, start):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("m")
    path = f"/{'a.zip' if 'zip' in start else 'm'}?sig=a%2Fb%7E"
    web.answer = lambda request: (302, {"Location": other.url + request.path}, b"")
    own = {"headers": {"X-Key": "secret"}, "client_kwargs": {"cookies": {"a": "secret"}}}
    assert_same(ptfile.load(start + web.url + path, storage_options={"http": own}), TREE)
    assert all(headers["X-Key"] == "secret" for _, headers in web.requests)
    assert {asked for asked, _ in other.requests} == {path} and "secret" not in str(other.requests)


def test_plain_options_reach_the_store_behind_a_cache(web):
    options = {"headers": {"X-Key": "mine"}, "cache_storage": "cache"}
    assert_same(ptfile.load(f"simplecache::{web.url}/m", storage_options=options), TREE)
    assert all(headers["X-Key"] == "mine" for _, headers in web.requests) and os.listdir("cache")
