"""The globals that are known to run commands or touch files."""

from __future__ import annotations

_HARMFUL_MODULES = frozenset(
    (
        "os", "posix", "nt", "sys", "subprocess", "_posixsubprocess", "commands", "popen2", "pty",
        "shutil", "tempfile", "glob", "fileinput", "socket", "_socket", "ssl", "http", "httplib",
        "urllib", "urllib2", "requests", "httpx", "aiohttp", "ftplib", "smtplib", "telnetlib",
        "webbrowser", "runpy", "importlib", "imp", "pkgutil", "zipimport", "pydoc", "ctypes",
        "cffi", "pickle", "_pickle", "cPickle", "marshal", "shelve", "code", "codeop", "pdb",
        "bdb", "timeit", "profile", "cProfile", "trace", "pip", "venv", "ensurepip", "distutils",
        "multiprocessing", "asyncio", "signal", "winreg", "_winapi", "sqlite3",
    )
)  # fmt: skip
_HARMFUL_NAMES = frozenset(
    (
        "eval", "exec", "execfile", "compile", "open", "file", "__import__", "breakpoint", "input",
        "system", "popen", "FileIO", "FileHandler", "__globals__", "__builtins__",
        "__subclasses__", "FunctionType", "CodeType", "_create_function", "_create_code",
        "_make_function", "_import_module", "_create_filehandle", "_eval_repr", "runstring",
        "load", "loads", "save", "loadtxt", "savetxt", "fromfile", "from_file", "memmap",
        "load_library", "load_inline", "download_url_to_file", "write_text", "write_bytes",
        "read_text", "read_bytes", "unlink", "ZipFile", "TarFile",
    )
)  # fmt: skip


def is_dangerous(name: str) -> bool:
    """Whether a global is known to do harm. It is no defence: `scan` fails any unlisted name."""
    first, *middle, last = name.split(".")
    reaches_shell = not {"os", "sys", "subprocess"}.isdisjoint(middle)
    return first in _HARMFUL_MODULES or reaches_shell or last in _HARMFUL_NAMES
