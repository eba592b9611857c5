"""From what a caller gave to `Contents`: finds the checkpoint in a folder or an archive."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ptfile import collector
from ptfile.errors import (
    UNREADABLE_HERE,
    CorruptError,
    Error,
    LimitError,
    UnsupportedError,
    UsageError,
    warn,
)
from ptfile.formats import members, table
from ptfile.formats.contract import HEAD, Contents, ReaderContext, parent_of
from ptfile.formats.file_opener import FileOpener, several
from ptfile.formats.members import Member
from ptfile.formats.open_files import SiblingFiles
from ptfile.formats.sniffing import is_lost
from ptfile.formats.survey import MOST_LOOKS, FolderSurvey, passed_over_by_name, sharded_model
from ptfile.sources.base import Source
from ptfile.sources.folders import Archive, Directory, Folder
from ptfile.sources.locations import AnySource, OneSource, display_name
from ptfile.sources.records import Record
from ptfile.text import natural_order, quoted
from ptfile.trees.selection import Key, OpenBytes, select
from ptfile.trees.surprises import is_hollow

NOT_ONE_FILE = "torch.load opens neither folders, wrapped files nor files in parts"


class Opener(FileOpener):
    """The `ReaderContext` that readers are given. It adds locations, folders and their members."""

    def open(self, location: AnySource, concat: Mapping[str, int] | None = None) -> Contents:
        """Read a checkpoint. The caller closes `open_files`, also after an error."""
        try:
            if not isinstance(location, list | tuple):
                contents = self._open_one(location)  # type: ignore[arg-type]
            elif len(location) == 1:
                contents = self._open_one(location[0])
            else:
                from ptfile.formats.sharded import ranks

                found = [self.open_files.resolve(each) for each in location]
                contents = ranks.read(found, self, display_name(location), concat or {}, _join)
                contents = contents._replace(torch_objection=NOT_ONE_FILE)
        except Error as error:
            if self._tolerant:  # this is how salvage opens a file
                error._drop_salvage_advice()
            raise error._at(file=display_name(location)) from None
        self._check_member_taken(contents, display_name(location))
        return contents._replace(torch_objection=NOT_ONE_FILE) if contents.wrappers else contents

    def select(self, contents: Contents, key: Key, file: str, open_bytes: OpenBytes) -> Any:
        """Find the subtree that a caller's key names."""
        return select(contents.tree, key, file, open_bytes)

    def archive_in(self, source: Source) -> Archive | None:
        """The files of a zip or tar, perhaps a compressed one, without a search for a checkpoint."""
        found = self._but(damage=[], member=None, _only_lists=True)._read_first(source).tree
        return found if isinstance(found, Archive) else None

    def _open_one(self, location: OneSource) -> Contents:
        found = self.open_files.resolve(location)
        indexed = self._folder_indexed_by(found, location) if isinstance(found, Source) else None
        with collector.Paused():
            if indexed:
                return self._read_member(*indexed)._replace(torch_objection=NOT_ONE_FILE)
            if isinstance(found, Folder):
                return self._read_folder(found)._replace(torch_objection=NOT_ONE_FILE)
            find = partial(self.open_files.folder_around, location) if found.reopens else None
            return self._but(_around=SiblingFiles(find))._read_source(found)

    def _folder_indexed_by(
        self, source: Source, location: OneSource
    ) -> tuple[Folder, Member] | None:
        """A data.pkl or .metadata means something only with the files beside it."""
        format = table.identify(source.peek(0, HEAD))
        if format is None or format.role != "values" or not source.reopens:
            return None
        around = self.open_files.folder_around(location)
        if around is None or around[1] not in table.DEFAULT_FILES or around[1] in table.MODEL_FILES:
            return None
        member = members.default_member(around[0], self)
        return (around[0], member) if member and not member.path else None

    def _read_folder(self, folder: Folder) -> Contents:
        named = self.member is not None
        wants_all = named or (self.is_thorough and bool(folder.files()))
        if not (folder.is_archive or wants_all) and (usual := members.default_member(folder, self)):
            return self._read_model(folder, usual)
        if self.seeks_code and not named:
            self.open_files.visited.append((folder, folder.files()))
        known = len(self.damage)
        held = FolderSurvey(folder, self)
        found = held.choices(named=named, thorough=self.is_thorough)
        if not found:
            if self.damage[known:] or (folder.is_archive and self.damage):
                raise self.damage.pop()
            raise members.none_found(folder, held.names)
        if not (folder.is_archive or wants_all):
            usual = next(iter(found.values())) if len(found) == 1 else sharded_model(found.values())
            if usual and folder.is_partial and "/" in usual.path:
                raise UsageError(
                    f"the cache has only {quoted(usual.name)}, which may be one part of this model",
                    advice="download the rest, or add that name to the URL",
                    file=folder.name,
                )
            if usual:
                return self._read_model(folder, usual)
        takes_all = self.is_thorough and not named
        has_torch = takes_all and not all(member.is_foreign for member in found.values())
        read = Opener._scan_beside_torch if has_torch and self.seeks_code else Opener._read_member
        contents = self._choose(
            dict.fromkeys(sorted(found, key=natural_order)),
            lambda opener, name: read(opener, folder, found[name]),
            folder.name,
        )
        if takes_all and not self.seeks_code:
            lost = self._note_lost_files(held.others)
            doubtful = [r for r in map(folder.record, held.doubtful) if r and r not in lost]
            contents = contents._replace(doubtful=[*doubtful, *contents.doubtful])
        if not folder.is_archive:
            return contents
        if not (named or self.is_thorough):
            contents = _passing_over(contents, held.passed_over(*found.values()))
        is_format = any(not m.is_foreign or m.name in found for m in held.claimed)
        wrappers = contents.wrappers if is_format else ["archive", *contents.wrappers]
        litter = members.litter(folder) if self.is_thorough else []
        side_records = [*held.others, *litter, *contents.side_records]
        return contents._replace(wrappers=wrappers, side_records=side_records)

    def _note_lost_files(self, records: Iterable[Record]) -> set[Record]:
        """Report as damage the files that stand in for weights, such as Git LFS pointers."""
        from ptfile.formats.diagnosis import diagnose

        lost = set()
        for record in records:
            with suppress(UnsupportedError):  # it is encrypted
                if is_lost(record, record.name, self):
                    lost.add(record)
                    self.damaged(diagnose(record.as_source()))
        return lost

    def _read_model(self, folder: Folder, model: Member) -> Contents:
        """The checkpoint that a directory stands for, with the names of the other weights."""
        contents = self._read_member(folder, model)
        if is_hollow(contents.tree) and (step := members.zero_step(folder, self)):
            model, contents = step, self._read_member(folder, step)
        if contents.shards:
            model = model._replace(fellows=[parent_of(model.path) + n for n in contents.shards])
        return _passing_over(contents, self._weights_beside(folder, model))

    def _weights_beside(self, folder: Folder, model: Member) -> list[str]:
        """This never fails, and the files that it looks into do not become the checkpoint's."""
        scout = Opener(limits=self.limits, tolerant=True)
        try:
            with suppress(Error, OSError):
                if isinstance(folder, Directory) and len(folder.files()) <= MOST_LOOKS:
                    is_index = model.fellows and model.path.endswith(table.INDEX)
                    view, known = scout.open_files.view_of(folder), [model] if is_index else []
                    return FolderSurvey(view, scout, known).passed_over(model)
        finally:
            scout.open_files.close()
        for names in (folder.files, folder.top_files):
            with suppress(Error, OSError):
                return passed_over_by_name(names(), model)
        return []

    def _read_shards(self, folder: Folder, names: Iterable[str]) -> Contents:
        from ptfile.formats.sharded import ranks

        inner = self._but(member=None)
        shards = {
            name: inner._read_member(folder, Member(name))
            for name in sorted(names, key=natural_order)
        }
        whole = ranks.merged(list(shards.values()), self, folder.name, {})
        if self.is_thorough and whole.has_faults:  # files that do not join may each be sound
            return several(shards)
        return whole._replace(format="huggingface")

    def _scan_beside_torch(self, folder: Folder, member: Member) -> Contents:
        """Skip another framework's file that cannot be read here, unless it could hide code."""
        if not member.is_foreign:
            return self._read_member(folder, member)
        trial, contents = self.apart(), Contents("", {})
        try:
            contents = trial._read_member(folder, member)
        except Error as error:
            trial.damaged(error)
        for fault in trial.damage:
            if isinstance(fault, UNREADABLE_HERE) and not isinstance(fault, LimitError):
                warn(f"skipped {fault._at(file=f'{folder.name}/{member.path}')}")
            else:
                self.damaged(fault)
        return contents

    def _read_member(self, folder: Folder, member: Member) -> Contents:
        if self.seeks_code:
            self.open_files.visited.append((folder, (member.path, *member.fellows)))
        if member.is_shard_set:
            return self._read_shards(folder, member.fellows)
        if member.format is not None:
            return self._read_as(member.format, folder.subfolder(member.path))
        if (record := folder.record(member.path)) is None:
            raise CorruptError(f"{quoted(member.path)} is gone", file=folder.name)
        parent = parent_of(member.path)
        around = SiblingFiles(lambda: (folder.subfolder(parent), member.path[len(parent) :]))
        return self._but(_around=around)._read_record(record)


def _passing_over(contents: Contents, names: Iterable[str]) -> Contents:
    if contents.is_foreign:  # its tensors may lie in the files beside it
        read = {record.source.name.replace("\\", "/") for record in contents.storages}
        ends = {file[cut:] for file in read for cut in map(len, members.parents_of(file))}
        names = [name for name in names if name not in ends]
    every = sorted({*contents.passed_over, *names}, key=natural_order)
    return contents._replace(passed_over=every)


def _join(files: Sequence[Contents], opening: ReaderContext, name: str) -> Contents | None:
    row = table.BY_NAME.get(files[0].format)
    return table.module_of(row).join(files, opening, name) if row and row.joins else None
