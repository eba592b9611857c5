"""The reports of `hash`. In that function's module, a dataclass would call it as the built-in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ptfile.operations.batch import Failure
from ptfile.reports import Report


@dataclass(frozen=True)
class TensorDigest:
    """One tensor's digest, which is of its values alone."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    digest: str


@dataclass(frozen=True)
class HashReport(Report):
    """A checkpoint's digest. `notes` say what it leaves out, and `passed_over` lists unread files.

    After a check, `expected` is the list's digest of the file, if it has one. Where it has those of
    tensors, `changed`, `added` and `removed` name the ones that differ.
    """

    digest: str
    tensors: tuple[TensorDigest, ...] = ()
    notes: tuple[str, ...] = ()
    passed_over: tuple[str, ...] = ()
    expected: str | None = None
    changed: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.expected in (None, self.digest) and not (self.changed or self.removed)


@dataclass(frozen=True)
class CheckReport(Report):
    """The check of the list `file`. In `files`, a file that could not be hashed is a `Failure`."""

    files: tuple[HashReport | Failure, ...]

    @property
    def ok(self) -> bool:
        return all(report.ok for report in self.files)

    def to_dict(self) -> dict[str, Any]:
        return {"file": self.file, "ok": self.ok, "files": [each.to_dict() for each in self.files]}
