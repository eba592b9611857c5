"""Strips the prefix from each source of a merge, so that their names can be compared."""

from __future__ import annotations

from ptfile.editing import rename
from ptfile.editing.draft import Draft
from ptfile.editing.flatten import flatten_for_target
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.trees.patterns import as_list


def prepare(options: Options) -> Edit:
    prefixes = as_list(options["source_prefix"])
    strip = rename.prepare(Options({"strip_prefix": prefixes}))

    def strip_source(draft: Draft) -> None:
        flatten_for_target(draft)
        if prefixes:
            strip(draft)
        for prefix in prefixes:  # an adapter or a layer rule may name what the filters took out
            draft.excluded = [
                name.removeprefix(prefix).removeprefix(".") for name in draft.excluded
            ]

    return strip_source
