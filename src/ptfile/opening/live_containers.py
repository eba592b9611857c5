"""A caller's containers that make their values as they are walked: OmegaConf's, h5py's, npz files."""

from __future__ import annotations

import copy
import dataclasses
import pickle
import sys
from collections.abc import Mapping
from typing import Any

from ptfile.checkpoint import Checkpoint, read
from ptfile.errors import UnsupportedError
from ptfile.formats.opener import Opener
from ptfile.pickling.opaque import Opaque
from ptfile.rebuild.values import is_instance
from ptfile.recursion import Recursion, unwind
from ptfile.text import quoted, shorten
from ptfile.trees.children import BRANCH, LEAF, kind_of
from ptfile.trees.copying import is_live_tree
from ptfile.trees.names import Trail, trail_name
from ptfile.wording import option


def resolve_containers(tree: object, *, keep: bool) -> Any:
    """Replace each such container by its values, in a copy of the containers above it.

    With `keep`, a configuration becomes what reading it from a file would give.
    """
    return unwind(_Replacer(keep).replaced(tree, None))


class _Replacer:
    def __init__(self, keep: bool) -> None:
        self._keep = keep
        self._done: dict[int, tuple[object, object]] = {}

    def replaced(self, node: Any, trail: Trail) -> Recursion:
        if id(node) not in self._done:
            self._done[id(node)] = (node, node)
            if _is_config(node):
                self._done[id(node)] = (node, self._config(node, trail))
                return self._done[id(node)][1]
            if isinstance(node, Mapping) and not isinstance(node, dict | Checkpoint):
                self._done[id(node)] = (node, values := dict(node))
                values.update((yield self.replaced(values, trail)))
                return values
            edits = {}
            for key, child in _slots(node):
                if _may_hold_one(child):
                    place = trail if isinstance(node, Opaque) else (trail, key)
                    if (new := (yield self.replaced(child, place))) is not child:
                        edits[key] = new
            if edits:
                self._done[id(node)] = (node, _edited_copy(node, edits))
        return self._done[id(node)][1]

    def _config(self, config: object, trail: Trail) -> Any:
        omegaconf = sys.modules["omegaconf"]
        what = f"the configuration at {quoted(trail_name(trail))}" if trail else "the configuration"
        advice = "OmegaConf.to_container(config) gives it as it is written"
        try:
            if not self._keep:
                return omegaconf.OmegaConf.to_container(config, resolve=True)
            return read(pickle.dumps(config, 2), Opener())._checked().tree
        except omegaconf.errors.OmegaConfBaseException as error:
            reason = quoted(shorten(str(error).partition("\n")[0]))
            advice += f", and {option('objects', 'keep')} saves it so"
            raise UnsupportedError(f"{what} cannot be resolved ({reason}); {advice}") from None
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            reason = quoted(shorten(str(error)))
            raise UnsupportedError(f"{what} cannot be pickled ({reason}); {advice}") from None


def _may_hold_one(node: object) -> bool:
    kind = kind_of(node)
    return kind == BRANCH or (kind != LEAF and (_is_config(node) or is_live_tree(node)))


def _is_config(node: object) -> bool:
    return is_instance(type(node), "omegaconf", "Container")


def _slots(node: Any) -> list[tuple[Any, object]]:
    if isinstance(node, dict):
        return list(node.items())
    if isinstance(node, list | tuple):
        return list(enumerate(node))
    if isinstance(node, Opaque):
        return [(field, getattr(node, field)) for field in ("args_", "items_", "state_")]
    if dataclasses.is_dataclass(type(node)):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    is_namespace = is_live_tree(node) and not is_instance(type(node), "torch.nn", "Module")
    return list(vars(node).items()) if is_namespace else []


def _edited_copy(node: Any, edits: dict[Any, object]) -> object:
    if isinstance(node, tuple):
        return tuple(edits.get(index, item) for index, item in enumerate(node))
    twin = copy.copy(node)
    for key, value in edits.items():
        if isinstance(twin, dict | list):
            twin[key] = value
        else:
            object.__setattr__(twin, key, value)
    return twin
