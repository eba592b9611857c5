"""What `load` does when it is given any of `convert`'s edits."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from ptfile.checkpoint import Checkpoint
from ptfile.editing.draft import Draft, EditContext
from ptfile.editing.finishing import finish
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Pipeline
from ptfile.limits import Limits
from ptfile.tensors.base import Tensor
from ptfile.tensors.computed_buffers import ComputedBuffers, is_computed
from ptfile.trees.copying import copied
from ptfile.trees.graph import Graph
from ptfile.trees.names import Names
from ptfile.writing.provenance import describe_source


def edit_tree(checkpoint: Checkpoint, pipeline: Pipeline, options: Options, held: ExitStack) -> Any:
    """Apply the pipeline to a checkpoint's own tree. The tensors of the result are still lazy."""
    file, is_mapped = checkpoint._file, options.is_given("map")
    objects = "plain" if is_mapped else "load"  # a map leaves no object
    context = EditContext(file, checkpoint._limits, objects, held, options["accept"])
    context.source = context.opened = checkpoint
    context.origin = describe_source(checkpoint)
    draft = pipeline.apply(checkpoint.tree, context)
    context.matches.check()
    tree = finish(draft).tree
    return tree if is_mapped else _rejoin(tree, draft, checkpoint)


def _rejoin(tree: Any, draft: Draft, source: Checkpoint) -> Any:
    """Make names that were one object, such as a tied Parameter, one again if treated alike."""
    if len(set(map(id, source.values()))) == len(source):
        return tree
    firsts: dict[object, Tensor] = {}
    repeats = {}
    for name, tensor in Names(tree, source._limits).tensors.items():
        original = source.get(draft.entries[name].source_name, tensor)
        first = firsts.setdefault((id(original), tensor._identity()), tensor)
        if first is not tensor:
            repeats[id(tensor)] = first
    return Graph(tree, source._limits).replace(repeats) if repeats else tree


def hold_computed(graph: Graph, limits: Limits) -> tuple[Graph, ComputedBuffers | None]:
    """Put a view of memory, which is yet to be filled, in the place of each computed tensor."""
    if not any(map(is_computed, graph.tensors.values())):
        return graph, None
    buffers = ComputedBuffers()
    return Graph(copied(graph.root, buffers.stand_in), limits), buffers
