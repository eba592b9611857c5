"""Open, inspect, verify, convert and rewrite PyTorch checkpoints, without PyTorch.

Nothing in a file is ever imported or run. All that is public is in `__all__`.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ptfile import lazy
    from ptfile.checkpoint import Checkpoint, open
    from ptfile.dtypes import DType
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
    from ptfile.formats.layout import Layout
    from ptfile.limits import Limits
    from ptfile.operations.batch import Failure, batch
    from ptfile.operations.convert import convert
    from ptfile.operations.convert.report import ConvertReport, Written
    from ptfile.operations.diff import DiffReport, TensorDifference, ValueDifference, diff
    from ptfile.operations.fixtures import FixturesReport, fixtures
    from ptfile.operations.hash import hash
    from ptfile.operations.hash.report import CheckReport, HashReport, TensorDigest
    from ptfile.operations.info import InfoReport, Totals, info
    from ptfile.operations.load import load
    from ptfile.operations.match import MatchReport, Origin, Rule, match
    from ptfile.operations.merge import MergeReport, merge
    from ptfile.operations.save import save
    from ptfile.operations.scan import ScanReport, scan
    from ptfile.operations.scan.places import Place
    from ptfile.operations.show import ShowReport, show
    from ptfile.operations.stats import StatsReport, TensorStats, stats
    from ptfile.operations.verify import VerifyReport, verify
    from ptfile.pickling.opaque import Opaque
    from ptfile.reports import Change, Problem, Report
    from ptfile.tensors.base import Tensor
    from ptfile.trees.names import flatten
    from ptfile.trees.plain import plain

__version__ = "0.2.0"
__all__ = [
    "Change",
    "CheckReport",
    "Checkpoint",
    "ChecksumError",
    "ConvertReport",
    "CorruptError",
    "DType",
    "DiffReport",
    "Error",
    "Failure",
    "FileWarning",
    "FixturesReport",
    "HashReport",
    "InfoReport",
    "Layout",
    "LimitError",
    "Limits",
    "MatchReport",
    "MergeReport",
    "NotACheckpointError",
    "Opaque",
    "Origin",
    "Place",
    "Problem",
    "Report",
    "Rule",
    "ScanReport",
    "ShowReport",
    "StatsReport",
    "Tensor",
    "TensorDifference",
    "TensorDigest",
    "TensorStats",
    "Totals",
    "TruncatedError",
    "UnsupportedError",
    "UsageError",
    "ValueDifference",
    "VerifyReport",
    "Written",
    "batch",
    "convert",
    "diff",
    "fixtures",
    "flatten",
    "hash",
    "info",
    "lazy",
    "load",
    "match",
    "merge",
    "open",
    "plain",
    "save",
    "scan",
    "show",
    "stats",
    "verify",
]

# Each name is imported at its first use, so that a command pays only for what it needs.
_MODULES = {
    "checkpoint": "Checkpoint open",
    "dtypes": "DType",
    "errors": "ChecksumError CorruptError Error FileWarning LimitError NotACheckpointError TruncatedError UnsupportedError UsageError",
    "formats.layout": "Layout",
    "limits": "Limits",
    "operations.batch": "Failure batch",
    "operations.convert": "convert",
    "operations.convert.report": "ConvertReport Written",
    "operations.diff": "DiffReport TensorDifference ValueDifference diff",
    "operations.fixtures": "FixturesReport fixtures",
    "operations.hash": "hash",
    "operations.hash.report": "CheckReport HashReport TensorDigest",
    "operations.info": "InfoReport Totals info",
    "operations.load": "load",
    "operations.match": "MatchReport Origin Rule match",
    "operations.merge": "MergeReport merge",
    "reports": "Change Problem Report",
    "operations.save": "save",
    "operations.scan": "ScanReport scan",
    "operations.scan.places": "Place",
    "operations.show": "ShowReport show",
    "operations.stats": "StatsReport TensorStats stats",
    "operations.verify": "VerifyReport verify",
    "pickling.opaque": "Opaque",
    "tensors.base": "Tensor",
    "trees.names": "flatten",
    "trees.plain": "plain",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'ptfile' has no attribute {name!r}")
        if name == "lazy":
            return import_module("ptfile.lazy")
        module = next(module for module, names in _MODULES.items() if name in names.split())
        value = globals()[name] = getattr(import_module(f"ptfile.{module}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
