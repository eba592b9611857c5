"""Chooses the store that serves a URL, by its scheme."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ptfile.errors import EXTRAS, UsageError, require
from ptfile.sources.locations import StorageOptions, display_name, is_web
from ptfile.sources.remote.credentials import same_origin
from ptfile.sources.remote.failures import cleaned
from ptfile.sources.remote.hub import HubCache, HubStore, is_offline
from ptfile.sources.remote.routing import options_for
from ptfile.sources.remote.stores import GoogleStore, S3Store, Store, mask_marks
from ptfile.sources.remote.web import WebStore, escaped

if TYPE_CHECKING:
    from aiohttp import ClientRequest
    from fsspec import AbstractFileSystem
    from yarl import URL

_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub"}


def store_for(url: str, options: StorageOptions) -> Store:
    scheme = re.split("://|::", url, maxsplit=1)[0].lower()
    # A store's own package is asked for first, since its extra brings fsspec too.
    extra = ""
    for link in re.findall(r"(?:^|::)(\w+)://", url.lower()):
        if link in _PACKAGES:
            require(_PACKAGES[link], f"{link}://")
            extra = EXTRAS[_PACKAGES[link]]
    fsspec = require("fsspec", "a URL", extra=extra)
    options = options_for(url, options or {}, {*fsspec.available_protocols(), *fsspec.registry})
    if scheme in ("http", "https"):
        return WebStore(options)
    if scheme == "hf" and is_offline():
        return HubCache(fsspec.filesystem("file"), scheme)
    fs = _file_system(fsspec, mask_marks(url), guarded(url, options))
    if scheme == "hf":
        return HubStore(fs, scheme)
    kind = {"s3fs": S3Store, "gcsfs": GoogleStore}.get(_PACKAGES.get(scheme, ""), Store)
    return kind(fs, scheme)


def _file_system(fsspec: ModuleType, url: str, options: Mapping[str, object]) -> AbstractFileSystem:
    try:
        return fsspec.core.url_to_fs(url, **options)[0]
    except (ImportError, ValueError, TypeError) as error:
        problem = cleaned(str(error))
    raise UsageError(f"fsspec cannot open it: {problem}", file=display_name(url))


@dataclass(frozen=True)  # fsspec tells its cached file systems apart by their options' repr
class _Requests:
    """Builds each request of a session, with nothing of the caller's for another origin."""

    home: str
    build: Callable[..., ClientRequest]

    def __call__(self, method: str, url: URL, **parts: Any) -> ClientRequest:
        if not same_origin(self.home, str(url)):
            headers = parts["headers"]
            kept = {name: headers[name] for name in ("Range", "Accept-Encoding") if name in headers}
            parts |= {"headers": kept, "auth": None, "cookies": None, "server_hostname": None}
        return self.build(method, url, **parts)


def guarded(url: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """A chain's options, so set that a link to a web server follows redirects as `WebStore` does.

    Inside a chain, fsspec makes the requests and aiohttp follows the redirects.
    """
    link = next(filter(is_web, url.split("::")), None)
    if link is None:
        return options
    aiohttp = require("aiohttp", "an http(s) URL")
    scheme = link.partition("://")[0].lower()
    own = options.get(scheme, {})
    client = {"requote_redirect_url": False, **own.get("client_kwargs", {})}
    home = "/".join(link.split("/")[:3])
    client["request_class"] = _Requests(home, client.get("request_class", aiohttp.ClientRequest))
    return {**options, scheme: {"encoded": escaped(link) == link, **own, "client_kwargs": client}}
