"""A conversion whose output is a template with the source's weights."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from ptfile import collector
from ptfile.editing.draft import Draft
from ptfile.editing.finishing import Finished
from ptfile.editing.like.filling import Filler
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Pipeline
from ptfile.errors import Error, UsageError
from ptfile.formats.contract import FormatCapabilities
from ptfile.models.agreement import Description, describe_folder, describe_model
from ptfile.models.config import edited
from ptfile.models.source import ModelSource
from ptfile.opening.inputs import Input
from ptfile.operations.convert.conversion import (
    open_parts,
    refuse_what_needs_a_root,
    select_config_keys,
)
from ptfile.operations.convert.report import ConvertReport, PlannedPart, make_report
from ptfile.sources.folders import Folder
from ptfile.text import listing
from ptfile.wording import option
from ptfile.writing.plan import Plan
from ptfile.writing.templates.output import TemplateOutput

# What the template settles.
_CONTRADICTING = ("dtype", "keep_dtype", "format", "max_shard_size", "metadata", "set", "salvage")


def run_conversion_like(source: Input, options: Options) -> ConvertReport:
    """Open a template and a source, fill each part of the one from the other, and then write."""
    _refuse_contradictions(options)
    pipeline = Pipeline(options)
    with ExitStack() as held:
        output = TemplateOutput(options, held)
        model = ModelSource(source, options, held, for_folder=output.template.parts is not None)
        # Edits see whole names, as they do for any target without nesting.
        flat = output.options._replace(capabilities=FormatCapabilities(""), folder=None)
        with collector.Paused():
            if model.parts:
                refuse_what_needs_a_root(model.parts, pipeline, flat, model.file)
            contexts = open_parts(model, flat, held)
            _require_same_parts([context.part for _, context in contexts], output, model.file)
            drafts = [pipeline.apply(opened.tree, context) for opened, context in contexts]
            drafts[0].context.matches.check()
            if model.parts:
                output.check_weightless_parts(model.parts, model.opener)
            output.start(model.list_files())
            parts = [_plan_part(draft, output, options) for draft in drafts]
        output.write()
        report = make_report(model.file, parts, output.folder, (), options)
        return replace(report, format=output.format_name, shards=output.shards, model_key=None)


def _refuse_contradictions(options: Options) -> None:
    given = [
        keyword for keyword in _CONTRADICTING if options[keyword] not in (None, False, (), [], {})
    ]
    for keyword in [*given, *["tied"] * (options["tied"] == "drop")]:
        problem = f"{option(keyword)} cannot go with {option('like')}"
        raise UsageError(f"{problem}, since the output has the template's form")


def _require_same_parts(parts: list[str], output: TemplateOutput, file: str) -> None:
    if sorted(parts) != sorted(output.formats):
        own, theirs = (listing([p or "." for p in each], 10) for each in (parts, output.formats))
        raise UsageError(
            f"its parts are {own}, and the template's are {theirs}",
            advice="give one part of each by its path",
            file=file,
        )


def _plan_part(draft: Draft, output: TemplateOutput, options: Options) -> PlannedPart:
    context = draft.context
    format = output.formats[context.part]
    try:
        for check in draft.final_checks:
            check()
        asked = select_config_keys(context.part, output.options.config, output.template.parts)
        output.check_source(context.part, _describe_source(draft, options), asked)
        patches = Filler(draft, format).list_patches()
        files = output.add_part(context.part, patches, asked)
    except Error as error:
        raise error._at(file=context.file) from None
    return PlannedPart(
        draft, Finished(None, {}, draft.rounding), Plan(output.options, files, format.changes, {})
    )


def _describe_source(draft: Draft, options: Options) -> Description:
    """Find the source's config as the edits leave it, and the tokenizer that it was tuned with."""
    context = draft.context
    assert context.opened is not None and context.model is not None
    config, tokenizer, _ = describe_model(context.opened)
    opener, given = context.model.opener, options["lora"]
    adapters = given if isinstance(given, list | tuple) else [given]
    for adapter in filter(None, () if context.part else adapters):
        if isinstance(folder := opener.open_files.resolve(adapter), Folder):
            tokenizer = describe_folder(folder, opener).tokenizer or tokenizer
    return Description(
        edited(config, draft.config_changes).config, tokenizer, context.opened.metadata
    )
