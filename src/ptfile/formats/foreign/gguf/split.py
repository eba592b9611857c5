"""A GGUF model in parts. Each is a GGUF file, named <stem>-00001-of-00003.gguf and so on."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ptfile.dtypes import UINT8
from ptfile.errors import CorruptError, Error, LimitError, UsageError
from ptfile.formats.contract import Claim, Claims, Contents, ReaderContext, lose_unchecked
from ptfile.formats.foreign.gguf.header import ALIGNMENT, USUAL_ALIGNMENT, read_header
from ptfile.formats.foreign.gguf.shapes import restore_shapes
from ptfile.formats.sharded.hub import missing_shard
from ptfile.sources.base import Source
from ptfile.sources.folders import Folder, whole_file
from ptfile.tensors.base import Tensor, Unreadable
from ptfile.text import quoted

NUMBER, COUNT, TENSORS = "split.no", "split.count", "split.tensors.count"  # parts count from 0
MOST_LOST = 100  # a name may claim 99,999 parts, and each look may be a request
PART_NAME = re.compile(
    r"(?P<stem>.*-)(?P<number>[0-9]{5})(?P<ending>-of-(?P<count>[0-9]{5})\.gguf)", re.I | re.S
)


def is_part(metadata: Mapping[str, Any]) -> bool:
    """A file that was merged again keeps the keys, with a count of 0."""
    return all(type(metadata.get(key)) is int for key in (NUMBER, COUNT)) and metadata[COUNT] > 1


def claims(folder: Folder, names: list[str], opening: ReaderContext) -> Claims:
    models: dict[tuple[str, str], list[str]] = {}
    for name in sorted(names):
        if (named := PART_NAME.fullmatch(name)) and 0 < int(named["number"]) <= int(named["count"]):
            models.setdefault((named["stem"], named["ending"]), []).append(name)
    for parts in models.values():
        if (
            len(parts) > 1
            and any(_is_gguf(folder, part) for part in parts)
            and not _stands_alone(folder, parts[-1], opening)
        ):
            yield Claim(parts[0], parts[1:])


def _gguf_file(folder: Folder, name: str) -> Source | None:
    """A clone without Git LFS has pointers under these names."""
    if (record := folder.record(name)) is None:
        return None
    source = record.as_source()
    return source if source.peek(0, 4) == b"GGUF" else None


def _is_gguf(folder: Folder, name: str) -> bool:
    try:
        return _gguf_file(folder, name) is not None
    except Error:
        return True  # reading it will say what is wrong


def _stands_alone(folder: Folder, name: str, opening: ReaderContext) -> bool:
    """Whole models may be numbered as parts are. The last of real parts has a short header."""
    try:
        source = _gguf_file(folder, name)
        return source is not None and not is_part(read_header(source, opening.apart()).metadata)
    except Error:
        return False  # reading it will say so


def with_other_parts(own: Contents, source: Source, opening: ReaderContext) -> Contents:
    """The whole model. Where there is no folder to find the rest in, this part with a caution."""
    number, count = own.metadata[NUMBER] + 1, own.metadata[COUNT]
    what = f"it is part {number} of {count} of a split GGUF model"
    if (folder := opening.siblings()) is None:
        advice = "the others' tensors are left out; give its path or its folder to read them all"
        return own._replace(cautions=[f"{source.name}: {what}, and {advice}"], is_fragment=True)
    named = PART_NAME.fullmatch(opening.own_name())
    if named is None or (int(named["number"]), int(named["count"])) != (number, count):
        advice = f"name it NAME-{number:05}-of-{count:05}.gguf, and the others likewise"
        opening.damaged(
            CorruptError(f"{what}, which its name does not say; {advice}", file=source.name)
        )
        return own._replace(has_faults=True)
    parts: list[Contents] = []
    for other in range(1, count + 1):
        name = f"{named['stem']}{other:05}{named['ending']}"
        try:
            parts.append(own if other == number else _part(folder, name, other, count, opening))
        except (UsageError, LimitError):
            raise
        except Error as error:
            if other - len(parts) > MOST_LOST:
                raise
            opening.damaged(error)
    return _joined(parts, opening, source.name)._replace(end=own.end)


def _part(folder: Folder, name: str, number: int, count: int, opening: ReaderContext) -> Contents:
    if (file := opening.sibling(name)) is None:
        raise missing_shard(folder, name)
    part = opening.read(whole_file(file, name))
    if part.format != "gguf" or _place(part) != (number - 1, count):
        raise CorruptError(
            f"{quoted(name)} is not part {number} of {count} of this model", file=folder.name
        )
    return part


def _place(part: Contents) -> tuple[object, object]:
    return part.metadata.get(NUMBER), part.metadata.get(COUNT)


def from_list(files: Sequence[Contents], opening: ReaderContext, file: str) -> Contents | None:
    """The model, if the files that a caller listed are all of its parts, in order."""
    if all(_place(part) == (number, len(files)) for number, part in enumerate(files)):
        return _joined(files, opening, file)
    return None


def _check_padding(part: Contents, opening: ReaderContext) -> None:
    """The gguf package pads every part to a custom alignment, but states it only in the first.

    The tensors of the others then lie elsewhere than they say, which only the size gives away.
    """
    if ALIGNMENT in part.metadata or not part.storages:
        return
    source, end = part.storages[0].source, max(r.position + r.nbytes for r in part.storages)
    if source.size != end + -end % USUAL_ALIGNMENT:
        problem = f"it seems padded to the first part's {ALIGNMENT}, which it does not state"
        error = CorruptError(f"{problem}; split the model again without that key", file=source.name)
        opening.damaged(error)
        lose_unchecked(part.storages, error)


def _joined(parts: Sequence[Contents], opening: ReaderContext, file: str) -> Contents:
    """Fewer than all are given only where the loss has been reported."""
    tree: dict[str, Tensor] = {}
    metadata: dict[str, Any] = {}
    for part in parts:
        if metadata.get(ALIGNMENT, USUAL_ALIGNMENT) != USUAL_ALIGNMENT:
            _check_padding(part, opening)
        for key, value in part.metadata.items():
            metadata.setdefault(key, value)
        for name, tensor in part.tree.items():
            if name in tree:
                error = CorruptError("two of the model's parts hold it", file=file, tensor=name)
                opening.damaged(error)
                tensor = Unreadable(UINT8, (), error)
            tree[name] = tensor
    is_whole = len(parts) == metadata[COUNT]
    stated = (part.metadata.get(TENSORS, len(tree)) for part in parts)
    if is_whole and any(total != len(tree) for total in stated):
        problem = f"its parts hold {len(tree):,} tensors, which is not their {TENSORS}"
        opening.damaged(CorruptError(f"{problem}; they may be of different models", file=file))
    has_faults = not is_whole or any(isinstance(t, Unreadable) for t in tree.values())
    files = {str(number or ""): part.files[""] for number, part in enumerate(parts)}
    whole = Contents("gguf", tree, metadata, has_faults=has_faults, files=files).including(*parts)
    return restore_shapes(whole._replace(cautions=()), opening, file)
