"""The sources of a merge. The main one is converted, and the others are drafted beside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ptfile.editing.draft import Draft
from ptfile.editing.merges.aligning import list_unshared
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Pipeline
from ptfile.errors import UsageError
from ptfile.models.source import ModelSource
from ptfile.opening.inputs import Input
from ptfile.wording import option
from ptfile.writing.provenance import describe_source


class Drafts(NamedTuple):
    """One part of each source, selected and stripped of its prefix."""

    models: list[Draft]  # in the caller's order
    base: Draft | None

    @property
    def all(self) -> list[Draft]:
        return [*self.models, self.base] if self.base else self.models


class Sources:
    """Takes the sources through the pipeline as far as names are concerned."""

    def __init__(self, sources: Sequence[Input], main: int, options: Options) -> None:
        self._count, self._main = len(sources), main
        self._inputs = [*sources] if options["base"] is None else [*sources, options["base"]]
        keywords = ("include", "exclude", "densify", "is_merged", "source_prefix")
        self._pipeline = Pipeline(Options({keyword: options[keyword] for keyword in keywords}))
        self._models: list[ModelSource] = []

    def draft(self, main: Draft) -> Drafts:
        """Draft the same part of each source as `main` is of the main one."""
        own = main.context.model
        assert own is not None
        if not self._models:
            self._models = [
                own if index == self._main else own.open_alike(source)
                for index, source in enumerate(self._inputs)
            ]
            _require_same_parts(self._models, own)
        drafts = [main if model is own else self._draft_like(main, model) for model in self._models]
        keyless = [model for model in self._models if model.missed_key]
        if own.missed_key and len(keyless) == len(self._models):
            raise own.missed_key
        for model in keyless:
            main.report("source", model.file, f"taken whole, as it lacks the {option('key')}")
        return Drafts(drafts[: self._count], next(iter(drafts[self._count :]), None))

    def _draft_like(self, main: Draft, model: ModelSource) -> Draft:
        source, opened = model.open(main.context.part)
        context = replace(
            main.context,
            file=source._file,
            limits=source._limits,
            source=source,
            opened=opened,
            origin=describe_source(source),
            model=model,
        )
        return self._pipeline.apply(source.tree, context)


def _require_same_parts(models: Sequence[ModelSource], main: ModelSource) -> None:
    def list_parts(model: ModelSource) -> list[str]:
        return [part or "." for part in model.parts.weights] if model.parts else ["."]

    for model in models:
        if problems := list_unshared(list_parts(model), list_parts(main), main.file):
            raise UsageError(
                f"its parts differ from those of {main.file}: {'; '.join(problems)}",
                advice="merge each part that they share by its path",
                file=model.file,
            )
