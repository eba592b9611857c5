"""What a caller may name as a source or target, and how it is named in messages."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import IO, Any, TypeAlias

Location: TypeAlias = str | os.PathLike[str] | IO[bytes]
OneSource: TypeAlias = Location | bytes | bytearray | memoryview
AnySource: TypeAlias = OneSource | Sequence[OneSource]
StorageOptions: TypeAlias = Mapping[str, Any] | None

# In a store, ? and # are part of a name, unless an object's version or a secret follows.
_STORE_QUERY = (
    r"\?(?:[^?/]*&)?(?i:versionid=|generation=\d+(?:&|$)|sig=|[\w-]*(?:signature|token|credential)=)"
    r"|#\d{16}$"
)


def is_url(location: object) -> bool:
    if not isinstance(location, str) or "://" not in location or _is_file_url(location):
        return False
    return re.match(r"[A-Za-z][\w+.:-]+://", location) is not None


def is_web(url: str) -> bool:
    """Whether it is http(s), perhaps behind a cache. Other stores take their names unescaped."""
    return re.match(r"(\w+::)*https?://", url, re.IGNORECASE) is not None


def _is_file_url(text: str) -> bool:
    return text[:7].lower() == "file://"


def local_path(location: str | os.PathLike[str]) -> str:
    text = os.fsdecode(location)
    if not _is_file_url(text):
        return text
    from urllib.parse import unquote_to_bytes

    path = re.sub(r"(?i)^localhost(?=/)", "", text[7:])
    path = os.fsdecode(unquote_to_bytes(os.fsencode(path)))
    if sys.platform == "win32":
        if drive := re.match(r"/?([A-Za-z])[:|]", path):
            path = f"{drive[1]}:{path[drive.end() :]}"
        elif not path.startswith(("/", "\\", ".")):
            path = f"//{path}"  # a server's share
        return path.replace("/", "\\")
    return path


def without_secrets(text: str) -> str:
    """Cut passwords and query strings, where signatures and tokens live, out of any URLs."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)


def display_name(location: object) -> str:
    if isinstance(location, str | os.PathLike):
        text = os.fsdecode(location)
        return _shown_url(text) if is_url(text) else text
    if isinstance(location, list | tuple):
        more = f" (+{len(location) - 1} more)" if len(location) > 1 else ""
        return display_name(location[0]) + more if location else "<no files>"
    if isinstance(location, bytes | bytearray | memoryview):
        return "<bytes>"
    name = getattr(location, "name", None)
    return display_name(name) if isinstance(name, str) else "<file object>"


def _shown_url(url: str) -> str:
    # The login goes first, since a password may hold a # or a ?. A host and a query are no login.
    rest, links = re.sub(r"(?<=://)(?![^/?@:]*(:\d+)?\?)[^/]*@", "", url), []
    while True:
        link, rest = split_url(rest)
        links.append(link)
        if not rest.startswith("::"):
            return "::".join(links)
        rest = rest[2:]


def child(folder: str, name: str) -> str:
    """A file in a folder, local or remote."""
    if not is_url(folder):
        return os.path.join(local_path(folder), *name.split("/"))
    path, rest = split_url(folder)
    if is_web(path):
        from urllib.parse import quote

        name = quote(name, errors="surrogatepass")
    return f"{path.rstrip('/')}/{name}{rest}"


def split_name(file: str | os.PathLike[str]) -> tuple[str, str]:
    """Split a file, local or remote, into the folder and the name that `child` would join."""
    if not is_url(file):
        return os.path.split(local_path(file))
    path, rest = split_url(os.fsdecode(file))
    folder, _, name = path.rpartition("/")
    if is_web(path):
        from urllib.parse import unquote

        name = unquote(name, errors="surrogatepass")
    return folder + rest, name


def split_url(url: str) -> tuple[str, str]:
    """Up to the end of the path, and what follows it: a query, or the rest of an fsspec chain."""
    query = "[?#]" if is_web(url) else _STORE_QUERY
    found = re.match(rf".*?://.*?(?={query}|::\w+://|$)", url, re.DOTALL)
    return (url[: found.end()], url[found.end() :]) if found else (url, "")


def list_locations(locations: Any) -> list[Any]:
    """Give an option that takes no location, one or several as a list."""
    if isinstance(locations, list | tuple):
        return list(locations)
    return [] if locations is None else [locations]
