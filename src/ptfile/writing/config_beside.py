"""Finds the config beside a target file that loaders would take for a model's weights."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from ptfile.errors import Error
from ptfile.formats.opener import Opener
from ptfile.formats.table import MODEL_FILES
from ptfile.limits import Limits
from ptfile.models import config as configs
from ptfile.models.folders import CONFIG
from ptfile.sources.locations import display_name
from ptfile.writing.target import WriteOptions

if TYPE_CHECKING:
    from ptfile.writing.folder_config import WrittenWeights


def check_config_beside(
    options: WriteOptions,
    describe: Callable[[], WrittenWeights],
    limits: Limits,
    inputs: Collection[str],
) -> None:
    """Refuse to write a file as the weights of a model folder that would then not load it rightly."""
    target = options.target
    name = os.path.basename(display_name(target))
    if not isinstance(target, str | os.PathLike) or name not in MODEL_FILES or "adapter" in name:
        return
    opener = Opener(None, limits, options.storage_options)
    with closing(opener.open_files):
        config = {}
        with suppress(Error, OSError):  # then it is no config of a model
            around = opener.open_files.folder_around(os.fsdecode(target))
            record = around[0].record(CONFIG) if around else None
            config = configs.parsed(record, opener) if record else {}
    if config:
        from ptfile.writing.kept_config import check_file_fits  # slow to import, and seldom needed

        check_file_fits(os.fsdecode(target), describe(), config, options, inputs)
