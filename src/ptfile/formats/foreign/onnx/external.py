"""ONNX's external data: files in or below the model's folder, and never outside it."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Mapping
from functools import partial

from ptfile.errors import ChecksumError, CorruptError, Error, NotACheckpointError, UnsupportedError
from ptfile.formats.contract import ReaderContext
from ptfile.limits import exceeded
from ptfile.sources import jobs
from ptfile.sources.base import Source
from ptfile.sources.checked import Checked
from ptfile.sources.digests import Digest
from ptfile.sources.folders import Folder, inside
from ptfile.sources.records import DigestedRecord, Record
from ptfile.text import quoted

LOOK_COST = 10_000  # for each file that is looked for; one that is there pays for itself


class DataFiles:
    """Opens each file once. Tensors that name the same bytes share a record, and so are tied."""

    def __init__(self, model: Source, opening: ReaderContext, places: list[dict[str, str]]) -> None:
        self._model, self._opening = model, opening
        self._folder = opening.siblings()
        self._files: dict[str, Source | Error] = {}
        self._records: dict[tuple[Source, int, int], Record] = {}
        self._unclaimed = opening.limits.view_bytes
        digests: dict[str, set[str]] = {}
        for place in places:
            if location := place.get("location"):
                digests.setdefault(location, set()).add(place.get("checksum", "").lower())
        opening.work.spend(LOOK_COST * len(digests))
        if self._folder and model.remote and not self._folder.is_archive:
            _ask_for_all(self._folder, digests)
        stated: dict[Source, set[str]] = {}  # by file, since a location has many spellings
        for location, claimed in digests.items():
            try:
                self._files[location] = file = self._open(location)
                stated.setdefault(file, set()).update(claimed)
            except (CorruptError, NotACheckpointError, UnsupportedError) as error:
                self._files[location] = error
        self._unclaimed += sum(file.size for file in stated)
        if opening.checks_crcs:
            checked: dict[Source | Error, Source | Error] = {
                file: _checked(file, claimed) for file, claimed in stated.items()
            }
            self._files = {where: checked.get(file, file) for where, file in self._files.items()}

    def record(self, place: Mapping[str, str], nbytes: int, name: str) -> Record:
        if not place.get("location"):
            raise CorruptError("its data is external, but it names no file")
        file = self._files[place["location"]]
        offset, length = _number(place, "offset"), _number(place, "length") or nbytes
        if isinstance(file, Error):
            raise file._again()
        if (file, offset, length) not in self._records:
            self._records[file, offset, length] = Record(file, offset, length, name)
            self._unclaimed -= length if offset + length <= file.size else 0
            if self._unclaimed < 0:
                problem = "its tensors overlap, and claim far more than their files hold"
                raise exceeded(self._opening.limits, "view_bytes", problem)
        return self._records[file, offset, length]

    def _open(self, location: str) -> Source:
        name = _plain_name(location, self._model.name)
        if self._folder is None:
            raise UnsupportedError(
                f"its data lies in {quoted(name)}, and the model has no folder in which to find "
                "that; open it by its path or URL, not compressed, with that file beside it"
            )
        if (file := self._opening.sibling(name)) is None:
            raise CorruptError(
                f"its data file {quoted(name)} is missing; copy or download it into the "
                "model's folder"
            )
        return file


def _checked(file: Source, claimed: set[str]) -> Source | Error:
    """A SHA-1 covers all of the file, so the first read takes it. The format defines no other."""
    digests = [digest for digest in claimed if re.fullmatch("[0-9a-f]{40}", digest)]
    if len(digests) > 1:
        problem = f"the model states {len(digests)} different SHA-1s for this one file"
        return ChecksumError(problem, file=file.name)
    if not digests:
        return file
    whole = DigestedRecord(file, 0, file.size, "", Digest("SHA-1", digests[0]))
    return Checked(whole, 0, file.name)


def _plain_name(location: str, model: str) -> str:
    return posixpath.normpath(inside(location, model).replace("\\", "/"))


def _ask_for_all(folder: Folder, locations: Iterable[str]) -> None:
    """Each file costs a request, so they wait side by side. The folder keeps the answers."""
    names = set()
    for location in locations:
        try:
            names.add(_plain_name(location, folder.name))
        except CorruptError:
            return  # opening that one will say so
    asking = (jobs.Job(0, partial(folder.record, name), alone=True) for name in sorted(names))
    jobs.run(asking, jobs.thread_count(None, remote=True), ordered=False)


def _number(place: Mapping[str, str], key: str) -> int:
    text = place.get(key, "").strip() or "0"
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise CorruptError(
            f"the {key} of its external data is {quoted(text)}, not a count of bytes"
        )
    return int(text)
