"""`show`: the tree, one value, or the corner of a tensor."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ptfile.checkpoint import Checkpoint
from ptfile.errors import Error, UsageError
from ptfile.formats import opener
from ptfile.limits import Limits
from ptfile.operations.reports import Report, strict
from ptfile.sources.locations import AnySource, StorageOptions
from ptfile.tensors.base import Tensor
from ptfile.tensors.streaming import dense
from ptfile.text import printable
from ptfile.trees.children import LEAF, kind_of
from ptfile.trees.outline import as_lines, describe, outline
from ptfile.trees.plain import Simplifier
from ptfile.trees.selection import Key

DEEPEST_JSON = 200  # JSON readers and writers recurse


@dataclass(frozen=True, repr=False)
class ShowReport(Report):
    """`text` is for people, and is also what `str` gives. `value` is the subtree as JSON data."""

    text: str
    _tree: Any
    _limits: Limits

    @cached_property
    def value(self) -> Any:
        limits = self._limits._replace(nesting=min(self._limits.nesting, DEEPEST_JSON))
        try:
            return strict(Simplifier(self._tree, limits, share=False).result)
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


def show(
    source: AnySource,
    key: Key = None,
    *,
    depth: int = 3,
    member: str | int | None = None,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
) -> ShowReport:
    """Outline the tree, or the subtree at `key`, down to `depth` levels."""
    if depth < 0:
        raise UsageError(f"depth must not be negative, and is {depth}")
    session = opener.new_session(member, limits, storage_options)
    with Checkpoint(source, session, key) as checkpoint:
        tree, limits = checkpoint.tree, session.limits
        checkpoint._name_tensors()
        checkpoint._raise_damage()
        if kind_of(tree) == LEAF:
            text, tree = _corner(tree)
        elif isinstance(tree, str):
            text = "\n".join(map(printable, tree.split("\n")))
        else:
            text = "\n".join(as_lines(outline(tree, limits), depth))
    return ShowReport(checkpoint._file, text, tree, limits)


def _corner(tensor: Tensor) -> tuple[str, dict[str, Any]]:
    import numpy as np

    title, data = (
        printable(describe(tensor)),
        {"dtype": tensor.dtype.name, "shape": list(tensor.shape)},
    )
    readable = dense(tensor)
    if fault := tensor._fault() or readable.dtype._bits < 8:
        return f"{title}\n{'' if fault is True else fault}".strip(), data
    last = (8,) if tensor.ndim == 1 else (2, 2, 4, 5)[4 - min(tensor.ndim, 4) :]
    corner = readable[(*(slice(n) for n in (1,) * (tensor.ndim - len(last)) + last), ...)]
    if readable.dtype.kind in "fc" and readable.dtype.itemsize < 8:
        corner = corner.astype(np.complex64 if readable.dtype.kind == "c" else np.float32)
    note = f"\nits first {list(corner.shape)}:" * (corner.shape != tensor.shape)
    values = np.array2string(corner, max_line_width=80, precision=5)
    return f"{title}{note}\n{values}", data | {"corner": corner.tolist()}
