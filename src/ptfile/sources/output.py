"""The one way that a file is written: aside, then renamed, so a target is whole or untouched."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import stat
from typing import Any

from ptfile.errors import UsageError
from ptfile.sources import windows
from ptfile.sources.leftovers import ASIDE, FORMER, HiddenFiles, hidden_files_in
from ptfile.wording import option


def target_exists(name: str) -> UsageError:
    return UsageError(f"the target exists; pass {option('force', True)} to replace it", file=name)


class Output:
    """Sequential output that takes effect at `commit`. As a context, it commits on success."""

    def write(self, data: Any) -> None:
        raise NotImplementedError

    def can_amend(self) -> bool:
        return False

    def amend(self, back: int, data: bytes) -> None:
        """Write over what begins `back` bytes before the end of what was written."""
        raise NotImplementedError

    def reserve(self, size: int) -> None:
        """A hint that at least `size` bytes will follow."""

    def finish(self) -> None:
        """All is written. Whatever can fail should fail here, not in `commit`."""

    def commit(self) -> None:
        self.finish()

    def vacate(self) -> None:
        """Take away the file that this will replace, ahead of `commit`."""

    def retract(self) -> None:
        """Take this file away again, if it was committed."""

    def restore(self) -> None:
        """Undo `vacate`, where that can be done."""

    def drop_former(self) -> None:
        """Make `vacate` final."""

    def discard(self) -> None:
        """Drop all that lies aside. It leaves a committed file alone."""

    def __enter__(self) -> Output:
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        try:
            if kind is None:
                self.commit()
        finally:
            self.discard()


def write_fully(stream: Any, data: Any) -> None:
    view = memoryview(data)
    while len(view):
        count = stream.write(view)
        if count is None and isinstance(stream, io.RawIOBase):
            raise BlockingIOError(errno.EAGAIN, "the target does not block, and is full")
        view = view[len(view) if count is None else count :]


def _amend(stream: Any, back: int, data: bytes) -> None:
    end = stream.tell()
    stream.seek(end - back)
    write_fully(stream, data)
    stream.seek(end)


class StreamOutput(Output):
    """A caller's file object, or a device or pipe that cannot be replaced."""

    def __init__(self, stream: Any, *, owned: bool = False) -> None:
        self._stream, self._owned = stream, owned

    def write(self, data: Any) -> None:
        with windows.writing_to_pipe():
            write_fully(self._stream, data)

    def can_amend(self) -> bool:
        """`seekable` is also true of gzip, of appending files, of devices and of Windows' pipes."""
        stream = self._stream
        raw = getattr(stream, "raw", stream)
        try:
            if isinstance(raw, io.FileIO):
                if not stat.S_ISREG(os.fstat(raw.fileno()).st_mode) or windows.may_append(raw):
                    return False
            elif "a" in str(getattr(stream, "mode", "")) or not stream.seekable():
                return False
            position = stream.tell()
            stream.seek(0, io.SEEK_END)  # what can only skip forward refuses this
            stream.seek(position)
        except (OSError, ValueError, TypeError, AttributeError, NotImplementedError):
            return False
        return True

    def amend(self, back: int, data: bytes) -> None:
        _amend(self._stream, back, data)

    def finish(self) -> None:
        if hasattr(self._stream, "flush"):
            with windows.writing_to_pipe():
                self._stream.flush()

    def discard(self) -> None:
        if self._owned:
            self._stream.close()


class FileOutput(Output):
    """On Linux the file has no name until it is whole, so even a killed process leaves none."""

    def __init__(self, path: str, *, replace: bool = True, through_link: bool = True) -> None:
        self._name, self._path, self._replace = path, resolve_target(path, through_link), replace
        folder, name = os.path.split(self._path)
        self._hidden: HiddenFiles | None = hidden_files_in(folder)
        stem = os.path.join(folder, f".{name[:55]}.{os.urandom(4).hex()}{self._hidden.mark}")
        self._aside, self._former = stem + ASIDE, stem + FORMER
        self._is_committed = False
        self._reserved = 0
        unnamed = _open_unnamed(folder)
        self._is_named = unnamed is None
        try:
            if self._is_named:
                self._hidden.claim()
            self._file = io.BufferedWriter(unnamed or io.FileIO(self._aside, "x"), 1 << 18)
        except OSError as error:
            self._hidden = None
            raise OSError(error.errno, error.strerror, path) from None

    def write(self, data: Any) -> None:
        self._file.write(data)

    def can_amend(self) -> bool:
        return self._file.seekable()

    def amend(self, back: int, data: bytes) -> None:
        _amend(self._file, back, data)

    def reserve(self, size: int) -> None:
        # A file system that has to find blocks during each write is slower. Where the call is
        # not native the C library writes zeros instead; the unnamed file shows that it is.
        if size > 1 << 20 and not self._is_named and hasattr(os, "posix_fallocate"):
            with contextlib.suppress(OSError):
                self._reserved = size
                os.posix_fallocate(self._file.fileno(), 0, size)

    def finish(self) -> None:
        if self._file.closed:
            return
        self._file.flush()
        if self._reserved > self._file.tell():
            self._file.truncate()
        replaces = os.path.exists(self._path)
        if replaces:
            os.fsync(self._file.fileno())  # only now could a power cut lose old data
        if self._hidden and not self._is_named:
            self._hidden.claim()
            _link(self._file.fileno(), self._aside)
        self._file.close()
        if replaces and os.name != "nt":  # there a mode says only that a file cannot be removed
            with contextlib.suppress(OSError):
                os.chmod(self._aside, stat.S_IMODE(os.stat(self._path).st_mode))

    def commit(self) -> None:
        self.finish()
        if self._replace:
            self._take_name()
        else:
            self._take_free_name()
        self._is_committed = True

    def _take_name(self) -> None:
        try:
            os.replace(self._aside, self._path)
        except PermissionError as failure:
            if os.name != "nt" or not os.access(self._path, os.W_OK):
                raise PermissionError(failure.errno, failure.strerror, self._name) from None
            # Windows does not replace a file that is open, but lets one of ours be renamed.
            try:
                self.vacate()
                os.rename(self._aside, self._path)
            except BaseException:
                self.restore()
                raise
            self.drop_former()

    def _take_free_name(self) -> None:
        try:
            os.link(self._aside, self._path)  # unlike a rename, it fails if the name is taken
        except OSError:
            if os.path.lexists(self._path):
                raise target_exists(self._name) from None
            os.replace(self._aside, self._path)  # this file system has no hard links

    def vacate(self) -> None:
        try:
            os.rename(self._path, self._former)
        except FileNotFoundError:
            pass
        except PermissionError as failure:
            if os.name != "nt":
                raise
            problem = (
                "it cannot be replaced; close it wherever it is open, or choose another target"
            )
            raise PermissionError(failure.errno, problem, self._name) from failure

    def retract(self) -> None:
        if self._is_committed:
            os.unlink(self._path)

    def restore(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.replace(self._former, self._path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._aside)
        self._hidden = None

    def drop_former(self) -> None:
        with contextlib.suppress(OSError):
            windows.remove(self._former)


def resolve_target(path: str, through_link: bool) -> str:
    """Find the file that writing to a path replaces. A link to a hub cache's blob is not followed."""
    own = step = _in_real_folder(path)
    if is_blob(own) and os.path.lexists(own):
        problem = "it is a blob that the snapshots of a hub cache share; choose another target"
        raise UsageError(problem, file=path)
    seen = set()
    while os.path.islink(step) and step not in seen:
        seen.add(step)
        step = _in_real_folder(os.path.join(os.path.dirname(step), os.readlink(step)))
        if is_blob(step):
            return own
    return os.path.realpath(path) if through_link else own


def _in_real_folder(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def is_blob(path: str) -> bool:
    repository, folder = os.path.split(os.path.dirname(path))
    return folder == "blobs" and os.path.isdir(os.path.join(repository, "snapshots"))


def _open_unnamed(folder: str) -> io.FileIO | None:
    if not hasattr(os, "O_TMPFILE") or not os.path.isdir("/proc/self/fd"):
        return None
    try:
        return io.FileIO(os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_CLOEXEC, 0o666), "w")
    except OSError:
        return None


def _link(descriptor: int, path: str) -> None:
    # os.link follows the link in /proc only when it is given a folder's descriptor.
    folder = os.open("/proc/self/fd", os.O_RDONLY)
    try:
        os.link(str(descriptor), path, src_dir_fd=folder, follow_symlinks=True)
    except OSError:  # some sandboxes allow unnamed files, but not naming them
        import shutil

        with open(descriptor, "rb", closefd=False) as unnamed, open(path, "xb") as named:
            unnamed.seek(0)
            shutil.copyfileobj(unnamed, named)
            named.flush()
            os.fsync(named.fileno())
    finally:
        os.close(folder)
