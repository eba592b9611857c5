"""`Checkpoint`, the lazy mapping from names to tensors."""

from __future__ import annotations

import os
from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from itertools import islice
from operator import attrgetter
from typing import Any, Self

from ptfile import collector
from ptfile.errors import CorruptError, Error, UnknownNameError, UsageError, warn
from ptfile.formats.contract import Contents
from ptfile.formats.opener import Opener
from ptfile.formats.sniffing import SHORT_LOOK, by_name, is_checkpoint, is_training_state
from ptfile.pickling import opcodes
from ptfile.sources.folders import Folder, whole_file
from ptfile.sources.locations import (
    AnySource,
    child,
    display_name,
    is_url,
    local_path,
)
from ptfile.sources.records import memory_record
from ptfile.tensors.base import Tensor
from ptfile.tensors.ties import distinct
from ptfile.text import byte_size, counted, listing, printable, quoted, suggestion
from ptfile.trees.names import Names, plain_values
from ptfile.trees.patterns import Filters
from ptfile.trees.selection import Key
from ptfile.trees.surprises import bytes_values, has_placeholders
from ptfile.wording import either, option

_error_of = attrgetter("error")
_BYTES_OPCODES = {opcodes.BINBYTES, opcodes.BINBYTES8, opcodes.BYTEARRAY8, opcodes.BINSTRING}


def read(
    source: AnySource,
    opener: Opener,
    key: Key = None,
    all_tensors: bool = False,
    concat: Mapping[str, int] | None = None,
    *,
    enter_bytes: bool = True,
    is_expected: Callable[[str], bool] | None = None,
) -> Checkpoint:
    """A checkpoint whose tensors are not yet named, and whose known damage is not yet raised.

    No warning calls a file unread that `is_expected`: the caller deals with it.
    """
    try:
        with collector.Paused():
            contents = opener.open(source, concat)
            checkpoint = Checkpoint(contents, opener, display_name(source), key, all_tensors)
            if enter_bytes:
                checkpoint._enter_bytes()
        checkpoint._source = _absolute(source)
        checkpoint._warn_of_surprises(is_expected)
    except BaseException:
        opener.open_files.close()
        raise
    return checkpoint


def label(tensors: dict[str, Tensor]) -> None:
    """Let messages call each tensor by the first of its names."""
    for name, tensor in reversed(tensors.items()):
        tensor._name = name


class Checkpoint(Mapping[str, Tensor]):
    """The tensors of a checkpoint by name, in file order. `ptfile.open` makes one.

    `tree` is what `torch.load` would give, with a lazy `Tensor` at each leaf.
    """

    format: str
    tree: Any
    metadata: dict[str, Any]

    def __init__(
        self, contents: Contents, opener: Opener, file: str, key: Key, all_tensors: bool
    ) -> None:
        self._contents, self._opener, self._file = contents, opener, file
        self._limits = opener.budget()
        self._key, self._all_tensors = key, all_tensors
        self._source: Any = None  # from which another process could open it
        self._within: Folder | None = None  # if it was opened as a part of a model
        self._lender: Checkpoint | None = None  # the caller's, if this is an operation's copy of it
        self._decoding: Any = None  # what `models.dense` has done to it
        self._densify: Callable[[Checkpoint], None] | None = None  # to repeat in another process
        self._file_count = len(opener.open_files.sources)
        self._names: Names | None = None
        self.format, self.metadata = contents.format, dict(contents.metadata)
        self.tree = opener.select(contents, key, file, self._open_bytes)

    def _open_bytes(self, data: bytes | bytearray) -> object:
        """The tree of a checkpoint that this one holds as a bytes value, or None."""
        if not is_checkpoint(bytes(data[:SHORT_LOOK])):
            return None
        inner = self._opener.read(whole_file(memory_record(data, file=self._file).source, ""))
        self._contents = self._contents.including(inner._replace(traits=()))
        return inner.tree

    def _enter_bytes(self) -> None:
        """A key that ends at such a value means the checkpoint, except to `load`."""
        if self._key is not None and isinstance(self.tree, bytes | bytearray):
            inner = self._open_bytes(self.tree)
            self.tree = self.tree if inner is None else inner

    def _set_tree(self, tree: object) -> None:
        """Take an edited tree, whose tensors are named anew."""
        if self._contents.tree is self.tree:
            self._contents = self._contents._replace(tree=tree)
        self.tree, self._names = tree, None

    def _name_tensors(self) -> Names:
        if self._names is None:
            try:
                with collector.Paused():
                    names = Names(self.tree, self._limits, all_tensors=self._all_tensors)
            except Error as error:
                raise error._at(file=self._file) from None
            names.warn_of_clashes(self._file)
            label(names.tensors)
            self._names = names
        return self._names

    @property
    def _has_faults(self) -> bool:
        return self._contents.has_faults or any(map(_error_of, self._contents.storages))

    def _checked(self) -> Self:
        """What is already known to be damaged is an error now, when it has a name."""
        try:
            tensors = self._tensors
            for name, tensor in tensors.items() if self._has_faults else ():
                if error := tensor._damage():
                    raise tensor._blame(error._at(tensor=name))._at(file=self._file)
        except BaseException:
            self.close()
            raise
        return self

    def _warn_of_surprises(self, is_expected: Callable[[str], bool] | None = None) -> None:
        for caution in self._contents.cautions:
            warn(caution)
        passed_over = [
            name
            for name in self._contents.passed_over
            if not (is_training_state(name) or (is_expected and is_expected(name)))
        ]
        if foreign := [name for name in passed_over if by_name(name) == "foreign"]:
            warn(
                f"{self._file}: it also holds weights in other frameworks' formats, which are "
                f"not read ({listing(foreign, 20)})"
            )
        if others := [name for name in passed_over if by_name(name) != "foreign"]:
            warn(
                f"{self._file}: it also holds weights that are not read ({listing(others, 20)}); "
                f"open each by its path, or with {option('member')}"
            )
        if has_placeholders(self._contents.tree):
            warn(
                f"{self._file}: this is a DeepSpeed ZeRO stage 3 model file, whose weights are "
                "empty placeholders; open its folder to get the real ones"
            )
        census = self._opener.open_files.census
        if "_codecs.encode" in census.globals or not census.opcodes.isdisjoint(_BYTES_OPCODES):
            values = bytes_values(self.tree)
            places = (path for path, data in values if is_checkpoint(bytes(data[:SHORT_LOOK])))
            for place in islice(places, 5):
                warn(
                    f"{self._file}: the bytes at {quoted(place)} are a checkpoint themselves; "
                    + either(python="pass them to ptfile.load", command="open them with --key")
                )

    @property
    def paths(self) -> dict[str, tuple[Any, ...]]:
        """For each name, the keys, indexes and attribute names that lead to it in `tree`."""
        return self._name_tensors().paths

    @property
    def _tensors(self) -> dict[str, Tensor]:
        return self._name_tensors().tensors

    def _path(self) -> str | None:
        """The one path or URL that it was opened on."""
        source = self._source
        if isinstance(source, list) and len(source) == 1:
            source = source[0]
        return source if isinstance(source, str) else None

    def _is_one_file(self) -> bool:
        if is_url(path := self._path() or ""):
            return any(held.name == self._file for held in self._opener.open_files.sources)
        return not os.path.isdir(path)

    def _folder(self) -> Folder | None:
        """The folder that it is, or that it lies in."""
        if self._lender is not None:
            return self._lender._folder()
        if (path := self._path()) is None:
            return self._within
        file = path if self._is_one_file() else child(path, "any")
        around = self._opener.open_files.folder_around(file)
        return around[0] if around else None

    def _unnamed(self) -> list[tuple[str, Tensor]]:
        return [(name, tensor) for name, _, tensor in self._name_tensors().unnamed()]

    def _filtered(self, filters: Filters) -> Mapping[str, Tensor]:
        chosen = filters.apply(self._tensors)
        if filters:  # a pattern may be meant for a plain value, as it can be in `convert`
            filters.apply(dict(plain_values(self.tree, self._name_tensors().survey)))
            filters.check_all_matched(self, self._file)
            label(dict(chosen))
        return chosen

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self._tensors[name]
        except KeyError:
            from ptfile.trees.quantizers import advise_decoding

            advice = advise_decoding(str(name), self._tensors)
            nearest = "" if advice else suggestion(str(name), self._tensors)
            problem = f"no tensor {quoted(str(name))}{nearest}"
            raise UnknownNameError(problem, advice=advice, file=self._file) from None

    def get(self, name: str, default: Any = None) -> Any:
        return self._tensors.get(name, default)

    def items(self) -> ItemsView[str, Tensor]:
        return self._tensors.items()

    def values(self) -> ValuesView[Tensor]:
        return self._tensors.values()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def close(self) -> None:
        """Give back the file. Names and shapes stay; reading a tensor is then an error."""
        self._opener.open_files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _summary(self) -> str:
        size = byte_size(sum(tensor.nbytes for tensor in distinct(self.values())))
        return f"{self.format}, {counted(len(self), 'tensor')}, {size}"

    def __repr__(self) -> str:
        return printable(f"<Checkpoint {self._file}: {self._summary()}>")

    def _repr_html_(self) -> str:
        from ptfile.trees.notebook import as_html

        return as_html(self._name_tensors(), self._file, self._summary(), self._limits)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._source is None:
            raise UsageError(
                "only a checkpoint from a path or a URL can be pickled", file=self._file
            )
        options = {
            "member": self._opener.member,
            "verify": self._opener.checks_crcs,
            "limits": self._opener.limits,
            "storage_options": self._opener.open_files.storage_options,
        }
        view = self._key, self._all_tensors
        return _reopen, (self._source, options, view, self._densify, _fingerprints(self))


def _absolute(source: object) -> object:
    """The source in a form that another process can open, or None."""
    if isinstance(source, list | tuple):
        parts = [_absolute(part) for part in source]
        return None if None in parts else parts
    if isinstance(source, str | os.PathLike) and source != "-":
        return source if is_url(source) else os.path.abspath(local_path(source))
    return None


def _fingerprints(checkpoint: Checkpoint) -> list[object]:
    """Identify the files of its tensors. A config that was read later is not among them."""
    sources = checkpoint._opener.open_files.sources[: checkpoint._file_count]
    return [source.fingerprint for source in sources if source.reopens]


def _reopen(
    source: AnySource,
    options: dict[str, Any],
    view: tuple[Key, bool],
    densify: Callable[[Checkpoint], None] | None,
    fingerprints: list[object],
) -> Checkpoint:
    checkpoint = read(source, Opener(**options), *view)._checked()
    if _fingerprints(checkpoint) != fingerprints:
        checkpoint.close()
        problem = "the file has changed since it was opened; open it again"
        raise CorruptError(problem, file=checkpoint._file)
    if densify:
        densify(checkpoint)
    return checkpoint
