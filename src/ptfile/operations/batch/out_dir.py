"""`--out-dir`: converts each of many checkpoints into one folder."""

from __future__ import annotations

import os
import re
import tempfile
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain, count, takewhile
from typing import Any

from ptfile.checkpoint import Checkpoint
from ptfile.editing.options import Options
from ptfile.errors import CorruptError, Error, UsageError, warn
from ptfile.formats.opener import Opener
from ptfile.formats.table import FOREIGN, FOREIGN_SUFFIXES, SUFFIXES, WRITABLE
from ptfile.models.parts import parts_of
from ptfile.operations.batch import receipts
from ptfile.operations.batch.receipts import Receipt
from ptfile.operations.convert import convert
from ptfile.operations.convert.conversion import run_conversion
from ptfile.operations.convert.report import ConvertReport
from ptfile.operations.open import open as open_checkpoint
from ptfile.sources.downloads import sharing_downloads
from ptfile.sources.leftovers import ASIDE, hidden_files_in
from ptfile.sources.locations import StorageOptions, child, display_name, is_url, local_path
from ptfile.sources.places import is_stream
from ptfile.text import quoted
from ptfile.wording import option
from ptfile.writing.container import needs_own_suffix
from ptfile.writing.provenance import identify_file
from ptfile.writing.suffixes import PICKLE_SUFFIXES, suffix_of

_PLANNING: dict[str, Any] = {"dry_run": True, "force": True}
_WEIGHTS_ALONE: dict[str, Any] = {"dry_run": False, "config": None}
_SUFFIX = rf"({'|'.join(map(re.escape, SUFFIXES))}|\.index\.json)+$"
# The output of a split GGUF is the whole model, and must not be named as a part.
_FOREIGN_SUFFIX = rf"(-[0-9]{{5}}-of-[0-9]{{5}}\.gguf|\.weights\.json|{'|'.join(map(re.escape, FOREIGN_SUFFIXES))})$"


def is_output(path: str, out_dir: str, arguments: tuple[str, ...]) -> bool:
    """Whether a search met an earlier run's output, in an output folder below what it searched."""

    def lies_in(inner: str, folder: str) -> bool:
        inner, folder = (
            p if is_url(p) else os.path.abspath(local_path(p)) for p in (inner, folder)
        )
        return f"{inner}/".replace(os.sep, "/").startswith(
            folder.replace(os.sep, "/").rstrip("/") + "/"
        )

    return lies_in(path, out_dir) and not any(lies_in(given, out_dir) for given in arguments)


def _renamed(name: str, stem: str, source: str, format: str | None, *, is_folder: bool) -> str:
    if is_folder:
        return stem
    if format is None:
        return name if needs_own_suffix(source) else f"{stem}.pt"
    if format == "pickle":
        return name if suffix_of(name) in PICKLE_SUFFIXES else f"{stem}.pkl"
    return stem + next(iter(WRITABLE[format].suffixes), ".pt")


def output_names(sources: list[str], format: str | None, *, is_folder: bool) -> dict[str, str]:
    """Each source's path below the folder that they all share, with the format's suffix.

    With no format, the name lets kept objects stay in their container. Other frameworks' files
    change no checkpoint's name: each gets a free one, as model.onnx.safetensors beside model.pt's.
    """
    foreign = dict.fromkeys(filter(_is_foreign, sources))
    names: dict[str, str] = {}
    for source, path in _below([source for source in sources if source not in foreign]).items():
        name = _renamed(path, re.sub(_SUFFIX, "", path), source, format, is_folder=is_folder)
        if names.setdefault(name, source) != source:
            both = f"{quoted(display_name(names[name]))} and {quoted(display_name(source))}"
            raise UsageError(f"{both} would both be written to {quoted(name)}")
    paths = _below(sources)
    stems = {source: re.sub(_FOREIGN_SUFFIX, "", paths[source]) for source in foreign}
    uses = Counter(stems.values())
    for source, stem in stems.items():
        path = paths[source]
        choices = chain([stem] * (uses[stem] == 1), [path], (f"{path}.{n}" for n in count(2)))
        renamed = (
            _renamed(path, each, source, format or "zip", is_folder=is_folder) for each in choices
        )
        names[next(name for name in renamed if name not in names)] = source
    named = {source: name for name, source in names.items()}
    return {source: named[source] for source in sources}


def _below(sources: list[str]) -> dict[str, str]:
    paths = [display_name(s) if is_url(s) else os.path.abspath(local_path(s)) for s in sources]
    steps = [re.split(r"[/\\]+", path.rstrip("/")) for path in paths]
    columns = zip(*(path[:-1] for path in steps), strict=False)
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    return {
        source: "/".join(s.replace(":", "") for s in path[shared:] if s not in ("", ".", ".."))
        for source, path in zip(sources, steps, strict=True)
    }


def _is_foreign(source: str) -> bool:
    """People also call torch checkpoints .t7 and .h5, so a local file's content has the last word."""
    if not re.search(_FOREIGN_SUFFIX, display_name(source)):
        return False
    origin = identify_file(source)
    return origin is None or origin.format in FOREIGN or source.endswith(".keras")


class Assignment(tuple[Any, ...]):
    """The files of one source, which know their target, so that a task carries only its own."""

    target: str


def assign(source: Any, target: str) -> Assignment:
    assignment = Assignment(source if isinstance(source, list) else [source])
    assignment.target = target
    return assignment


@sharing_downloads()
def convert_assigned(source: Assignment, **options: Any) -> ConvertReport:
    """Convert, unless the target is current. Only what `--out-dir` wrote is replaced unasked."""
    target, storage = source.target, options["storage_options"]
    if not is_url(target) and any(os.path.realpath(p) == os.path.realpath(target) for p in source):
        raise UsageError("its output would replace it; choose another --out-dir", file=target)
    # Taken first, so that a source which changes meanwhile is converted again next time.
    origin, recipe = receipts.source_digest(source), receipts.recipe_digest(source, options)
    is_folder = options["max_shard_size"] is not None
    output_files = partial(receipts.output_files, target, storage, is_folder=is_folder)
    kept = receipts.read(target, storage) if (files := output_files()) or is_folder else None
    if kept and kept.source != origin:
        kept = None  # another source's output is not this one's to replace
    # Side files that someone else put there, or edited, stay as they are.
    copies = receipts.copies_in(target, kept, storage) if kept else {}
    if files and not options["force"]:
        now = receipts.receipt_for(origin, recipe, files, storage)
        if skipped := _skipped(source, kept, now._replace(side_files=[*copies.values()]), options):
            return skipped
    if not (options["dry_run"] or is_url(target)):
        os.makedirs(os.path.dirname(local_path(target)), exist_ok=True)
    renewal = {"target": target, "own_copies": copies, "replaces_weights": bool(files)}
    renewal["force"] = options["force"] or (bool(files) and not is_folder)
    report = run_conversion(list(source), Options(options | renewal))
    if not options["dry_run"]:
        receipt = receipts.receipt_for(origin, recipe, output_files(), storage)
        _keep(target, receipt._replace(side_files=_stamp_copies(target, report, storage)), storage)
    return report


def _stamp_copies(target: str, report: ConvertReport, storage: StorageOptions) -> list[str]:
    """Stamp the side files that are as the conversion makes them."""
    names = [c.name for c in report.changes if c.reason in ("copied", "replaced", "same")]
    return [receipts.side_file_stamp(target, name, storage) for name in names]


def _plan_if_complete(
    source: Assignment, options: dict[str, Any], faults: Collection[str]
) -> ConvertReport | None:
    """Report a dry run, unless it gives a side file a fate that is among `faults`."""
    plan = convert(list(source), source.target, **options | _PLANNING)
    if any(change.kind == "file" and change.reason in faults for change in plan.changes):
        return None
    return replace(plan, dry_run=False, skipped=True)


def _skipped(
    source: Assignment, kept: Receipt | None, now: Receipt, options: dict[str, Any]
) -> ConvertReport | None:
    """The report for an output that stays, or None for one that may be written again."""
    target, storage = source.target, options["storage_options"]
    name = display_name(target)
    if kept and now.written and kept.written == now.written:
        if not now.recipe or kept.recipe != now.recipe:
            return None
        if kept.touched == now.touched:
            # A side file that differs has been edited since, and stays.
            return _plan_if_complete(source, options, ["copied"])
    held = ExitStack()
    try:
        found = _models_in(target, options, held)
    except Error as error:
        held.close()
        if isinstance(error, OSError):
            raise
        if kept and (isinstance(error, CorruptError) or _is_empty(target)):
            warn(f"{name} does not open, and is written again")
            return None
        raise _not_ours(target, "does not open") from None
    with held:
        report = _compared(source, found, options)
    if options["max_shard_size"] is not None and not any(map(is_stream, source)):
        if (plan := _plan_if_complete(source, options, ["copied", "replaced"])) is None:
            return None
        same = _stamp_copies(target, plan, storage)
        report, now = plan, now._replace(side_files=sorted({*now.side_files, *same}))
    if not options["dry_run"]:
        _keep(target, now, storage)
    return report


def _models_in(output: str, options: dict[str, Any], held: ExitStack) -> dict[str, Checkpoint]:
    """An output's checkpoint, or that of each of its parts."""
    limits, storage = options["limits"], options["storage_options"]
    opener = Opener(None, limits, storage)
    held.callback(opener.open_files.close)
    if options["max_shard_size"] is not None and (parts := parts_of(output, opener)):
        name = display_name(output)
        return {part: parts.open(part, opener, name, None, False) for part in parts.weights}
    return {"": held.enter_context(open_checkpoint(output, limits=limits, storage_options=storage))}


def _compared(
    source: Assignment, found: dict[str, Checkpoint], options: dict[str, Any]
) -> ConvertReport:
    """Convert into a temporary folder, and refuse an output that differs from that."""
    from ptfile.operations.diff import diff

    target, threads = source.target, options["threads"]
    hidden = hidden_files_in(tempfile.gettempdir())
    with tempfile.TemporaryDirectory(hidden.claim() + ASIDE, "ptfile-") as folder:
        trial = os.path.join(folder, os.path.basename(display_name(target)))
        report = convert(list(source), trial, **options | _WEIGHTS_ALONE)
        with ExitStack() as held:
            wanted = _models_in(trial, options, held)
            if _described(found) != _described(wanted):
                raise _not_ours(
                    target, "has another format or other metadata than this would write"
                )
            try:
                same = all(
                    diff(found[part], wanted[part], all_tensors=True, threads=threads).ok
                    for part in wanted
                )
            except CorruptError:
                raise _not_ours(target, "is damaged") from None
    if not same:
        raise _not_ours(target, "holds other tensors or values than this would write")
    shown = display_name(target)
    outputs = [
        shown if path == trial else child(shown, os.path.relpath(path, trial).replace(os.sep, "/"))
        for path in report.outputs
    ]
    return replace(report, target=shown, outputs=tuple(outputs), skipped=True)


def _described(models: dict[str, Checkpoint]) -> dict[str, tuple[str, dict[str, str]]]:
    return {part: (each.format, {"format": "pt"} | each.metadata) for part, each in models.items()}


def _is_empty(target: str) -> bool:
    """As a power cut can leave a new file."""
    return os.path.isfile(target) and not os.path.getsize(target)


def _not_ours(target: str, fault: str) -> UsageError:
    problem = f"it exists, and {fault}; pass {option('force', True)} to replace it"
    return UsageError(problem, file=display_name(target))


def _keep(target: str, receipt: Receipt, storage: StorageOptions) -> None:
    try:
        receipts.write(target, receipt, storage)
    except OSError as error:
        warn(
            f"{display_name(target)}: its record cannot be written ({error.strerror or error}), "
            "so the next run will compare it by value"
        )
