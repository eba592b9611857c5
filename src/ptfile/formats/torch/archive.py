"""What torch's four kinds of zip have in common: records under one root, zipped or unzipped."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import dropwhile, islice, takewhile
from typing import Any

from ptfile.errors import CorruptError
from ptfile.formats.containers.zip import two_records
from ptfile.formats.containers.zip_directory import ZipRecord, differ
from ptfile.formats.contract import HEAD, Contents, ReaderContext, parent_of
from ptfile.formats.dialect import FileDialect, Findings
from ptfile.formats.torch.reserved import guard_reserved
from ptfile.sources.folders import Archive, Folder
from ptfile.sources.records import Record, lost_record
from ptfile.tensors.base import SWAP
from ptfile.text import quoted, shorten
from ptfile.wording import convert_with

MOST_HEADERS_CHECKED = 2000


def is_root(folder: Folder, name: str, opening: ReaderContext) -> bool:
    """Whether the data.pkl of this name is an archive's own, and not a file that is so called."""
    root = parent_of(name)
    if not folder.is_archive:
        signs = ("version", ".data/version", "byteorder", "data/0")
        has_sign = any(folder.has(root + sign) for sign in signs)
        return has_sign or any(folder.subfolder(root + "data").files())
    if folder.has(root + "version") or (record := folder.record(name)) is None:
        return True
    format = opening.identify(record.as_source().peek(0, HEAD))
    return format is None or format.name == "pickle"


class TorchArchive:
    """A folder of records under one root. Like torch, it ignores the case of names."""

    def __init__(self, subfolder: Folder, opening: ReaderContext) -> None:
        folder, self.root = subfolder.outermost()
        self.opening, self.file, self._folder = opening, folder.name, folder
        self.findings: list[Findings] = []  # not the dialects, which refer to this
        self._parts: dict[Record, Contents] = {}
        self._has_faults = self._has_looked_up = False
        self.storages: list[Record] = []
        self._find = folder.records.get if isinstance(folder, Archive) else folder.record
        self._folded: dict[str, Record] = {}
        if isinstance(folder, Archive):
            self._fold_case(folder)
        order = self.text("byteorder")
        if order not in (None, "little", "big"):
            raise CorruptError(f"the byte order is {quoted(order or '')}", file=self.file)
        self.byte_order, self.pending = order, SWAP if order == "big" else 0
        self._has_version = bool(self.text(".data/version") or self.text("version"))

    def _fold_case(self, archive: Archive) -> None:
        skip, names = len(self.root), "\n".join(archive.records)
        if names.lower() == names or names.replace(self.root, "").islower():
            return
        for name, record in archive.records.items():
            if name.lower().startswith(self.root.lower()):
                other = self._folded.setdefault(name[skip:].lower(), record)
                # TorchScript and packages keep source files, whose case is their own affair.
                if differ(other, record) and not name.lower().endswith((".py", ".debug_pkl")):
                    self.opening.damaged(two_records(record))

    def record(self, name: str) -> Record | None:
        return self._find(self.root + name) or self._folded.get(name.lower())

    def records_from(self, name: str) -> Iterator[Record]:
        """An archive's records in its own order, starting at the one of this full name."""
        records = self._folder.records if isinstance(self._folder, Archive) else {}
        first = records.get(name)
        return dropwhile(lambda record: record is not first, records.values() if first else ())

    def names(self) -> list[str]:
        return list(self._folder.subfolder(self.root).files())

    def text(self, name: str) -> str | None:
        is_there = self._folder.is_archive or self._folder.has(self.root + name)
        record = self.record(name) if is_there else None
        if record is None:
            return None
        try:
            if record.nbytes > 1024:
                raise record.blame(CorruptError(f"it holds {record.nbytes} bytes, not a word"))
            return self.opening.content(record).decode("utf-8", "replace").strip()
        except CorruptError as error:
            if name == "byteorder":  # without it no number can be trusted
                raise
            self.opening.damaged(error)
            return None

    def require(self, name: str) -> Record:
        record = self.record(name)
        if record is None:
            raise CorruptError("it is missing", file=self.file, record=self.root + name)
        return record

    def storage(self, name: str, key: str, nbytes: int) -> Record:
        record, self._has_looked_up = self.record(name), True
        if record is None or not _is_whole(record, nbytes):
            return self._lost(name, nbytes, "its storage is missing from the checkpoint")
        record.key = key
        self.storages.append(record)
        if record.nbytes < nbytes:
            problem = f"its storage is short: it has {record.nbytes} bytes and needs {nbytes}"
            return self._lost(name, nbytes, problem)
        return record

    def _lost(self, name: str, nbytes: int, problem: str) -> Record:
        self._has_faults = True
        advice = f"{convert_with('salvage')} recovers the other tensors"
        error = CorruptError(problem, salvage_advice=advice)
        return lost_record(self.file, self.root + shorten(name), nbytes, error)

    def embedded(self, record: Record) -> Any:
        """The tree of a record that is a checkpoint itself."""
        if record not in self._parts:
            self._parts[record] = self.opening.read(record)
        return self._parts[record].tree

    def is_laid_out_for_torch(self) -> bool:
        if not isinstance(self._folder, Archive) or self.root.count("/") != 1:
            return False
        first, last = next(iter(self._folder.records)), next(reversed(self._folder.records))
        return first.startswith(self.root) and last.startswith(self.root) and self._has_version

    def add_findings(self, contents: Contents) -> Contents:
        """With the archive's records, and all that was found in them."""
        storages, unused = self._used_and_unused()
        others = self._others(unused)
        pickles = [record for each in self.findings for record in each.pickles]
        guard_reserved(storages, pickles)
        parsed = {*self._parts, *pickles}
        own = Contents(
            "",
            None,
            storages=storages,
            side_records=[record for record in others if record not in parsed],
            traits=["big-endian"] if self.byte_order == "big" else [],
            has_faults=self._has_faults,
        )
        pickled = [each.added_to(Contents("", None)) for each in self.findings]
        return contents.including(own, *pickled, *self._parts.values())

    def _used_and_unused(self) -> tuple[list[Record], Iterable[tuple[str, Record]]]:
        """Each storage once, and the rest of an archive's records by name."""
        records = self._folder.records if isinstance(self._folder, Archive) else {}
        if self.storages and not self._has_looked_up and len(self.findings) == 1:
            # One pickle took them in turn, so they are a stretch of the directory.
            first = self.storages[0]
            before = list(takewhile(lambda item: item[1] is not first, records.items()))
            left = len(records) - len(before) - len(self.storages)
            return self.storages, before + list(islice(reversed(records.items()), left))[::-1]
        used = dict.fromkeys(self.storages)
        return list(used), [(name, r) for name, r in records.items() if r not in used]

    def _others(self, unused: Iterable[tuple[str, Record]]) -> list[Record]:
        """The unused records under the root, with their headers checked."""
        others = [record for name, record in unused if name.lower().startswith(self.root.lower())]
        # A damaged name in the directory would hide a record that changes the rest's meaning.
        if len(others) <= MOST_HEADERS_CHECKED and not (others and others[0].source.remote):
            for record in others:
                try:
                    if isinstance(record, ZipRecord) and not record.error:
                        record.skip_header(
                            record.source.read(record.position, record.header_size()), 0
                        )
                except CorruptError as error:
                    self.opening.damaged(record.blame(error))
        return others


def _is_whole(record: Record, nbytes: int) -> bool:
    is_whole_at = getattr(record, "is_whole_at", None)  # of the record at which a file was cut
    return is_whole_at is None or bool(is_whole_at(nbytes))


class ArchiveDialect(FileDialect):
    """Storages are the records `prefix + key + suffix`."""

    def __init__(self, archive: TorchArchive, prefix: str, suffix: str = "") -> None:
        super().__init__(archive.opening, archive.file)
        self.archive, self.pending = archive, archive.pending
        archive.findings.append(self.findings)
        self._prefix, self._suffix, self._folder = prefix, suffix, archive.root + prefix
        self._upcoming = archive.records_from(f"{self._folder}0{suffix}")
        self._next = next(self._upcoming, None)

    def record(self, key: str, nbytes: int, itemsize: int) -> Record:
        # torch lists storages in the order of their first use, which saves looking each one up.
        record = self._next
        if (
            type(record) is not ZipRecord
            or record.name != f"{self._folder}{key}{self._suffix}"
            or record.nbytes < nbytes
        ):
            return self.archive.storage(self._prefix + key + self._suffix, key, nbytes)
        record.key, self._next = key, next(self._upcoming, None)
        self.archive.storages.append(record)
        return record
