"""Every exception and warning that ptfile raises. Messages are safe to print on a terminal."""

from __future__ import annotations

import importlib
import sys
import warnings
from types import ModuleType
from typing import Self

from ptfile import wording
from ptfile.text import printable, quoted, shorten

# The extra of ptfile that installs each optional module.
EXTRAS = {
    "fsspec": "remote",
    "aiohttp": "remote",
    "s3fs": "s3",
    "gcsfs": "gs",
    "huggingface_hub": "hf",
    "distributed": "dask",
    "zstandard": "zstd",
    "scipy": "scipy",
    "gguf": "gguf",
    "h5py": "hdf5",
    "xxhash": "zt",
    "google_crc32c": "zt",
}


class Error(Exception):
    """The base of all that a file or a wrong call can cause.

    The layer that meets a fault states the problem and its advice; the layers above add where it
    lies. `salvage_advice` is kept apart, since only they know whether anything is left to recover.
    """

    def __init__(
        self,
        problem: str,
        *,
        advice: str = "",
        salvage_advice: str = "",
        file: str = "",
        record: str = "",
        tensor: str = "",
    ) -> None:
        super().__init__(problem)
        self._problem, self._advice, self._salvage_advice = problem, advice, salvage_advice
        self._file, self._record, self._tensor = file, record, tensor

    def _at(self, *, file: str = "", record: str = "", tensor: str = "") -> Self:
        """Add where the fault lies, as far as that is not known yet."""
        self._file = self._file or file
        self._record = self._record or record
        self._tensor = self._tensor or tensor
        return self

    def _again(self) -> Self:
        """Make a fresh copy, for a fault that is noted once and raised at every read."""
        twin = self._reword(self._problem)
        return twin._at(file=self._file, record=self._record, tensor=self._tensor)

    def _reword(self, problem: str) -> Self:
        """Make an error of this class and with this advice that states another problem."""
        return type(self)(problem, advice=self._advice, salvage_advice=self._salvage_advice)

    def _drop_salvage_advice(self) -> Self:
        self._salvage_advice = ""
        return self

    @property
    def _all_advice(self) -> str:
        return printable(", or ".join(filter(None, (self._advice, self._salvage_advice))))

    def __str__(self) -> str:
        subject = f"record {quoted(self._record)}" if self._record else ""
        if self._file.endswith("/" + self._record):  # a file of a folder is a record too
            subject = ""
        if self._tensor:
            subject = f"tensor {quoted(self._tensor)}" + (f" ({subject})" if subject else "")
        parts = (self._file, subject, shorten(self._problem, 4000))
        text = printable(": ".join(part for part in parts if part))
        return f"{text}; {self._all_advice}" if self._all_advice else text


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


class MissingPackageError(UsageError):
    """An optional package that the call needs is not installed."""


# These say that a file cannot be read here, and not that it is damaged.
UNREADABLE_HERE = (UnsupportedError, LimitError, MissingPackageError)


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


def require(module: str, purpose: str, package: str = "", *, extra: str = "") -> ModuleType:
    """Import an optional package, or say how to install it: by its extra, if it has one.

    pip reads the extras from the ptfile that is installed, so that works without an index entry.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        top = module.partition(".")[0]
        package, extra = package or top, extra or EXTRAS.get(top, "")
        wanted = f"'ptfile[{extra}]'" if extra else package
        advice = f"run: pip install {wanted}"
        raise MissingPackageError(f"{purpose} needs {package}", advice=advice) from error
