"""One request for one range, on each kind of store. A reply always says which version it is of."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ptfile.errors import warn
from ptfile.sources.base import Source
from ptfile.sources.files import spool
from ptfile.sources.locations import display_name, is_web, split_url
from ptfile.sources.remote.failures import RemoteError, RemoteNotFoundError, retrying

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_PIECE = 8 << 20
_BAD_CREDENTIAL = re.compile(
    "HTTP 401|InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|InvalidToken|NoCredentials"
    "|Unable to locate credentials"
)

# Private-use characters, which no parser of URLs takes for the start of a query or a fragment.
_MASKS = str.maketrans("?#", "\uf03f\uf023")
_UNMASKS = {mask: mark for mark, mask in _MASKS.items()}


def mask_marks(url: str) -> str:
    """Hide each ? and # of a name from fsspec, some of whose back ends would cut the name there."""
    if is_web(url) or "::" in url:
        return url
    name, query = split_url(url)
    steps = name.split("/", 3)
    return "/".join([*steps[:3], *(path.translate(_MASKS) for path in steps[3:])]) + query


class StreamingBody(Protocol):
    async def read(self, most: int, /) -> bytes: ...

    def close(self) -> None: ...


class Reply(NamedTuple):
    data: bytes
    size: int  # of the whole file
    version: str
    download: Source | None = None  # all of it, from a server that ignores ranges


def lacks_right(error: OSError) -> bool:
    """Whether a refusal is of this one request, and not of the credentials.

    Without the right to list, that is also how S3 and Google answer for an absent key.
    """
    return isinstance(error, PermissionError) and not _BAD_CREDENTIAL.search(str(error))


class Store:
    """Any fsspec file system. It cannot tie a read to a version, so it asks again afterwards."""

    commits_late = False  # a file that is being written is invisible until it is committed
    is_partial = False  # it has only some of the files of the store that it stands in for
    not_found = "not found (HTTP 404); check the address"

    def __init__(self, fs: AbstractFileSystem, scheme: str) -> None:
        self.fs, self._scheme = fs, scheme

    def path(self, url: str) -> str:
        from fsspec.core import strip_protocol

        own = re.sub(r"^(\w+::)+", "", url).partition("::")[0]  # a cache has no path of its own
        return str(strip_protocol(mask_marks(own))).translate(_UNMASKS)

    def _url(self, path: str, like: str) -> str:
        """A path that a listing gave, as a URL with the host and chain of `like`."""
        head, mark, chain = like.partition("::")
        own = self.path(like).strip("/")
        start = head.rfind(own) if own else len(head)
        prefix = head[:start] if start >= 0 else f"{self._scheme}://"
        return f"{prefix}{path.lstrip('/')}{mark}{chain}"

    def fetch(self, url: str, start: int, stop: int) -> Reply:
        """The bytes of the range that exist, in one attempt."""
        path = self.path(url)
        size = self._info(path)["size"]
        data = self.fs.cat_file(path, start=start, end=min(stop, size)) if start < size else b""
        after = self._info(path)
        fields = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")
        return Reply(data, after["size"], repr([after.get(field) for field in fields]))

    def expect(self, url: str, version: str) -> None:
        """Says that only this version of the file is of any use, which may save a request."""

    def _info(self, path: str) -> dict[str, Any]:
        self.fs.invalidate_cache(path)
        info: dict[str, Any] = self.fs.info(path)
        if info["type"] == "directory":
            raise FileNotFoundError
        return info

    def exists(self, url: str) -> bool:
        try:
            retrying(lambda: self.fetch(url, 0, 1), url)
        except RemoteNotFoundError:
            return False
        return True

    def presence(self, url: str) -> bool | None:
        """Like `exists`, but None if we have no right to know."""
        try:
            return self.exists(url)
        except PermissionError as error:
            if not lacks_right(error):
                raise
        return None

    def files(self, url: str) -> list[str] | None:
        """The names under a folder, at any depth; None if the store cannot list."""
        root = self.path(url).rstrip("/")
        self.fs.invalidate_cache()
        try:
            found = retrying(lambda: self.fs.find(root), url)
        except RemoteNotFoundError:
            return []
        skip = root.lstrip("/")
        if skip:
            skip += "/"
        names = [path.lstrip("/") for path in found if not path.endswith("/")]
        return [name.removeprefix(skip) for name in names if name.startswith(skip)]

    def rename(self, old: str, new: str) -> None:
        """Move one file, by its path. fsspec's general `mv` would take that for a glob."""
        from fsspec import AbstractFileSystem

        if getattr(self.fs.mv, "__func__", None) is AbstractFileSystem.mv:
            self.fs.cp_file(old, new)
            self.fs.rm_file(old)
        else:
            self.fs.mv(old, new)

    def glob(self, url: str) -> list[str]:
        self.fs.invalidate_cache()
        return [
            self._url(path, url) for path in retrying(lambda: self.fs.glob(self.path(url)), url)
        ]


def ranged_reply(data: bytes, content_range: str, start: int, version: str) -> Reply:
    found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", content_range.strip())
    if found is None or int(found[1]) != start:
        raise RemoteError("the server answered with another range than the one asked for")
    if len(data) > int(found[2]) + 1 - start:
        raise RemoteError("the server sent more bytes than the range that it named")
    return Reply(data, int(found[3]), version)


def _whole_reply(pieces: Iterable[bytes], url: str, start: int, stop: int, version: str) -> Reply:
    whole = spool(pieces, display_name(url))
    if whole.size > stop > 1:  # asking whether it exists reads one byte
        warn(f"{whole.name}: the store ignores Range requests for it, so all of it was downloaded")
    return Reply(whole.peek(start, stop - start), whole.size, version, whole)


class S3Store(Store):
    commits_late = True

    def fetch(self, url: str, start: int, stop: int) -> Reply:
        bucket, key, version = self.fs.split_path(url)
        if not key:
            raise FileNotFoundError
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}"}
        if version:
            request["VersionId"] = version
        try:
            response = self.fs.call_s3("get_object", **request, **self.fs.req_kw)
        except OSError as error:
            if "InvalidRange" not in str(error.__cause__):
                raise
            return Reply(b"", self._info(self.path(url))["size"], "")  # it is empty, or has shrunk
        version = response.get("ETag") or str(response.get("LastModified", ""))
        # S3 never decodes: a range is of the stored bytes, whatever their Content-Encoding.
        pieces = self._pieces(response["Body"])
        if "ContentRange" not in response:
            return _whole_reply(pieces, url, start, stop, version)
        return ranged_reply(b"".join(pieces), response["ContentRange"], start, version)

    def _pieces(self, body: StreamingBody) -> Iterator[bytes]:
        from fsspec.asyn import sync

        async def read() -> bytes:
            # Each call crosses to fsspec's thread, so it brings more than one packet.
            pieces, size = [], 0
            while size < _PIECE and (piece := await body.read(_PIECE)):
                pieces.append(piece)
                size += len(piece)
            return b"".join(pieces)

        try:
            while piece := sync(self.fs.loop, read):
                yield piece
        finally:
            self.fs.loop.call_soon_threadsafe(body.close)


class GoogleStore(Store):
    commits_late = True

    def fetch(self, url: str, start: int, stop: int) -> Reply:
        if not self.fs.split_path(url)[1]:
            raise FileNotFoundError
        address, plain = self.fs.url(self.path(url)), {"Accept-Encoding": "identity"}
        try:
            wanted = plain | {"Range": f"bytes={start}-{stop - 1}"}
            headers, data = self.fs.call("GET", address, headers=wanted)
            is_encoded = headers.get("Content-Encoding", "identity") != "identity"
            if is_encoded and "Content-Range" in headers:
                # Marked no-transform, it is sent as stored, and only all of it can be decoded.
                headers, data = self.fs.call("GET", address, headers=plain)
        except Exception as error:
            if getattr(error, "code", None) != 416:
                raise
            return Reply(b"", self._info(self.path(url))["size"], "")
        version = headers.get("x-goog-generation") or headers.get("ETag")
        version = version or headers.get("Last-Modified", "")
        if "Content-Range" not in headers:  # Google unpacks a gzip-encoded object, all of it
            return _whole_reply([data], url, start, stop, version)
        return ranged_reply(data, headers["Content-Range"], start, version)
