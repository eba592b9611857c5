"""The one ordered list of edits, which `convert`, `merge`, `load` and `save` all apply.

An edit is a module of this package with a function `prepare(options)`. That checks the edit's
options before any file is opened, and returns a function that edits a `Draft`.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ptfile.editing.options import Options
from ptfile.errors import Error

if TYPE_CHECKING:
    from ptfile.editing.draft import Draft, EditContext

Edit: TypeAlias = Callable[["Draft"], None]


class Stage(NamedTuple):
    """A line of the pipeline. Its module is imported only when one of its keywords is given."""

    module: str
    keywords: tuple[str, ...] = ()  # with none, it always runs
    is_for_root: bool = False  # in a model of several parts, it edits only the one at the top


_LAST_OF_SELECTING = Stage("placeholders")
PIPELINE = (
    Stage("set_values", ("set",)),
    Stage("objects"),
    Stage("select", ("include", "exclude", "salvage")),
    _LAST_OF_SELECTING,
    Stage("densify", ("densify", "like")),
    Stage("merges.prefixes", ("is_merged",)),
    Stage("merges.combining", ("merge",)),
    Stage("adapters.folding", ("lora", "strength")),
    Stage("layers", ("drop_layers",), is_for_root=True),
    Stage("probe", ("probe",)),
    Stage("maps.applying", ("map",), is_for_root=True),
    Stage("flatten"),
    Stage("rename", ("strip_prefix", "rename", "reindex")),
    Stage("transpose", ("transpose",)),
    Stage("cast", ("dtype", "keep_dtype")),
)


def has_edits(options: Options) -> bool:
    return any(options.is_given(keyword) for stage in PIPELINE for keyword in stage.keywords)


class Pipeline:
    """The edits that one call asks for, with their options checked."""

    def __init__(self, options: Options) -> None:
        self._edits: dict[Stage, Edit] = {
            stage: import_module(f"ptfile.editing.{stage.module}").prepare(options)
            for stage in PIPELINE
            if not stage.keywords or any(map(options.is_given, stage.keywords))
        }
        self._options, self._has_edits = options, has_edits(options)
        self._needs_weights = any(map(options.is_given, ("densify", "is_merged", "lora", "like")))
        self.root_keywords = [stage.keywords[0] for stage in self._edits if stage.is_for_root]

    def apply(self, tree: object, context: EditContext) -> Draft:
        """Make a draft of a tree, and edit it. The caller checks `context.matches` afterwards."""
        from ptfile.editing.draft import Draft  # which a `load` without edits does without

        source, decoding = context.source, None
        try:
            if source is not None and (self._needs_weights or source._decoding):
                from ptfile.editing.decoding import decode_source, follow_decoding

                stored, decoding = source.tree, decode_source(context, self._options)
                tree = source.tree if tree is stored else tree
            draft = Draft(tree, context, is_edited=self._has_edits)
            for stage, edit in self._edits.items():
                if context.has_parts and draft.excluded and not draft.entries:
                    break  # the filters take nothing of this part
                if not (stage.is_for_root and context.part):
                    edit(draft)
                if decoding and stage is _LAST_OF_SELECTING:
                    follow_decoding(draft, decoding, self._options)
        except Error as error:
            if not context.has_parts:
                context.matches.check()  # a mistyped pattern explains whatever went wrong after it
            raise error._at(file=context.file) from None
        return draft
