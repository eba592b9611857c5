"""`objects`: makes the tree the draft's own, with its objects kept or turned into plain data."""

from __future__ import annotations

import copy
from collections import deque
from functools import partial
from typing import Any

from ptfile.editing.draft import Draft
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.formats.segments import cannot_hold
from ptfile.pickling import configs
from ptfile.tensors.adapters import attributes_of
from ptfile.tensors.base import PLAIN, Tensor
from ptfile.text import listing
from ptfile.trees.children import children
from ptfile.trees.copying import copied
from ptfile.trees.names import Names, is_state_dict
from ptfile.trees.walking import rewrite
from ptfile.wording import option
from ptfile.writing import fit

_CONTAINERS = (dict, list, tuple, deque)


def prepare(options: Options) -> Edit:
    has_filters = options.is_given("include") or options.is_given("exclude")
    return partial(_settle_objects, has_filters=has_filters)


def _settle_objects(draft: Draft, *, has_filters: bool) -> None:
    """A filter may name one of two paths to a value, so with filters no container stays shared."""
    context, source, target = draft.context, draft.context.source, draft.context.target
    if source is not None and not context.is_callers_tree and _is_settled(draft.tree):
        if context.objects == "plain":
            draft.copy_state_dict()
    elif context.objects == "load":
        draft.tree = _unshare(draft, plain_too=has_filters)
    elif context.objects == "plain":
        has_all = source is not None and source._all_tensors and not context.is_callers_tree
        names = Names(draft.tree, context.limits, all_tensors=True) if has_all else draft.names
        draft.tree, changes = fit.make_plain(names, context.limits, share=not has_filters)
        draft.changes += changes
    elif target and not target.capabilities.ties:  # a torch container's pickler refuses by itself
        if not target.capabilities.nesting:
            fit.refuse_all_but_tensors(draft.names, target.format.name)
        _refuse_attributes(draft.names, target.format.name)
    if context.is_callers_tree and draft.is_edited:
        draft.tree = copied(draft.tree, origins=context.objects == "keep")


def _is_settled(tree: Any) -> bool:
    """Whether a tree is one dict of plain tensors, each of which has one name."""
    if type(tree) is not dict or not is_state_dict(tree):
        return False
    tensors = tree.values()
    return all(tensor._form is PLAIN for tensor in tensors) and len(set(tensors)) == len(tree)


def _refuse_attributes(names: Names, format: str) -> None:
    """Refuse what hangs on a tensor, for which a format without objects has no place."""
    advice = f"{option('objects', 'plain')} takes the tensors and leaves out the rest"
    for name, _, _ in names.unnamed():
        raise cannot_hold(format, name, "a tensor that is another's attribute", advice)
    for name, tensor in names.tensors.items():
        if attributes := list(attributes_of(tensor)):
            raise cannot_hold(format, name, f"the attributes {listing(attributes)}", advice)


def _unshare(draft: Draft, *, plain_too: bool) -> Any:
    """Give each path its own containers and tensor, so that an edit by one name spares the others.

    The first path keeps what it had, an object stays one, and ties hold. A container without
    tensors is copied only with `plain_too`.
    """
    holders, limits = draft.names.survey.leads_to_tensor, draft.context.limits
    seen: dict[int, object] = {}  # holds each, so that its id is not reused
    objects_entered: set[int] = set()

    def copy_repeat(prefix: str, label: str, node: Any) -> object:
        is_copied = isinstance(node, _CONTAINERS) and (plain_too or id(node) in holders)
        if not (is_copied or isinstance(node, Tensor)):
            return node
        if id(node) in seen:
            node, original = node._copy() if isinstance(node, Tensor) else copy.copy(node), node
            holders.update([id(node)] if id(original) in holders else [])
        return seen.setdefault(id(node), node)

    def enter(path: str, node: object) -> bool:
        if isinstance(node, _CONTAINERS):
            return plain_too or id(node) in holders
        is_new = id(node) not in objects_entered and not configs.has_entries(node)
        objects_entered.add(id(node))
        return is_new and id(node) in holders

    return rewrite(draft.tree, copy_repeat, limits, enter=enter, edges=children)
