"""The Hugging Face hub: listed by its file system, read over plain HTTP, written by commits."""

from __future__ import annotations

import contextlib
import glob
import os
import posixpath
import re
import tempfile
import threading
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, unquote

from ptfile.errors import UsageError
from ptfile.sources.base import Buffer
from ptfile.sources.leftovers import ASIDE, HiddenFiles, hidden_files_in
from ptfile.sources.locations import display_name
from ptfile.sources.output import Output, target_exists
from ptfile.sources.remote.failures import RemoteNotFoundError, retrying
from ptfile.sources.remote.stores import Reply, Store
from ptfile.sources.remote.web import WebStore
from ptfile.text import listing

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

MOST_LINKS = 1024
# Where the hub sent us, by address, login and version, for the tensors that a worker unpickles.
# A newly opened file always asks the hub: an old link would lead to an old version.
_links: dict[tuple[str, str | None, str], str] = {}
_ADDRESS = (
    r"(?is)hf://(?:(?P<kind>models|datasets|spaces|kernels|buckets)/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?/?(?P<path>.*)"
)


class _HubPath(NamedTuple):
    repository: str
    kind: str  # "model", "dataset", "space" or "bucket"
    revision: str | None
    path: str


class HubStore(Store):
    def __init__(self, fs: AbstractFileSystem, scheme: str) -> None:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined,unused-ignore]

        super().__init__(fs, scheme)
        headers = build_hf_headers(token=fs.token)
        self._web, self._login = WebStore({"headers": headers}), headers.get("authorization")

    def path(self, url: str) -> str:
        return super().path(url).removeprefix("models/")  # as the client's listings spell it

    def place(self, url: str) -> _HubPath:
        found = retrying(lambda: self.fs.resolve_path(self.path(url)), url)
        if hasattr(found, "bucket_id"):
            return _HubPath(found.bucket_id, "bucket", None, found.path)
        return _HubPath(found.repo_id, found.repo_type, found.revision, found.path_in_repo)

    def _address(self, url: str) -> str:
        repository, kind, revision, path = self.place(url)
        if not path:
            raise FileNotFoundError
        section = "" if kind == "model" else f"{kind}s/"
        version = f"{quote(revision, safe='')}/" if revision else ""
        return f"{self.fs.endpoint}/{section}{repository}/resolve/{version}{quote(path)}"

    def expect(self, url: str, version: str) -> None:
        address = self._address(url)
        if target := _links.get((address, self._login, version)):
            self._web.try_first(address, target)

    def fetch(self, url: str, start: int, stop: int) -> Reply:
        address = self._address(url)
        reply = self._web.fetch(address, start, stop)
        if reply.version and (target := self._web.target(address)):
            if len(_links) >= MOST_LINKS:
                _links.clear()  # one step, so it needs no lock that a fork could leave held
            _links[address, self._login, reply.version] = target
        return reply

    def files(self, url: str) -> list[str] | None:
        self.place(url)  # an absent repository or revision is no empty folder
        return super().files(url)

    def commit(self, place: _HubPath, files: dict[str, str]) -> None:
        """`files` gives a local file for each path in the repository of `place`."""
        from huggingface_hub import CommitOperationAdd, HfApi

        api = HfApi(endpoint=self.fs.endpoint, token=self.fs.token)
        if place.kind == "bucket":
            api.batch_bucket_files(place.repository, add=[(files[path], path) for path in files])
            return
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        additions = [CommitOperationAdd(path, local) for path, local in files.items()]
        api.preupload_lfs_files(
            place.repository,
            additions,
            repo_type=place.kind,
            revision=place.revision,
            free_memory=False,
        )
        # The client would leave these out of the commit, and say so only in its log.
        if ignored := [each.path_in_repo for each in additions if each._should_ignore]:
            raise UsageError(
                f"the repository's .gitignore covers {listing(ignored)}, which the hub would drop",
                advice="choose another path, or change the .gitignore",
            )
        api.create_commit(
            place.repository,
            additions,
            commit_message=f"Upload {place.path}{more} with ptfile",
            repo_type=place.kind,
            revision=place.revision,
        )


def is_offline() -> bool:
    """Whether the hub's client is told to make no request, as by HF_HUB_OFFLINE."""
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


class HubCache(Store):
    """The files that the hub's client has downloaded, which stand in for the hub offline."""

    is_partial = True
    not_found = (
        "it is not in the hub's local cache, and HF_HUB_OFFLINE is set; unset that to fetch it"
    )

    def _locate(self, url: str) -> tuple[str, str]:
        """Find the folder of the revision that a URL names, and the path in that folder."""
        from huggingface_hub import constants

        if not (address := re.fullmatch(_ADDRESS, url)):
            raise UsageError("it names no repository, as hf://OWNER/NAME does", file=url)
        name = f"{address['kind'] or 'models'}/{address['repository']}".replace("/", "--")
        home = os.path.join(constants.HF_HUB_CACHE, name)
        revision = unquote(address["revision"] or "main")
        with contextlib.suppress(OSError), open(os.path.join(home, "refs", revision)) as ref:
            revision = ref.read().strip() or revision  # a killed download may leave it empty
        return self.fs._strip_protocol(os.path.join(home, "snapshots", revision)), address["path"]

    def path(self, url: str) -> str:
        return "/".join(self._locate(url))

    def glob(self, url: str) -> list[str]:
        snapshot, pattern = self._locate(url)
        found = self.fs.glob(f"{glob.escape(snapshot)}/{pattern}")
        return [url.removesuffix(pattern) + path.removeprefix(f"{snapshot}/") for path in found]

    def fetch(self, url: str, start: int, stop: int) -> Reply:
        if not os.path.isfile(self.path(url)):
            raise RemoteNotFoundError(self.not_found)
        return super().fetch(url, start, stop)


class _PendingUploads(threading.local):
    """The uploads that this thread has written, and neither committed nor discarded."""

    def __init__(self) -> None:
        self.uploads: list[HubUpload] = []


_finished = _PendingUploads()


class HubUpload(Output):
    """The hub needs a file's digest before its bytes, so the file is written locally first.

    All the files of a set are finished before any is committed. The first commit takes them all,
    so the repository never shows a part of a set, and nothing has to be vacated or retracted.
    """

    def __init__(self, url: str, store: HubStore, *, replace: bool = True) -> None:
        self._url, self._store, self._replace = url, store, replace
        self._place = store.place(url)
        if not self._place.path:
            raise UsageError("the target is a repository; name a file", file=display_name(url))
        self._folder = self._place._replace(path=posixpath.dirname(self._place.path))
        self._hidden: HiddenFiles | None = hidden_files_in(tempfile.gettempdir())
        descriptor, self._aside = tempfile.mkstemp(self._hidden.claim() + ASIDE, "ptfile-")
        self._file = os.fdopen(descriptor, "wb")

    def write(self, data: Buffer) -> None:
        self._file.write(data)

    def finish(self) -> None:
        if not self._file.closed:
            self._file.close()
            _finished.uploads.append(self)

    def commit(self) -> None:
        self.finish()
        if self not in _finished.uploads:
            return
        uploads = [upload for upload in _finished.uploads if upload._folder == self._folder]
        for upload in uploads:
            if not upload._replace and self._store.exists(upload._url):
                raise target_exists(display_name(upload._url))
        files = {upload._place.path: upload._aside for upload in uploads}
        retrying(lambda: self._store.commit(self._place, files), self._url)
        self._store.fs.invalidate_cache()
        for upload in uploads:
            upload.discard()

    def discard(self) -> None:
        if self in _finished.uploads:
            _finished.uploads.remove(self)
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._aside)
        self._hidden = None
