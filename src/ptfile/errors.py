"""Every exception and warning that ptfile raises. Messages are safe to print on a terminal."""

from __future__ import annotations

import importlib
import sys
import warnings
from types import ModuleType
from typing import Self

from ptfile import wording
from ptfile.text import printable, quoted, shorten

_INSTALL = "; run: pip install "


class Error(Exception):
    """The base of all that a file or a wrong call can cause.

    The layer that meets a fault states the problem; the layers above add where it lies.
    """

    def __init__(
        self, problem: str, *, advice: str = "", file: str = "", record: str = "", tensor: str = ""
    ) -> None:
        super().__init__(problem)
        self._problem, self._advice = problem, advice
        self._file, self._record, self._tensor = file, record, tensor

    def _at(self, *, file: str = "", record: str = "", tensor: str = "") -> Self:
        self._file = self._file or file
        self._record = self._record or record
        self._tensor = self._tensor or tensor
        return self

    def _again(self) -> Self:
        """A fresh copy, for a fault that is noted once and raised at every read."""
        twin = type(self)(self._problem, advice=self._advice)
        return twin._at(file=self._file, record=self._record, tensor=self._tensor)

    def __str__(self) -> str:
        subject = f"record {quoted(self._record)}" if self._record else ""
        if self._file.endswith("/" + self._record):  # a file of a folder is a record too
            subject = ""
        if self._tensor:
            subject = f"tensor {quoted(self._tensor)}" + (f" ({subject})" if subject else "")
        text = f"{self._problem}; {self._advice}" if self._advice else self._problem
        parts = (self._file, subject, shorten(text, 4000))
        return printable(": ".join(part for part in parts if part))


class NotACheckpointError(Error):
    """The source is something else: a web page, a Git LFS pointer, another format."""


class CorruptError(Error):
    """The source is a checkpoint, but breaks the rules of its format."""


class TruncatedError(CorruptError):
    """The source ends before the checkpoint does."""


class ChecksumError(CorruptError):
    """Stored bytes do not match their stored checksum."""


class UnsupportedError(Error):
    """The data is sound, but cannot be read or written in the way that was asked."""


class LimitError(Error):
    """The source asks for more than `Limits` allows."""


class UsageError(Error, ValueError):
    """The call is at fault, not the file."""


class UnknownNameError(UsageError, KeyError):
    """A name or key that the checkpoint does not have."""


class FileWarning(UserWarning):
    """Something about a file that does not stop it from being read or written."""


def warn(message: str) -> None:
    """Issue a `FileWarning` that points at the caller's line, not at ours."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "ptfile":
        level, frame = level + 1, frame.f_back
    warnings.warn(printable(message), FileWarning, stacklevel=level)


def check_choice(option: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        name = wording.option(option)
        raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def require(module: str, purpose: str, package: str = "") -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise UsageError(f"{purpose} needs {package}{_INSTALL}{package}") from error


def lacks_package(kind: str, message: str) -> bool:
    """Whether an error is `require`'s. It may have come from another process, in a report."""
    _, advice, package = message.rpartition(_INSTALL)
    return kind == UsageError.__name__ and bool(advice) and " " not in package


def is_beyond_us(kind: str, message: str) -> bool:
    """Whether an error says that a sound file cannot be read here, and not that it is damaged."""
    return kind in (UnsupportedError.__name__, LimitError.__name__) or lacks_package(kind, message)
