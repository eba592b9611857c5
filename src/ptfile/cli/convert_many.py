"""`ptfile convert --out-dir`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ptfile.cli.runs import Run
from ptfile.formats.table import WRITABLE
from ptfile.operations.batch.out_dir import assign, convert_assigned, is_output, output_names
from ptfile.operations.batch.search import is_model, is_model_with_tensors
from ptfile.operations.convert.report import ConvertReport
from ptfile.sources.locations import child


def convert_many(
    files: tuple[str, ...],
    out_dir: str,
    rest: dict[str, Any],
    show: Callable[[ConvertReport], None],
) -> int:
    run = Run(rest)
    if rest["objects"] != "keep":
        rest["format"] = rest["format"] or "safetensors"
    is_folder = bool(rest["max_shard_size"])
    holds = WRITABLE[rest["format"] or "zip"].holds
    wanted = is_model if holds and holds.nesting else is_model_with_tensors
    folder, sources = run.reachable(out_dir), run.sources(files, wanted)
    firsts = [source[0] if isinstance(source, list) else source for source in sources]
    pairs = [
        (s, f) for s, f in zip(sources, firsts, strict=True) if not is_output(f, folder, files)
    ]
    names = output_names([first for _, first in pairs], rest["format"], is_folder=is_folder)
    assigned = [assign(source, child(folder, names[first])) for source, first in pairs]
    return run.each(convert_assigned, assigned, show, bar="converting")
