"""The files beside a model's weights that loaders read: by name, and code by what names it."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from ptfile.errors import CorruptError
from ptfile.formats.documents import parse_json
from ptfile.formats.opener import Opener
from ptfile.models.folders import ADAPTER_CONFIG, CONFIG, MODULES, PIPELINE, ROUTER
from ptfile.sources.folders import Folder
from ptfile.sources.records import Record

LARGEST_TEXT = 16 << 20  # bytes of a config or a module that is searched for the code that it names
CONFIG_FILES = (
    CONFIG, ADAPTER_CONFIG, PIPELINE, MODULES, ROUTER, "generation_config.json",
    "quantize_config.json", "quant_config.json", "quantization_config.json", "hf_quant_config.json",
    "open_clip_config.json", "scheduler_config.json",
    "sentence_bert_config.json", "config_sentence_transformers.json",
)  # fmt: skip
TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "tiktoken.model", "tekken.json",
    "spiece.model", "spm.model", "spm_char.model", "sentencepiece.model", "sentencepiece.bpe.model",
    "source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json",
    "entity_vocab.json", "bpe.codes", "dict.txt", "emoji.json", "normalizer.json", "byte_maps.json",
    "word_shape.json", "word_pronunciation.json", "prophetnet.tokenizer",
    "chat_template.jinja", "chat_template.json",
    "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
    "audio_tokenizer_config.json", "speaker_embeddings_path.json", "alphabet.json",
)  # fmt: skip
TEMPLATES = "additional_chat_templates"
# A folder that cannot be listed is asked for each of these.
USUAL_FILES = (
    *CONFIG_FILES, *TOKENIZER_FILES, "README.md", "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE",
)  # fmt: skip
_TOKENIZER = re.compile(
    rf"(\w*tokenizer\w*/)?({'|'.join(map(re.escape, TOKENIZER_FILES))})"
    r"|additional_chat_templates/[^/.][^/]*\.jinja|[^/.][^/]*\.tiktoken|tokenizer\.model\.v\w+"
    r"|tokenizer\.[0-9.]+\.json|speaker_embeddings/[\w/]+\.npy"
    r"|language_model/(attrs\.json|unigrams\.txt|[^/.][^/]*\.(arpa|bin|binary))"
)
# sentence-transformers names each of its older modules' configs after the module.
_MODULE_CONFIG = re.compile(
    r"(sentence_[a-z-]+|cnn|lstm|wordembedding|(whitespace|phrase)tokenizer)_config\.json"
)
_CARD_OR_LICENCE = re.compile(
    r"readme\.md|((model_)?licen[cs]e|copying|notice|use_policy)"
    r"([_.-](model|weights|code|apache|mit|[0-9]+))*(\.(txt|md|rst|pdf))?",
    re.IGNORECASE,
)
_END = 256  # bytes
_CUSTOM_GENERATE = "custom_generate/generate.py"
_IMPORT = re.compile(rb"^[ \t]*+(?:from[ \t]+(\.*+)([\w.]*+)[ \t]*)?import\b(\s*\([^()]*|.*)", re.M)
_VOCABULARY_TABLE = re.compile(rb"vocab_files_names[^=\n]{0,50}=[ \t]*\{([^{}]*)", re.I)


def find_group(name: str) -> str:
    """Tell whether a file of a model is part of its config, tokenizer or processor, or of none.

    A chat "template" and an "adapter"'s config are groups of their own.
    """
    if name in CONFIG_FILES or _MODULE_CONFIG.fullmatch(name):
        return "adapter" if name == ADAPTER_CONFIG else "config"
    if not _TOKENIZER.fullmatch(name):
        return ""
    return (
        "template"
        if "chat_template" in name
        else "processor"
        if "processor" in name
        else "tokenizer"
    )


def is_card_or_licence(name: str) -> bool:
    return bool(_CARD_OR_LICENCE.fullmatch(posixpath.basename(name)))


def is_loader_file(name: str) -> bool:
    """Whether a file is a config, a tokenizer's file, the model card or the licence."""
    return bool(find_group(name) or _CARD_OR_LICENCE.fullmatch(name))


def is_cut_short(name: str, record: Record) -> bool:
    """Whether a JSON file is empty or lacks its end. Parsing a large tokenizer would cost too much."""
    if not name.endswith(".json"):
        return False
    source = record.as_source()
    last = source.peek(max(record.nbytes - _END, 0), _END).rstrip(b" \t\r\n\0")[-1:]
    return not record.nbytes or (source.peek(0, 1) == b"{" and last not in (b"}", b""))


def find_code(
    folder: Folder, configs: Iterable[str], has: Callable[[str], bool], opener: Opener
) -> list[str]:
    """Find the modules that the configs name, what those import, and their vocabulary files."""
    pending = [_CUSTOM_GENERATE]
    for name in configs:
        if (record := folder.record(name)) and record.nbytes <= LARGEST_TEXT:
            with suppress(CorruptError):  # then no loader finds any code through it
                modules = _list_named_modules(posixpath.basename(name), parse_json(record, opener))
                pending += [posixpath.join(posixpath.dirname(name), path) for path in modules]
    found: dict[str, None] = {}
    while pending:
        if (name := posixpath.normpath(pending.pop())) in found or not has(name):
            continue
        found[name] = None
        if name.endswith(".py") and (record := folder.record(name)):
            here = posixpath.dirname(name)
            pending += [posixpath.join(here, path) for path in _list_needed_files(record, opener)]
    if _CUSTOM_GENERATE in found:
        found.update(dict.fromkeys(filter(has, ["custom_generate/requirements.txt"])))
    return list(found)


def _list_named_modules(config_name: str, config: object) -> Iterator[str]:
    """List the paths of the Python files from which a config says to take classes."""
    if config_name == PIPELINE:  # a part's entry is its module and its class
        for part, entry in config.items() if isinstance(config, dict) else ():
            if isinstance(entry, list) and entry:
                yield f"{entry[0]}.py" if part == "_class_name" else f"{part}/{entry[0]}.py"
        return
    if config_name == MODULES:
        classes = [_get(module, "type") for module in _values(config)]
    else:
        classes = [_get(task, "impl") for task in _values(_get(config, "custom_pipelines"))]
        for holder in (config, *_values(config)):  # a tower may have code of its own
            for entry in _values(_get(holder, "auto_map")):
                classes += entry if isinstance(entry, list) else [entry]
    for reference in classes:
        if isinstance(reference, str):
            # "owner/repository--module.Class" is how transformers saves a model from the hub.
            yield reference.rpartition("--")[2].rpartition(".")[0].replace(".", "/") + ".py"


def _get(holder: object, key: str) -> object:
    return holder.get(key) if isinstance(holder, dict) else None


def _values(holder: object) -> Iterable[object]:
    return holder.values() if isinstance(holder, dict) else holder if type(holder) is list else ()


def _list_needed_files(module: Record, opener: Opener) -> Iterator[str]:
    """List the files that a module may import or read as its vocabulary, relative to its folder.

    It is searched as text, as transformers does, and is neither parsed nor run.
    """
    text = opener.content(module) if module.nbytes <= LARGEST_TEXT else b""
    for dots, package, names in _IMPORT.findall(text):
        path = "../" * (len(dots) - 1) + package.decode().replace(".", "/")
        members = re.findall(rb"(?:^|[,(])\s*([\w.]+)", re.sub(rb"#.*", b"", names))
        for stem in (
            path,
            *(posixpath.join(path, member.decode().replace(".", "/")) for member in members),
        ):
            yield from (f"{stem}.py", posixpath.join(stem, "__init__.py"))
    for table in _VOCABULARY_TABLE.findall(text):
        yield from map(bytes.decode, re.findall(rb""":\s*["'](\w[\w.-]*)["']""", table))
