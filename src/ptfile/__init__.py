"""Open, inspect, verify, convert and rewrite PyTorch checkpoints, without PyTorch.

Nothing in a file is ever imported or run. All that is public is in `__all__`.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

# For type checkers and editors, to which `X as X` says that a name is public.
if TYPE_CHECKING:
    from ptfile import lazy as lazy
    from ptfile.checkpoint import Checkpoint as Checkpoint
    from ptfile.dtypes import DType as DType
    from ptfile.errors import ChecksumError as ChecksumError
    from ptfile.errors import CorruptError as CorruptError
    from ptfile.errors import Error as Error
    from ptfile.errors import FileWarning as FileWarning
    from ptfile.errors import LimitError as LimitError
    from ptfile.errors import NotACheckpointError as NotACheckpointError
    from ptfile.errors import TruncatedError as TruncatedError
    from ptfile.errors import UnsupportedError as UnsupportedError
    from ptfile.errors import UsageError as UsageError
    from ptfile.formats.layout import Layout as Layout
    from ptfile.limits import Limits as Limits
    from ptfile.operations.batch import Failure as Failure
    from ptfile.operations.batch import batch as batch
    from ptfile.operations.convert import convert as convert
    from ptfile.operations.convert.report import ConvertReport as ConvertReport
    from ptfile.operations.convert.report import MergeReport as MergeReport
    from ptfile.operations.convert.report import Written as Written
    from ptfile.operations.diff import DiffReport as DiffReport
    from ptfile.operations.diff import TensorDifference as TensorDifference
    from ptfile.operations.diff import ValueDifference as ValueDifference
    from ptfile.operations.diff import diff as diff
    from ptfile.operations.fixtures import FixturesReport as FixturesReport
    from ptfile.operations.fixtures import fixtures as fixtures
    from ptfile.operations.hash import hash as hash
    from ptfile.operations.hash.report import CheckReport as CheckReport
    from ptfile.operations.hash.report import HashReport as HashReport
    from ptfile.operations.hash.report import TensorDigest as TensorDigest
    from ptfile.operations.info import InfoReport as InfoReport
    from ptfile.operations.info import Totals as Totals
    from ptfile.operations.info import info as info
    from ptfile.operations.load import load as load
    from ptfile.operations.match import MatchReport as MatchReport
    from ptfile.operations.match import Origin as Origin
    from ptfile.operations.match import Rule as Rule
    from ptfile.operations.match import match as match
    from ptfile.operations.merge import merge as merge
    from ptfile.operations.open import open as open
    from ptfile.operations.save import save as save
    from ptfile.operations.scan import ScanReport as ScanReport
    from ptfile.operations.scan import scan as scan
    from ptfile.operations.scan.places import Place as Place
    from ptfile.operations.show import ShowReport as ShowReport
    from ptfile.operations.show import show as show
    from ptfile.operations.stats import StatsReport as StatsReport
    from ptfile.operations.stats import TensorStats as TensorStats
    from ptfile.operations.stats import stats as stats
    from ptfile.operations.verify import VerifyReport as VerifyReport
    from ptfile.operations.verify import verify as verify
    from ptfile.pickling.opaque import Opaque as Opaque
    from ptfile.reports import Change as Change
    from ptfile.reports import Problem as Problem
    from ptfile.reports import Report as Report
    from ptfile.tensors.base import Tensor as Tensor
    from ptfile.trees.names import flatten as flatten
    from ptfile.trees.plain import plain as plain

__version__ = "0.3.0"

# Each name is imported at its first use, so that a command pays only for what it needs.
_MODULES = {
    "checkpoint": "Checkpoint",
    "dtypes": "DType",
    "errors": "ChecksumError CorruptError Error FileWarning LimitError NotACheckpointError TruncatedError UnsupportedError UsageError",
    "formats.layout": "Layout",
    "limits": "Limits",
    "operations.batch": "Failure batch",
    "operations.convert": "convert",
    "operations.convert.report": "ConvertReport MergeReport Written",
    "operations.diff": "DiffReport TensorDifference ValueDifference diff",
    "operations.fixtures": "FixturesReport fixtures",
    "operations.hash": "hash",
    "operations.hash.report": "CheckReport HashReport TensorDigest",
    "operations.info": "InfoReport Totals info",
    "operations.load": "load",
    "operations.match": "MatchReport Origin Rule match",
    "operations.merge": "merge",
    "reports": "Change Problem Report",
    "operations.open": "open",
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
    __all__ = sorted(["lazy", *" ".join(_MODULES.values()).split()])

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
