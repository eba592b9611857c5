"""HDF5. h5py gives the layout while the file is opened; tensors then lie on our own records.

libhdf5 is never asked to follow a link, or to read a dataset through a filter, which is when it
would open other files and load plug-ins.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ptfile.dtypes import UINT8
from ptfile.errors import CorruptError, Error, LimitError, UnsupportedError, UsageError, require
from ptfile.formats.contract import Contents, ReaderContext
from ptfile.formats.foreign.hdf5.guard import GuardedFile, find_superblock
from ptfile.formats.foreign.hdf5.headers import check_header
from ptfile.formats.foreign.hdf5.values import attributes, text_of
from ptfile.formats.foreign.keras.configs import code_in_attributes, unjudged_code
from ptfile.formats.magic import HDF5_SUFFIXES
from ptfile.recursion import Recursion, unwind
from ptfile.sources.base import Source
from ptfile.tensors.base import Unreadable
from ptfile.text import listing, quoted
from ptfile.trees.names import check_depth

LINK_COST, OBJECT_COST = 300, 3000
MOST_HOPS = 16  # soft links on the way to one object, as in libhdf5
REMOTE_USER_BLOCK = 32 << 10  # looking further costs every file of another format some requests
HARD, SOFT = 0, 1

Group = dict[str, Any]


class _Link(NamedTuple):
    order: int
    name: bytes
    kind: int
    address: int


class _SoftLink(NamedTuple):
    path: str


def recognise(source: Source, opening: ReaderContext) -> bool:
    is_cheap = not source.remote or source.name.endswith(HDF5_SUFFIXES)
    return find_superblock(source, source.size if is_cheap else REMOTE_USER_BLOCK) is not None


def read(source: Source, opening: ReaderContext) -> Contents:
    file = GuardedFile(source, opening)
    try:
        h5py = require("h5py", "an HDF5 file")
    except UsageError as missing:
        missing._at(file=source.name)
        if not opening.seeks_code:
            raise
        opening.damaged(missing)
        return Contents("hdf5", {}, code=unjudged_code(source))
    if file.end > source.size:
        opening.damaged(source.truncated(file.end))
    with file.translating():
        check_header(file, file.root_address)
        with h5py.File(file, "r") as opened:
            contents = _ObjectWalk(h5py, file, opening).contents(opened.id)
    if opening.seeks_code:
        code = code_in_attributes(contents.metadata, source.name, opening)
        contents = contents._replace(code=code)
    return contents


class _ObjectWalk:
    """Each object is visited once, so the tree shares what the file's links share."""

    def __init__(self, h5py: Any, file: GuardedFile, opening: ReaderContext) -> None:
        from ptfile.formats.foreign.hdf5.datasets import Datasets

        self._h5py, self._file, self._opening = h5py, file, opening
        self._datasets = Datasets(h5py, file, opening)
        self._root: Group = {}
        self._objects: dict[int, Any] = {file.root_address: self._root}
        self._soft_links: list[tuple[Group, str, str]] = []
        self._subgroups: list[tuple[Group, str]] = []  # each after those below it
        self._metadata: dict[str, Any] = {}

    def contents(self, file_id: Any) -> Contents:
        root_id = self._h5py.h5o.open(file_id, b"/")
        with self._at("/"):
            self._metadata |= attributes(self._h5py, root_id, self._file)
        unwind(self._enter(root_id, self._root, ""))
        cautions = []
        if dangling := self._resolve_soft_links():
            cautions.append(f"{self._file.name}: soft links lead nowhere ({listing(dangling)})")
        for group, name in self._subgroups:
            if not group[name]:  # Keras makes one for each layer without weights
                del group[name]
        version = self._metadata.get("keras_version")
        return Contents(
            "hdf5",
            self._root,
            self._metadata,
            self._datasets.records,
            end=min(self._file.end, self._file.source.size),
            writer=[f"Keras {version}"] if isinstance(version, str) else [],
            cautions=cautions,
            unnamed_weights=self._datasets.opaque,
        )

    @contextmanager
    def _at(self, path: str, group: Group | None = None, name: str = "") -> Iterator[None]:
        """Damage at one path leaves the other paths readable."""
        try:
            with self._file.translating():
                yield
        except LimitError:
            raise
        except Error as error:
            self._opening.damaged(error._at(record=path))
            if group is not None and name not in group:
                group[name] = Unreadable(UINT8, (), error)

    def _enter(self, group_id: Any, group: Group, path: str) -> Recursion:
        """Depth first, since a group's members lie near it in a remote file."""
        check_depth(path.count("/"), self._opening.limits)
        links: list[_Link] = []

        def note(name: bytes, info: Any) -> None:
            self._opening.work.spend(LINK_COST + len(path) + len(name))
            links.append(_Link(info.corder if info.corder_valid else 0, name, info.type, info.u))

        with self._at(path or "/"):
            group_id.links.iterate(note, info=True, order=self._h5py.h5.ITER_NATIVE)
        for link in sorted(links):
            name, subgroup = text_of(link.name), None
            with self._at(f"{path}/{name}", group, name):
                # A name is all that libhdf5 can be asked for, so it must mean this link alone.
                is_step = name not in ("", ".") and "/" not in name and name not in group
                found = group_id.links.get_info(link.name) if is_step else None
                if found is None or (found.type, found.u) != (link.kind, link.address):
                    raise CorruptError("its name is given twice, or is no valid name")
                subgroup = self._add(group_id, link, group, name, f"{path}/{name}")
            if subgroup is not None:
                yield self._enter(subgroup, group[name], f"{path}/{name}")
                self._subgroups.append((group, name))

    def _add(self, group_id: Any, link: _Link, group: Group, name: str, path: str) -> Any:
        """Returns the group that the link leads to, if that is yet to be entered."""
        if link.kind == SOFT:
            target = group_id.links.get_val(link.name)
            self._opening.work.spend(len(target))
            group[name] = _SoftLink(text_of(target))
            self._soft_links.append((group, name, path))
        elif link.kind != HARD:
            raise UnsupportedError(
                "it is an external link to another file, which is never followed; open that file"
            )
        elif link.address in self._objects:
            group[name] = self._objects[link.address]
        else:
            self._opening.work.spend(OBJECT_COST)
            layout = check_header(self._file, link.address)
            found = self._h5py.h5o.open(group_id, link.name)
            own = attributes(self._h5py, found, self._file)
            if own:
                self._metadata[path] = own
            if isinstance(found, self._h5py.h5g.GroupID):
                group[name] = self._objects[link.address] = {}
                return found
            if isinstance(found, self._h5py.h5d.DatasetID):
                value = self._datasets.read(found, path, own, layout)
                group[name] = self._objects[link.address] = value
        return None

    def _resolve_soft_links(self) -> list[str]:
        """Returns the paths of those that lead nowhere, which become None."""
        dangling = []
        for group, name, path in self._soft_links:
            link, group[name] = group[name], self._follow(group, name)
            if group[name] is None:
                dangling.append(f"{path} to {quoted(link.path)}")
        return dangling

    def _follow(self, node: Any, name: str) -> Any:
        steps, hops = [name], 0
        while steps:
            if not isinstance(node, dict) or hops > MOST_HOPS:
                return None
            child = node.get(steps.pop())
            if isinstance(child, _SoftLink):
                self._opening.work.spend(LINK_COST + len(child.path))
                steps += [step for step in child.path.split("/")[::-1] if step not in ("", ".")]
                node, hops = self._root if child.path.startswith("/") else node, hops + 1
            else:
                node = child
        return node
