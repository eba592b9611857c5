"""Makes an adapter's config follow the layers that an edit drops or moves."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ptfile.losses import Accepted, Loss
from ptfile.models import config as configs
from ptfile.models.config import Edited
from ptfile.models.layer_counts import LAYER_NUMBER, find_lists
from ptfile.text import listing
from ptfile.wording import option
from ptfile.writing.folder_config import WrittenWeights

# PEFT's keys that pick modules, by the end of a name or by a regular expression.
_MODULE_KEYS = (
    "target_modules", "exclude_modules", "modules_to_save", "target_parameters",
    "feedforward_modules", "rank_pattern", "alpha_pattern",
)  # fmt: skip
_NUMBER = re.compile(r"(?<!\w)(?<!\[0-)(?!0-9\]\+)[0-9]")  # but not that of fc1 or [0-9]+
_NUMBERED_NAME = re.compile(r"(\^?(?:\w+\\?\.)*?)([0-9]{1,18})((?:\\?\.\w+)*\$?)")
MOST_LISTS = 64  # in one adapter; each is compared with every name in its config


class _CannotFollowError(Exception):
    """No value that can be worked out describes the new layers."""


def plan_adapter_config(
    weights: WrittenWeights, config: Mapping[str, Any], asked: Mapping[str, Any], accepted: Accepted
) -> Edited:
    """Give the keys that pick layers the new numbers, then set the keys that were asked for."""
    configs.refuse_misspelt_keys(config, asked, accepted)
    moves, keys, stale = _LayerMoves(weights), dict(weights.config_changes), []
    for key, value in {**config, **keys}.items() if moves.is_moved or moves.is_shorter else ():
        try:
            if key not in asked and (new := moves.follow(key, value)) != value:
                keys[key] = new
        except _CannotFollowError:
            if moves.is_moved:  # or else it only names layers that are gone, which does no harm
                stale.append(key)
    if stale:
        problem = f"{listing(stale)} would still pick layers by their old numbers"
        accepted.require(Loss("mismatch", problem, f"give the new ones with {option('config')}"))
    return configs.edited(config, {**keys, **asked})


class _LayerMoves:
    """For each list of adapted layers, the new number of each layer, or None if it is dropped."""

    def __init__(self, weights: WrittenWeights) -> None:
        numbers = {
            weights.source_names.get(name, name): int(found[0])
            for name in weights.after
            if (found := LAYER_NUMBER.search(name))
        }
        self._lists = {
            path: {
                old: next((numbers[name] for name in names if name in numbers), None)
                for old, names in stack.layers.items()
            }
            for path, stack in find_lists(weights.before).items()
        }
        pairs = [pair for moves in self._lists.values() for pair in moves.items()]
        self.is_moved = any(new not in (old, None) for old, new in pairs)
        self.is_shorter = any(new is None for _, new in pairs)

    def follow(self, key: str, value: Any) -> Any:
        """Return the value that says of the new layers what `value` said of the old."""
        if key == "layers_to_transform" and value not in (None, []):
            return self._follow_numbers(value if isinstance(value, list) else [value])
        if key == "num_layers" and list(map(len, self._lists.values())) == [value]:  # mlx-lm's
            return sum(new is not None for moves in self._lists.values() for new in moves.values())
        if key == "layer_replication" and value:
            raise _CannotFollowError
        if key not in _MODULE_KEYS or not value:
            return value
        if isinstance(value, dict):
            return {new: entry for name, entry in value.items() if (new := self._rename(name))}
        if isinstance(value, list):
            return [new for name in value if (new := self._rename(str(name)))]
        if not (renamed := self._rename(str(value))):
            raise _CannotFollowError
        return renamed

    def _follow_numbers(self, numbers: list[Any]) -> list[int]:
        """Renumber layers that are picked in every list at once."""
        picked = {number for number in numbers if type(number) is int}
        results = {
            frozenset(new for old, new in moves.items() if old in picked and new is not None)
            for moves in self._lists.values()
            if not picked.isdisjoint(moves)
        }
        if len(results) != 1 or not (kept := sorted(results.pop())):  # an empty list picks all
            raise _CannotFollowError
        return kept

    def _rename(self, name: str) -> str:
        """Renumber the end of a module's name. That of a dropped layer becomes empty."""
        if not _NUMBER.search(name):
            return name
        if len(self._lists) > MOST_LISTS or not (found := _NUMBERED_NAME.fullmatch(name)):
            raise _CannotFollowError
        before, number, after = found.groups()
        path = "." + before.replace("\\", "").lstrip("^")
        lists = [moves for own, moves in self._lists.items() if f".{own}.".endswith(path)]
        if not lists and not after:  # a number within a layer, as in to_out.0
            return name
        results = {moves[int(number)] for moves in lists if int(number) in moves}
        if len(results) != 1:
            raise _CannotFollowError
        return "" if (new := results.pop()) is None else f"{before}{new}{after}"
