"""HTTP, on fsspec's session but with our own requests and redirects.

fsspec's own calls hide the status, accept a whole body for a range, and rewrite signed queries.
aiohttp's redirects rewrite them too, and take the caller's headers to other servers.
"""

from __future__ import annotations

import contextlib
import re
import string
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote, urljoin, urlsplit
from weakref import WeakValueDictionary

from ptfile.errors import UsageError, require, warn
from ptfile.sources.base import Source
from ptfile.sources.files import spool
from ptfile.sources.locations import display_name, is_web
from ptfile.sources.remote import bodies
from ptfile.sources.remote.credentials import PRIVATE_OPTIONS, Credentials, same_origin
from ptfile.sources.remote.failures import RemoteError, Transient, for_reply, read_only
from ptfile.sources.remote.stores import Reply, Store, ranged_reply

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession

CONNECT_SECONDS, SILENT_SECONDS = 20, 60
MOST_REDIRECTS = 10
_REDIRECTS, _ANSWERS = (301, 302, 303, 307, 308), (200, 206, 416)
_VALIDATORS = ("ETag", "Last-Modified", "x-goog-generation", "x-amz-version-id", "Repr-Digest")
T = TypeVar("T")


class _KnownUrl:
    """What earlier replies have told of one URL."""

    def __init__(self, target: str | None = None) -> None:
        self.target = target  # where its redirects end
        self.resolving, self.downloading = threading.Lock(), threading.Lock()
        self.downloads: WeakValueDictionary[str, Source] = WeakValueDictionary()
        self._validators: dict[str, str] | None = None
        self._comparing = threading.Lock()

    def version(self, headers: Mapping[str, str]) -> str:
        """That of the first reply, if the best validator in common shows it to be the same."""
        found = {name: headers[name].removeprefix("W/") for name in _VALIDATORS if name in headers}
        with self._comparing:
            if self._validators is None:
                self._validators = found
            known = self._validators
            shared = next((name for name in found if name in known), None)
            if shared is None:
                return next(iter(found.values()), "")
            if found[shared] != known[shared]:
                return found[shared]
            self._validators = known | {n: v for n, v in found.items() if n not in known}
            return next(iter(known.values()))


class WebStore(Store):
    def __init__(self, options: Mapping[str, Any]) -> None:
        aiohttp = require("aiohttp", "an http(s) URL")
        from fsspec.implementations.http import HTTPFileSystem

        client = options.get("client_kwargs", {})
        self._credentials = Credentials(options, client)
        session = {name: value for name, value in client.items() if name not in PRIVATE_OPTIONS}
        # With trust_env, aiohttp refuses a token for any host that netrc names.
        session |= {"trust_env": False, "auto_decompress": False}
        rest = {n: v for n, v in options.items() if n not in ("timeout", *PRIVATE_OPTIONS)}
        super().__init__(HTTPFileSystem(**(rest | {"client_kwargs": session})), "http")
        timeout = options.get("timeout", client.get("timeout", SILENT_SECONDS))
        if isinstance(timeout, int | float):  # of silence: a whole download may take hours
            connect = min(timeout, CONNECT_SECONDS)
            timeout = aiohttp.ClientTimeout(sock_connect=connect, sock_read=timeout)
        self._follows = options.get("allow_redirects", True)
        self._request = {"timeout": timeout, **self.fs.kwargs}
        self._request |= {"allow_redirects": False, "raise_for_status": False}
        self._files: dict[str, _KnownUrl] = {}
        self._abroad = self.fs
        if options.get("get_client"):
            bare = partial(_bare_session, self.fs.set_session)
            self._abroad = HTTPFileSystem(get_client=bare, skip_instance_cache=True)

    def _wait(self, function: Callable[..., Awaitable[T]], *args: object) -> T:
        from fsspec.asyn import sync

        result: T = sync(self.fs.loop, function, *args)
        return result

    def fetch(self, url: str, start: int, stop: int) -> Reply:
        url = escaped(url)
        try:
            _ = urlsplit(url).port
        except ValueError:  # its message would quote the start of a password
            problem = "its host or port is not valid; in a password, write # as %23 and ? as %3F"
            raise UsageError(problem) from None
        file = self._files.setdefault(url, _KnownUrl())
        response = self._respond(file, url, f"bytes={start}-{stop - 1}")
        try:
            if response.status not in _ANSWERS:
                raise self._refusal(url, response)
            return self._reply(file, url, response, start, stop)
        finally:
            self._release(response)

    def target(self, url: str) -> str | None:
        """Where the redirects of a URL that was fetched end."""
        return self._files[escaped(url)].target

    def try_first(self, url: str, target: str) -> None:
        self._files.setdefault(escaped(url), _KnownUrl(target))

    def _respond(self, file: _KnownUrl, url: str, span: str) -> ClientResponse:
        """Redirects are followed once, and again when their target fails: the hub counts them."""
        target = file.target
        if target is not None and target != url:
            try:
                response = self._follow(url, target, span)[1]
            except Exception:
                file.target = None
                raise
            if response.status in _ANSWERS or response.status == 429:
                return response
            self._release(response)  # stores refuse an expired link with many a status
        if target != url:
            with file.resolving:
                if file.target is None or file.target is target:
                    file.target = None
                    address, response = self._follow(url, url, span)
                    if response.status in _ANSWERS:
                        file.target = address
                    return response
        return self._follow(url, file.target or url, span)[1]

    def _follow(self, url: str, address: str, span: str) -> tuple[str, ClientResponse]:
        for _ in range(MOST_REDIRECTS + 1):
            fs = self.fs if same_origin(url, address) else self._abroad
            session: ClientSession = self._wait(fs.set_session)
            own = self._credentials.request(url, address, has_login=_has_login(session))
            request = self._request | own
            request["headers"] |= {"Range": span, "Accept-Encoding": "identity"}
            response = self._wait(self._get, session, address, request)
            location = response.headers.get("Location")
            if response.status not in _REDIRECTS or not location or not self._follows:
                return address, response
            self._release(response)
            location = quote(location, safe=string.punctuation, errors="surrogateescape")
            address = urljoin(address, location).partition("#")[0]
            if not is_web(address):
                raise RemoteError("the server redirects to an address that is not http(s)")
        raise RemoteError(f"the server redirects more than {MOST_REDIRECTS} times")

    async def _get(
        self, session: ClientSession, address: str, request: dict[str, Any]
    ) -> ClientResponse:
        from yarl import URL

        without_login = URL(re.sub(r"^(\w+://)[^/?]*@", r"\1", address), encoded=True)
        return await session.get(without_login, **request)

    def _release(self, response: ClientResponse) -> None:
        async def release() -> None:
            response.release()  # it closes a connection that has a body left to read

        self._wait(release)

    def _refusal(self, url: str, response: ClientResponse) -> Exception:
        headers = {
            name.lower(): ", ".join(response.headers.getall(name)) for name in response.headers
        }
        reason = headers.pop("x-error-message", "")
        if not reason:
            with contextlib.suppress(Exception):  # the status matters more than a broken body
                reason = bodies.reason(bodies.head(self._body(response), 4096))
        reason = ": ".join(filter(None, (headers.pop("x-error-code", ""), reason)))
        sent = response.request_info.headers.items()
        reason = self._credentials.scrub(reason, sent, url, str(response.url))
        return for_reply(response.status, headers, reason)

    def _reply(
        self, file: _KnownUrl, url: str, response: ClientResponse, start: int, stop: int
    ) -> Reply:
        version = file.version(response.headers)
        content_range = response.headers.get("Content-Range", "")
        if response.status == 416:  # it is empty, or has shrunk
            size = re.search(r"/(\d+)", content_range)
            return Reply(b"", int(size[1]) if size else 0, version)
        encoding = response.headers.get("Content-Encoding", "").strip().lower()
        span = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", content_range.strip())
        stated = int(span[2]) + 1 - int(span[1]) if span else 0
        # Some servers say 200 of a range, too.
        if response.status == 206 or (span and stated < int(span[3])):
            if span is None or int(span[1]) != start or not 0 < stated <= int(span[3]) - start:
                raise RemoteError("the server answered with another range than the one asked for")
            if not encoding and (response.content_length or 0) > stated:
                raise RemoteError("the server sent more bytes than the range that it named")
            data = bodies.part(self._body(response), encoding, stated, stop - start)
            named = f"bytes {start}-{start + len(data) - 1}/{span[3]}"
            return ranged_reply(data, named, start, version)
        with file.downloading:  # the threads that were all sent the whole file share one
            whole = file.downloads.get(version)
            if whole is None or whole.closed:
                pieces = bodies.whole(self._body(response), encoding)
                whole = file.downloads[version] = spool(pieces, display_name(url))
                if whole.size > stop - start and not _is_page(whole.peek(0, 100)):
                    problem = "the server ignores Range requests, so all of it was downloaded"
                    warn(f"{whole.name}: {problem}")
        return Reply(whole.peek(start, stop - start), whole.size, version, whole)

    def _body(self, response: ClientResponse) -> Iterator[bytes]:
        async def read() -> bytes:
            pieces, size = [], 0
            while size < bodies.PIECE and (piece := await response.content.readany()):
                pieces.append(piece)
                size += len(piece)
            return b"".join(pieces)

        received = 0
        while piece := self._wait(read):
            received += len(piece)
            yield piece
        if received < (response.content_length or 0):
            raise Transient("a short reply")

    def exists(self, url: str) -> bool:
        raise read_only(url)

    def files(self, url: str) -> None:
        return None

    def glob(self, url: str) -> list[str]:
        raise RemoteError(
            "a web server cannot list its files; name each one", file=display_name(url)
        )


def escaped(url: str) -> str:
    """What is already escaped stays as it is, or a signature would no longer match."""
    return quote(url.partition("#")[0], safe="%/:=&?~+!$,;'@()*[]|")


async def _bare_session(
    callers: Callable[[], Awaitable[ClientSession]], **_: object
) -> ClientSession:
    """The connections and certificates of the caller's session, without what it adds to requests."""
    from aiohttp import ClientSession

    connector = getattr(await callers(), "connector", None)  # a wrapper may have none
    return ClientSession(connector=connector, connector_owner=not connector, auto_decompress=False)


def _has_login(session: ClientSession) -> bool:
    return bool(getattr(session, "auth", None)) or "Authorization" in getattr(
        session, "headers", ()
    )


def _is_page(head: bytes) -> bool:
    return head.lstrip().startswith(b"<")
