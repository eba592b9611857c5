"""Tells whether a URL is a file or a folder, and opens it as that."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from urllib.parse import unquote

from ptfile.errors import NotACheckpointError, UsageError
from ptfile.sources.base import Source
from ptfile.sources.folders import Folder, inside, whole_file
from ptfile.sources.locations import (
    StorageOptions,
    child,
    display_name,
    is_web,
    split_url,
)
from ptfile.sources.records import Record
from ptfile.sources.remote.failures import RemoteNotFoundError
from ptfile.sources.remote.source import RemoteSource, usable_store
from ptfile.sources.remote.stores import lacks_right
from ptfile.text import quoted

Own = Callable[[Source], Source]
_HUB_PAGE = re.compile(
    r"https?://(?:www\.)?(?:huggingface|hf)\.co/((?:datasets/|spaces/)?[\w.-]+(?:/[\w.-]+)??)"
    r"(?:/(blob|tree)/([^/]+)(/.+?)?)?/?"
)
_HTML = re.compile(rb"(?i)\s*<(!doctype html|html)")


class RemoteFolder(Folder):
    """It is listed only for a caller who needs every name. Until then each is asked for."""

    def __init__(self, url: str, options: StorageOptions, own: Own) -> None:
        self.name, self._url, self._options, self._own = display_name(url), url, options, own
        self._store = usable_store(None, url, options)
        self.is_partial = self._store.is_partial
        self._records: dict[str, Record | None] = {}
        self._listing: dict[str, None] | None = None
        self._is_listed = False
        self._refused: set[str] = set()
        self.refusal: PermissionError | None = None  # the first that was taken for a no

    def files(self) -> Collection[str]:
        if not self._is_listed:
            try:
                names = usable_store(self._store, self._url, self._options).files(self._url)
                self._listing = None if names is None else dict.fromkeys(names)
            except PermissionError as error:
                self._put_up_with(error)
            self._is_listed = True
        return self._listing or ()

    def has(self, name: str) -> bool:
        """A guess at a name, for which 403 means no. For a `record` that is needed, it does not."""
        if self._listing is not None:
            return name in self._listing
        try:
            return name not in self._refused and super().has(name)
        except PermissionError as error:
            self._put_up_with(error)
            self._refused.add(name)
            return False

    def _put_up_with(self, error: PermissionError) -> None:
        if not lacks_right(error):
            raise error
        self.refusal = self.refusal or error

    def record(self, name: str) -> Record | None:
        if inside(name, self.name) not in self._records:
            found = None
            if self._listing is None or name in self._listing:
                with suppress(RemoteNotFoundError):
                    source = RemoteSource(child(self._url, name), self._options, None, self._store)
                    found = whole_file(self._own(source), name)
            self._records[name] = found
        return self._records[name]


def open_url(
    url: str, options: StorageOptions, own: Own, suffixes: tuple[str, ...], marks: Collection[str]
) -> Source | Folder:
    """`marks` are the files by which a folder that cannot be listed is recognised."""
    path, source, refusal = split_url(url)[0], None, None
    _refuse_hub_page(url)
    is_web_file = path.startswith("http") and path.endswith((*suffixes, ".json"))
    try:
        if not path.endswith("/"):
            source = own(RemoteSource(url, options))
            _refuse_page_about_file(source, url)
            # A web server may answer for a folder with a page of links.
            if path.endswith(suffixes) or b"<a href" not in source.peek(0, 4096).lower():
                return source
    except RemoteNotFoundError:
        if is_web_file:
            raise
    except PermissionError as error:
        if is_web_file or not lacks_right(error):
            raise
        refusal = error
    folder = RemoteFolder(url, options, own)
    if folder.files() or any(map(folder.has, marks)):
        return folder
    if source is not None:
        return source
    if refusal := refusal or folder.refusal:
        raise refusal
    raise RemoteNotFoundError(folder._store.not_found, file=folder.name)


def _refuse_hub_page(url: str) -> None:
    """Refuse the address of a page of the Hugging Face hub, and give that of what it shows."""
    shown = display_name(url)
    if not (page := _HUB_PAGE.fullmatch(shown)):
        return
    repository, kind, revision, path = page.groups("")
    revision = "" if revision in ("", "main") else f"@{revision}"
    advice = f"write {quoted(f'hf://{repository}{revision}{unquote(path)}')}"
    if kind == "blob":
        advice += f", or {shown.replace('/blob/', '/resolve/', 1)}"
    problem = "this is the address of an HTML page of the hub, not of a checkpoint"
    raise UsageError(problem, advice=advice, file=shown)


def _refuse_page_about_file(source: Source, url: str) -> None:
    """Refuse the page that GitHub, GitLab or a mirror of the hub shows for a file."""
    shown = display_name(url)
    if is_web(url) and "/blob/" in shown and _HTML.match(source.peek(0, 4096)):
        step = "/raw/" if re.search(r"://(www\.)?github\.com/|/-/blob/", shown) else "/resolve/"
        raise NotACheckpointError(
            "this is an HTML page about the file, not a checkpoint",
            advice=f"write {shown.replace('/blob/', step, 1)}",
            file=shown,
        )


def parent_of(url: str, options: StorageOptions, own: Own) -> tuple[Folder, str]:
    path, rest = split_url(url)
    parent, _, name = path.rpartition("/")
    if is_web(path):  # its folder quotes names again
        name = unquote(name, errors="surrogateescape")
    return RemoteFolder(
        (parent + "/" if parent.endswith(":/") else parent) + rest, options, own
    ), name
