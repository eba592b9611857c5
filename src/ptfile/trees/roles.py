"""Guesses which part of a training checkpoint is the model, and what the other parts are."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ptfile.trees.children import BRANCH, VALUE, children, is_module, kind_of, label_of
from ptfile.trees.names import Names, Survey

_USUAL_KEYS = (
    "state_dict", "model_state_dict", "model_state", "model", "module", "net", "network",
    "weights", "params_ema", "params", "G_ema", "ema", "generator", "student",
)  # fmt: skip
_TRAINING = re.compile(r"optim|(^|_)opt(_|$)|sched|rng|random|scaler|callback|loops", re.IGNORECASE)

ROLES = ("model", "ema", "optimizer", "other")
_LEVELS = 3  # as in Composer's state.optimizers.Adam; a label below that is a layer's own
_LABEL = re.compile(r"[^./]+")
_OPTIMIZER = re.compile(
    r"(.*_)?optim(i[sz]er)?s?(_?(states?|state_dicts?|dict|weights|[gd]|\d+))?"
    r"|(.*_)?opt_?states?(_dict)?|param_states",
    re.IGNORECASE,
)
_EMA = re.compile(r"(^|[^a-z])(ema|swa|shadow_params)($|[^a-z])|EMA|Ema($|[^a-z])")
_BOOKKEEPING = re.compile(
    r"(.*_)?(rngs?|schedulers?)(_.*)?|(.*_)?seed|random_states?|callbacks|loops|metrics"
    r"|(global_)?step|epoch",
    re.DOTALL,  # or a line break could make it backtrack for quadratic time
)
_WEIGHTS = re.compile(r"(weight|bias|kernel|embedding)$|(^|[./])(vars|batch_stats|params)[./]")


class RoleAndPlace(NamedTuple):
    """`kind` is one of `ROLES`, and `place` the start of the names that have it."""

    kind: str
    place: str


def likely_model_key(tree: object, survey: Survey) -> str | None:
    """None if the tree already looks like nothing but a model."""
    if kind_of(tree) != BRANCH or is_module(tree) or id(tree) in survey.state_dicts:
        return None
    entries = {label_of(key): child for key, child in children(tree)}
    holders = [label for label, child in entries.items() if id(child) in survey.leads_to_tensor]
    for_training = [
        label
        for label, child in entries.items()
        if _TRAINING.search(label) or (isinstance(child, dict) and "param_groups" in child)
    ]
    candidates = [label for label in holders if label not in for_training]
    usual = [key for key in _USUAL_KEYS if key in candidates]
    if usual:
        return usual[0]
    has_values = any(kind_of(child) == VALUE for child in entries.values())
    is_only_one = len(candidates) == 1 and has_values and not any("." in label for label in entries)
    if candidates and (is_only_one or for_training):
        return max(candidates, key=lambda label: survey.counts[id(entries[label])])
    return None


def is_optimizer_label(label: str) -> bool:
    return bool(_OPTIMIZER.fullmatch(label))


def is_training_label(label: str) -> bool:
    return is_optimizer_label(label) or bool(_BOOKKEEPING.fullmatch(label))


def find_training_state(names: Names) -> dict[str, str]:
    """Find the tensors that a trainer keeps for itself: an "optimizer"'s, and "other" ones."""
    optimizers = set(_torch_optimizers(names))
    dotted = (name.replace("/", ".") for name in names.tensors)
    labels = {label for name in dotted for label in name.split(".", _LEVELS)[:_LEVELS]}
    if not optimizers and not any(map(is_training_label, labels)):
        return {}
    kinds = {name: _labelled_role(name, optimizers).kind for name in names.tensors}
    return {name: kind for name, kind in kinds.items() if kind in ("optimizer", "other")}


def roles(names: Names) -> dict[RoleAndPlace, list[str]]:
    """Every name, by what its tensor is for. With no sign of anything else, it is the model's."""
    model_key = likely_model_key(names.root, names.survey)
    known = set(_torch_optimizers(names))
    found: dict[RoleAndPlace, list[str]] = {}
    for name in names.tensors:
        found.setdefault(_labelled_role(name, known), []).append(name)
    unsure = found.pop(RoleAndPlace("model", ""), [])
    # Only beside the model or an optimizer does a key stand for a part, rather than for a layer.
    holders = {role.place.rpartition(".")[0] for role in found if role.kind == "optimizer"}
    is_nested = model_key in _USUAL_KEYS or (model_key is not None and bool(holders))
    for role in _false_copies(found, unsure, names):
        unsure += found.pop(role)
    parts: dict[str, list[str]] = {}
    for name in unsure:
        parts.setdefault(_part_of(name, holders, is_nested=is_nested), []).append(name)
    for place, members in parts.items():
        is_model = place in ("", model_key) or place.rpartition(".")[2] in _USUAL_KEYS
        is_model = is_model or any(map(_WEIGHTS.search, members))
        found.setdefault(RoleAndPlace("model" if is_model else "other", place), []).extend(members)
    return found


def _torch_optimizers(names: Names) -> Iterator[str]:
    """The places of the nodes that are laid out as torch's or fastai's, whatever their labels."""
    survey, level, seen = names.survey, [("", names.root)], set()
    for _ in range(_LEVELS + 1):
        below = []
        for place, node in level:
            if id(node) not in survey.leads_to_tensor or id(node) in seen or is_module(node):
                continue
            seen.add(id(node))
            entries = {label_of(key): child for key, child, _ in survey.edges[id(node)]}
            if "param_groups" in entries or {"state", "hypers"} <= entries.keys():
                yield place
            else:
                below += [
                    (f"{place}.{label}" if place else label, child)
                    for label, child in entries.items()
                    if id(child) in survey.leads_to_tensor
                ]
        level = below


def _labelled_role(name: str, optimizers: set[str]) -> RoleAndPlace:
    if "" in optimizers:
        return RoleAndPlace("optimizer", "")
    role = RoleAndPlace("model", "")
    for found in islice(_LABEL.finditer(name), _LEVELS):
        label, place = found[0], name[: found.end()]
        if place in optimizers or is_optimizer_label(label):
            # The optimizers of early Flax and of NNX hold the model.
            held = _LABEL.match(name, found.end() + 1)
            if held and held[0] in ("target", "model"):
                return RoleAndPlace("model", name[: held.end()])
            return RoleAndPlace("optimizer", place)
        if role.kind != "ema" and _EMA.search(label) and place != name:
            role = RoleAndPlace("ema", place)
        elif not found.start() and _BOOKKEEPING.fullmatch(label) and not _WEIGHTS.search(name):
            role = RoleAndPlace("other", place)
    return role


def _false_copies(
    found: dict[RoleAndPlace, list[str]], model: list[str], names: Names
) -> list[RoleAndPlace]:
    """Layers are called EMA too, and a copy that has no original is the model."""
    tensors = names.tensors
    shapes = {tensors[name].shape for name in model}
    least = sum(tensors[name].size for name in model) // 10

    def is_copy(members: list[str]) -> bool:
        alike = sum(tensors[name].size for name in members if tensors[name].shape in shapes)
        return alike > max(least, sum(tensors[name].size for name in members) // 2)

    return [role for role, members in found.items() if role.kind == "ema" and not is_copy(members)]


def _part_of(name: str, holders: set[str], *, is_nested: bool) -> str:
    labels = name.split(".", _LEVELS)
    for depth in range(min(len(labels), _LEVELS) - 1, 0, -1):
        if ".".join(labels[:depth]) in holders:
            return ".".join(labels[: depth + 1])
    return labels[0] if is_nested else ""
