"""`strip_prefix`, `rename` and `reindex`: the options of `convert` that change names."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable

from ptfile.editing.options import Note, Rules, pairs
from ptfile.errors import UsageError, warn
from ptfile.limits import Limits
from ptfile.tensors.base import Tensor
from ptfile.text import quoted
from ptfile.trees.editing import module_versions, rename_keys, tensor_dicts
from ptfile.trees.names import Names
from ptfile.trees.patterns import Globs, as_list, matches_nothing
from ptfile.wording import option


class Renaming:
    def __init__(self, strip_prefix: Globs, rename: Rules, reindex: bool) -> None:
        self._reindex = reindex
        self._note: Note | None = None
        self._rules = [
            ("strip_prefix", text, re.compile("^" + re.escape(text)), "")
            for text in as_list(strip_prefix)
        ]
        for text, replacement in pairs(rename, "=", "rename", "REGEX=REPLACEMENT"):
            try:
                pattern = re.compile(text)
                pattern.sub(replacement, "")
            except (re.error, IndexError, OverflowError) as error:
                rule = quoted(f"{text}={replacement}")
                raise UsageError(f"{option('rename')} {rule}: {error}") from None
            self._rules.append(("rename", text, pattern, replacement))

    def __bool__(self) -> bool:
        return bool(self._rules or self._reindex)

    def for_part(self, note: Note) -> Renaming:
        """For one part of a model, in which a rule need not match."""
        own = copy.copy(self)
        own._note = note
        return own

    def apply(self, tree: object, limits: Limits, file: str) -> dict[str, Tensor]:
        """Rename in place. Returns the tensors under their new names, in their old order."""
        before = Names(tree, limits)
        known = before.clashes
        self._rename_keys(tree, list(before.tensors), file)
        names = Names(tree, limits)
        if collisions := [name for name in names.clashes if name not in known]:
            raise UsageError(f"two names collide: both would be {quoted(collisions[0])}")
        return names.tensors

    def _rename_keys(self, tree: object, full_names: list[str], file: str) -> None:
        holders = list(tensor_dicts(tree))
        names = [{key: key for key in _weight_keys(holder)} for holder in holders]
        for keyword, text, pattern, replacement in self._rules:
            current = [name for group in names for name in group.values()]
            if self._note:
                self._note(keyword, text, any(map(pattern.search, current)))
            elif not any(map(pattern.search, current)):
                keys = {key for group in names for key in group}
                nested = (name for name in full_names if name not in keys)
                if full_name := next(filter(pattern.search, nested), None):
                    raise _only_a_full_name_matches(keyword, text, full_name, file)
                raise matches_nothing(keyword, text, current, file)
            names = [{old: pattern.sub(replacement, new) for old, new in g.items()} for g in names]
        self._warn_of_leading_dots(names, file)
        for holder, group in zip(holders, names, strict=True):
            final = _reindexed(list(group.values())) if self._reindex else group.values()
            rename_keys(holder, dict(zip(group, final, strict=True)), file)

    def _warn_of_leading_dots(self, names: list[dict[str, str]], file: str) -> None:
        moves = (move for group in names for move in group.items())
        for old, new in moves:
            if new.startswith(".") and not old.startswith("."):
                warn(
                    f"{file}: {quoted(old)} becomes {quoted(new)}, with a leading dot; "
                    "put the dot at the end of what is taken off"
                )
                return


def _only_a_full_name_matches(keyword: str, text: str, name: str, file: str) -> UsageError:
    return UsageError(
        f"{option(keyword)} {quoted(text)} matches nothing: in a nested file it works on each "
        f"dict's own keys, not on full names such as {quoted(name)}; {option('map')} works on "
        f"those, and {option('key')} takes one dict",
        file=file,
    )


def _weight_keys(holder: dict[object, object]) -> list[str]:
    """A layer's other entries, such as packed weights and extra state, move with its tensors."""
    is_state_dict = module_versions(holder) is not None
    return [
        key
        for key, value in holder.items()
        if type(key) is str and (isinstance(value, Tensor) or is_state_dict or "." in key)
    ]


def _reindexed(names: list[str]) -> list[str]:
    """Under each prefix, the numbers that occur become 0, 1, 2, ... in their order."""
    split = [name.split(".") for name in names]
    numbers: dict[tuple[str, ...], set[int]] = {}
    for parts in split:
        for index in _numbered(parts):
            numbers.setdefault(tuple(parts[:index]), set()).add(int(parts[index]))
    ranks = {
        prefix: {n: rank for rank, n in enumerate(sorted(found))}
        for prefix, found in numbers.items()
    }
    renamed = []
    for parts in split:
        new = list(parts)
        for index in _numbered(parts):
            new[index] = str(ranks[tuple(parts[:index])][int(parts[index])])
        renamed.append(".".join(new))
    return renamed


def _numbered(parts: list[str]) -> Iterable[int]:
    return (i for i, part in enumerate(parts[:64]) if re.fullmatch("[0-9]{1,18}", part))
