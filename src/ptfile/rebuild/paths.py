"""Pure paths that stand for concrete ones, which could touch the file system."""

from __future__ import annotations

from pathlib import PurePosixPath, PureWindowsPath


class PosixPath(PurePosixPath):
    __slots__ = ()


class WindowsPath(PureWindowsPath):
    __slots__ = ()


PATH_CLASSES = {c.__name__: c for c in (PosixPath, WindowsPath, PurePosixPath, PureWindowsPath)}
