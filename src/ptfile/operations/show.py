"""`show`: the tree, one value, or the corner of a tensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from ptfile import budget
from ptfile.errors import Error, LimitError, UnknownNameError, UsageError
from ptfile.float_mode import in_default_float_mode
from ptfile.formats.contract import Contents
from ptfile.formats.opener import Opener
from ptfile.limits import Limits
from ptfile.opening.inputs import Input, opened
from ptfile.reports import Report, strict
from ptfile.sources.locations import StorageOptions
from ptfile.tensors.base import Tensor
from ptfile.text import printable, shorten
from ptfile.trees.children import LEAF, kind_of
from ptfile.trees.outline import as_lines, brief, describe, outline
from ptfile.trees.plain import Simplifier
from ptfile.trees.selection import Key, OpenBytes, select
from ptfile.wording import option

DEEPEST_JSON = 200  # JSON readers and writers recurse
METADATA, MOST_METADATA = "__metadata__", 200


@dataclass(frozen=True, repr=False)
class ShowReport(Report):
    """A subtree as `text` for people, which `str` also gives, and as JSON data in `value`."""

    text: str
    _tree: Any
    _limits: Limits

    @cached_property
    def value(self) -> Any:
        try:
            value = Simplifier(self._tree, self._limits, share=False).result
            _check_fits_json(value)
            return strict(value, budget.walk_allowance(self._limits))
        except Error as error:
            raise error._at(file=self.file) from None

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"value": self.value}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "value": self.value, "_tree": None}

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return self.text


class _MetadataOpener(Opener):
    """Looks in the file's metadata for a key that its tree lacks."""

    def select(self, contents: Contents, key: Key, file: str, open_bytes: OpenBytes) -> Any:
        try:
            return super().select(contents, key, file, open_bytes)
        except UnknownNameError:
            for tree in ({METADATA: dict(contents.metadata)}, dict(contents.metadata)):
                with suppress(UnknownNameError):
                    return select(tree, key)
            raise


@in_default_float_mode
def show(
    source: Input,
    key: Key = None,
    *,
    depth: int = 3,
    member: str | int | None = None,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
) -> ShowReport:
    """Outline a tree or a part of it, or show the corner of a tensor.

    Args:
        source: A path, a URL, bytes, a binary file object, an open `Checkpoint`, or a list of
            those as ranks; or a tree of arrays and lazy tensors. It is not edited.
        key: A dotted path, or a tuple of steps, to the subtree to take. "__metadata__" means
            the file's own metadata, which the outline of a whole file also has, cut short. Its
            keys can be given with or without that prefix.
        depth: How many levels to unfold.
        member: One of several checkpoints in a file or folder, by name or position.
        limits: How much a file may ask for.
        storage_options: For fsspec, where there is a URL.

    Returns:
        A report that prints as the outline, and has the subtree as JSON data in `value`.

    Raises:
        UsageError: An option is wrong, or names something that the source does not have.
        NotACheckpointError: The source is something else.
        CorruptError: The source is damaged.
        LimitError: It asks for more than `limits` allows.

    Example:
        >>> ptfile.show("last.ckpt", "args").value
        {'lr': 0.1, 'arch': 'tiny'}
    """
    if depth < 0:
        raise UsageError(f"{option('depth')} must not be negative, and is {depth}")
    with opened(
        source,
        key,
        member=member,
        limits=limits,
        storage_options=storage_options,
        opener_class=_MetadataOpener,
    )._checked() as checkpoint:
        tree, limits = checkpoint.tree, checkpoint._limits
        if kind_of(tree) == LEAF:
            text, tree = _read_corner(tree)
        elif isinstance(tree, str):
            budget.walk_allowance(limits).spend(budget.text_cost(tree))
            text = "\n".join(map(printable, tree.split("\n")))
        else:
            text = "\n".join(as_lines(outline(tree, limits), depth))
        if key is None and depth and checkpoint.metadata not in ({}, {"format": "pt"}):
            text = "\n".join([text, *_describe_metadata(checkpoint.metadata)])
    return ShowReport(checkpoint._file, text, tree, limits)


def _describe_metadata(metadata: Mapping[str, Any]) -> Iterator[str]:
    yield METADATA
    for key, value in islice(metadata.items(), MOST_METADATA):
        yield printable(f"  {shorten(key, 120)}: {brief(value)}")
    if len(metadata) > MOST_METADATA:
        yield f"  ... and {len(metadata) - MOST_METADATA:,} more"


def _check_fits_json(value: object) -> None:
    """Refuse a value that is nested too deep for JSON."""
    level = [value]
    for _ in range(DEEPEST_JSON):
        holders = [node for node in level if isinstance(node, dict | list | tuple)]
        level = [x for node in holders for x in (node.values() if isinstance(node, dict) else node)]
    if any(isinstance(node, dict | list | tuple) for node in level):
        raise LimitError(
            f"the tree is nested more than {DEEPEST_JSON} deep, which is too deep for JSON; "
            f"take a part of it with {option('key')}"
        )


def _read_corner(tensor: Tensor) -> tuple[str, dict[str, Any]]:
    """Read a tensor's first few elements, and return them as text and as JSON data."""
    import numpy as np

    title = printable(describe(tensor))
    data = {"dtype": tensor.dtype.name, "shape": list(tensor.shape)}
    readable = tensor._dense()
    if fault := tensor._fault():
        return f"{title}\n{fault}", data
    if readable.dtype._bits < 8:
        return title, data
    last = (8,) if tensor.ndim == 1 else (2, 2, 4, 5)[4 - min(tensor.ndim, 4) :]
    corner = readable[(*(slice(n) for n in (1,) * (tensor.ndim - len(last)) + last), ...)]
    if readable.dtype.kind in "fc" and readable.dtype.itemsize < 8:
        corner = corner.astype(np.complex64 if readable.dtype.kind == "c" else np.float32)
    note = f"\nits first {list(corner.shape)}:" if corner.shape != tensor.shape else ""
    values = np.array2string(corner, max_line_width=80, precision=5)
    return f"{title}{note}\n{values}", data | {"corner": corner.tolist()}
