"""The tokenizer, chat template, processor and generation config that were saved with an adapter.

They are the ones that the model was trained with, so in a folded model they replace the base's.
So do sentence-transformers' list of modules, and their settings, such as the way of pooling.
"""

from __future__ import annotations

import re

from ptfile.formats.opener import Opener
from ptfile.models.folders import CONFIG, MODULES, components
from ptfile.models.loader_files import find_group
from ptfile.models.side_files import SideFiles, find_side_files
from ptfile.sources.folders import Folder

GENERATION = "generation_config.json"
GROUPS = ("tokenizer", "template", "processor")
# Where LLaVA, LongLoRA and the trainers that follow them save what they train besides the adapter.
EXTRA_WEIGHTS = re.compile(r"(non_lora\w*|trainable_params|mm_projector)\.(bin|pth?|safetensors)")
_OF_SENTENCE_MODEL = (MODULES, "sentence_bert_config.json", "config_sentence_transformers.json")


def find_trained_files(folder: Folder, opener: Opener) -> SideFiles:
    """Find those files in an adapter's folder, with the code that they name."""
    modules = components(folder, opener) if folder.has(MODULES) else []

    def is_wanted(name: str) -> bool:
        return _is_side_file(name) or name.partition("/")[0] in modules

    return find_side_files(folder, ["", *modules], opener, (), is_wanted=is_wanted)


def _is_side_file(name: str) -> bool:
    return name in (GENERATION, *_OF_SENTENCE_MODEL) or find_group(name) in GROUPS


def is_trained_file(name: str) -> bool:
    """Tell whether a fold reads a file of this name beside an adapter."""
    return name == CONFIG or _is_side_file(name) or bool(EXTRA_WEIGHTS.fullmatch(name))
