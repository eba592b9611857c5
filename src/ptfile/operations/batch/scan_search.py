"""What `verify --recursive` and `scan --recursive` take: files by content, however named."""

from __future__ import annotations

from ptfile.errors import Error, LimitError, NotACheckpointError
from ptfile.formats import members, sniffing, table
from ptfile.formats.contract import HEAD
from ptfile.formats.opener import Opener
from ptfile.operations.batch.search import Candidate, is_foreign_model
from ptfile.operations.scan import scan, torch_rules
from ptfile.operations.scan.leftovers import LOOK_INTO
from ptfile.pickling.machine import Dialect
from ptfile.pickling.stream import Stream
from ptfile.sources import compression
from ptfile.sources.base import MemorySource, Source, Window
from ptfile.sources.locations import StorageOptions, is_url

_NAMED = ("weights", "bin", "pickle")
_UNPACKED_LOOK = 1 << 16


def can_be_verified(file: Candidate) -> bool:
    """All that a reader takes. In a store, where each look is a request, the names must do."""
    if not file.is_loose or members.is_litter(file.name):
        return False
    if sniffing.by_name(file.name) in _NAMED or is_foreign_model(file):
        return True
    if is_url(file.path):
        return file.name.endswith(".npy")
    try:
        record = file.folder.record(file.name)
        format = sniffing.format_inside(record) if record else None
        if format is None or format.is_foreign:
            return False
        return format.role != "wrapper" or _holds_anything(file.path, file.options)
    except (Error, OSError):
        return True  # verifying will say why it cannot be read


def might_be_unpickled(file: Candidate) -> bool:
    """Also pickles with no signature, and those that hide among another checkpoint's files."""
    if file.is_loose and (sniffing.by_name(file.name) in _NAMED or is_foreign_model(file)):
        return True
    if not (file.is_loose or _may_be_stray(file.name)):
        return False
    try:
        if (record := file.folder.record(file.name)) is None:
            return False
        source = _unpacked(record.as_source())
        format = table.identify(source.peek(0, HEAD))
        if format is None or format.is_foreign:
            return is_unmarked_pickle(source) or _has_code(file, source)
        if not file.is_loose:
            return format.name == "pickle"
        return format.role != "wrapper" or _holds_anything(file.path, file.options)
    except (Error, OSError):
        return True  # the scan will say why it cannot be read


def _has_code(file: Candidate, source: Source) -> bool:
    is_suspect = sniffing.could_hold_code(source, file.opening)
    return is_suspect and scan(file.path, storage_options=file.options).has_code


def _may_be_stray(name: str) -> bool:
    """In the folder of a checkpoint, and by its name none of that checkpoint's own files."""
    base = name.rpartition("/")[2]
    is_own = base.isdecimal() or base.endswith((".distcp", ".metadata", ".debug_pkl"))
    return not is_own and not any(base in format.markers for format in table.FORMATS)


def _unpacked(source: Source) -> Source:
    """The start of a compressed file's content, so that a large table is not unpacked whole."""
    head = source.peek(0, HEAD)
    format, codec = table.identify(head), compression.codec_of(head)
    if not (codec and format and format.role == "wrapper"):
        return source
    start = compression.compressed_head(source, codec, _UNPACKED_LOOK)
    # zlib's two bytes can be chance. Any other stream that gives nothing is damaged.
    return MemorySource(start) if start or codec == "zlib" else source


def is_unmarked_pickle(source: Source) -> bool:
    """Old protocols have no signature, and any text that begins with "c" seems to name a global."""
    opener = Opener(thorough=True)
    window = Window(source, 0, min(source.size, LOOK_INTO))
    names = opener.open_files.census.globals
    try:
        opener.unpickle(Stream(window, opener.limits), Dialect())
    except Error as error:
        if isinstance(error, OSError | LimitError):
            raise
        real = [name for name in names if all(map(str.isidentifier, name.split(".")))]
        return any(map(torch_rules.is_dangerous, real))
    return bool(names)


def _holds_anything(archive: str, options: StorageOptions) -> bool:
    report = scan(archive, storage_options=options)
    is_other = all(problem.kind == NotACheckpointError.__name__ for problem in report.problems)
    return bool(report.format or report.foreign or report.dangerous) or not is_other
