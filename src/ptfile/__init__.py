"""Open, inspect, verify, convert and rewrite PyTorch checkpoints, without PyTorch.

Nothing in a file is ever imported or run. All that is public is in `__all__`.
"""

from __future__ import annotations

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ptfile.checkpoint import Checkpoint, open
    from ptfile.errors import (
        ChecksumError,
        CorruptError,
        Error,
        FileWarning,
        LimitError,
        NotACheckpointError,
        TruncatedError,
        UnsupportedError,
        UsageError,
    )
    from ptfile.limits import Limits
    from ptfile.operations.batch import batch
    from ptfile.operations.convert import convert
    from ptfile.operations.diff import diff
    from ptfile.operations.info import info
    from ptfile.operations.load import load
    from ptfile.operations.save import save
    from ptfile.operations.scan import scan
    from ptfile.operations.show import show
    from ptfile.operations.stats import stats
    from ptfile.operations.verify import verify
    from ptfile.pickling.opaque import Opaque
    from ptfile.tensors.base import Tensor
    from ptfile.trees.names import flatten
    from ptfile.trees.plain import plain

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "ChecksumError",
    "CorruptError",
    "Error",
    "FileWarning",
    "LimitError",
    "Limits",
    "NotACheckpointError",
    "Opaque",
    "Tensor",
    "TruncatedError",
    "UnsupportedError",
    "UsageError",
    "batch",
    "convert",
    "diff",
    "flatten",
    "info",
    "load",
    "open",
    "plain",
    "save",
    "scan",
    "show",
    "stats",
    "verify",
]

# Each name is imported at its first use, so that a command pays only for what it needs.
_HOMES = {
    "Checkpoint": "checkpoint",
    "open": "checkpoint",
    "Limits": "limits",
    "Opaque": "pickling.opaque",
    "Tensor": "tensors.base",
    "flatten": "trees.names",
    "plain": "trees.plain",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'ptfile' has no attribute {name!r}")
        home = _HOMES.get(name, "errors" if name[0].isupper() else f"operations.{name}")
        value = globals()[name] = getattr(import_module(f"ptfile.{home}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
