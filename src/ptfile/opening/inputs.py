"""What an operation works on: a file, an open `Checkpoint` or a tree in memory, all made alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, TypeAlias, TypeGuard

from ptfile.budget import UNLIMITED
from ptfile.checkpoint import Checkpoint, read
from ptfile.errors import Error, UsageError
from ptfile.formats.contract import Contents
from ptfile.formats.opener import Opener
from ptfile.limits import Limits
from ptfile.sources.locations import AnySource, StorageOptions, display_name
from ptfile.sources.places import is_location
from ptfile.trees.children import VALUE, kind_of
from ptfile.trees.copying import copied, is_live_tree
from ptfile.trees.selection import Key
from ptfile.wording import option

IN_MEMORY = "<tree>"


class _Shaped(Protocol):
    @property
    def shape(self) -> Any: ...


class _Module(Protocol):
    def state_dict(self) -> Any: ...


Input: TypeAlias = AnySource | Mapping[Any, Any] | Sequence[Any] | _Shaped | _Module


def is_stored(source: object) -> TypeGuard[AnySource]:
    """Whether it has yet to be opened."""
    return not _is_at_hand(source) and not _are_ranks(source)


def _is_at_hand(source: object) -> bool:
    if isinstance(source, list | tuple):
        return not _are_ranks(source) and any(map(_is_at_hand, source))
    return kind_of(source) != VALUE or is_live_tree(source)


def _are_ranks(source: object) -> bool:
    """A list with an open checkpoint in it. One of files alone is the opener's to join."""
    if not isinstance(source, list | tuple):
        return False
    return any(isinstance(item, Checkpoint) for item in source)


def opened(
    source: Input,
    key: Key = None,
    *,
    member: str | int | None = None,
    all_tensors: bool = False,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
    concat: Mapping[str, int] | None = None,
    salvage: bool = False,
    is_expected: Callable[[str], bool] | None = None,
    opener_class: type[Opener] = Opener,
) -> Checkpoint:
    """A checkpoint that the operation may edit and must close. The caller's own is untouched."""
    if isinstance(source, Checkpoint):
        limits, all_tensors = limits or source._opener.limits, all_tensors or source._all_tensors
    opener = opener_class(member, limits, storage_options, tolerant=salvage)
    if is_stored(source):
        if not isinstance(source, list | tuple) and not is_location(source):
            raise UsageError(
                "a source is a path, a URL, bytes, a binary file object, an open checkpoint, or a "
                f"tree such as a state_dict(); not {type(source).__name__}"
            )
        return read(source, opener, key, all_tensors, concat, is_expected=is_expected)
    file = name_of(source)
    try:
        whole = None
        if salvage and isinstance(source, Checkpoint) and not source._opener.checks_crcs:
            raise UsageError("salvage needs the checksums, and this was opened with verify=False")
        if isinstance(source, list | tuple) and (concat or _are_ranks(source)):
            contents = _joined(source, opener, file, concat or {})
        elif member is not None:
            raise UsageError(f"{option('member')} picks from a file, and this is already open")
        elif isinstance(source, Checkpoint) and source._key is not None:
            # What lies outside its key tells scales and placeholders, as it does in the file.
            trees = [source._contents.tree, source.tree]
            whole, tree = copied(trees, origins=True, live_objects=True)
            contents = _lent_by(source, tree)
        else:
            contents = _borrowed(source)
        opener.work.left += _work_left(source)
        checkpoint = Checkpoint(contents, opener, file, key, all_tensors)
        checkpoint._enter_bytes()
        if isinstance(source, Checkpoint):
            checkpoint._lender, checkpoint._decoding = source, source._decoding
            checkpoint._limits.file_bytes = source._limits.file_bytes
        if whole is not None:
            checkpoint._contents = checkpoint._contents._replace(tree=whole)
        return checkpoint
    except BaseException as error:
        opener.open_files.close()
        if isinstance(error, Error):
            error._at(file=file)
        raise


@contextmanager
def both_opened(
    sources: tuple[Input, Input],
    keys: tuple[Key, Key],
    member: str | int | None,
    all_tensors: bool,
    limits: Limits | None,
    storage_options: StorageOptions,
    opener_class: type[Opener] = Opener,
) -> Iterator[list[Checkpoint]]:
    """`member` picks from each side that is a file or folder."""
    with ExitStack() as held:
        yield [
            held.enter_context(
                opened(
                    source,
                    key,
                    member=member
                    if is_stored(source) or not any(map(is_stored, sources))
                    else None,
                    all_tensors=all_tensors,
                    limits=limits,
                    storage_options=storage_options,
                    opener_class=opener_class,
                )
            )
            for source, key in zip(sources, keys, strict=True)
        ]


def _work_left(source: object) -> int:
    """An open checkpoint brings its file's budget. A caller's own tree needs none."""
    if isinstance(source, Checkpoint):
        return source._limits.left
    if isinstance(source, list | tuple) and _are_ranks(source):
        return sum(_work_left(item) for item in source if not is_location(item))
    return UNLIMITED


def name_of(source: object) -> str:
    if isinstance(source, list | tuple) and _are_ranks(source):
        return display_name([name_of(item) for item in source])
    if isinstance(source, Checkpoint):
        return source._file
    listed = source if isinstance(source, list | tuple) and source else [source]
    return display_name(source) if all(map(is_location, listed)) else IN_MEMORY


def _borrowed(source: object) -> Contents:
    if isinstance(source, Checkpoint):
        return _lent_by(source, copied(source.tree, origins=True, live_objects=True))
    if isinstance(source, list | tuple) and any(map(is_location, source)):
        raise UsageError(
            "this list mixes files with trees; give files and open checkpoints alone as ranks, "
            "or put a tree that holds text in a dict"
        )
    return Contents("tree", copied(source, origins=True, live_objects=True))


def _lent_by(source: Checkpoint, tree: object) -> Contents:
    """Describe a copy of an open checkpoint's tree. The files stay the checkpoint's own."""
    lender = source._contents
    return Contents(
        source.format,
        tree,
        source.metadata,
        unnamed_weights=lender.unnamed_weights,
        quantizing_nodes=lender.quantizing_nodes,
        graph=lender.graph,
        passed_over=lender.passed_over,
        is_foreign=lender.is_foreign,
    )


def _joined(items: Sequence[Any], opener: Opener, file: str, concat: Mapping[str, int]) -> Contents:
    from ptfile.formats.sharded import ranks

    order = ranks.in_rank_order([name_of(item) for item in items], needs_all=bool(concat))
    ordered = [items[index] for index in order]
    shards = [opener.open(item) if is_location(item) else _borrowed(item) for item in ordered]
    names = [name_of(item) for item in ordered]
    return shards[0] if len(shards) == 1 else ranks.merged(shards, opener, file, concat, names)
