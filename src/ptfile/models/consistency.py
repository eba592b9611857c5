"""Says whether a model's weights, config and tokenizer fit together.

A misfit is reported only where it is sure. What the names and keys leave open counts as fitting.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.errors import CorruptError
from ptfile.models.config import parsed
from ptfile.models.folders import ADAPTER_CONFIG, CONFIG
from ptfile.models.layer_counts import (
    LAYER_NUMBER,
    Count,
    LayerList,
    find_counts,
    find_lists,
    find_sliced_tensors,
    list_sections,
    match_counts,
)
from ptfile.models.vocabulary import VOCABULARY_FILES, read_tokens
from ptfile.sources.folders import Folder
from ptfile.sources.records import Record
from ptfile.tensors.base import Tensor
from ptfile.text import counted, listing, quoted, shorten
from ptfile.wording import option

TIE = "tie_word_embeddings"
_EMBEDDING = re.compile(
    r"(?<![^.])(embed_tokens|wte|word_embeddings?|shared|embed_in|tok_embeddings|token_embedding"
    r"|backbone\.embeddings)\.weight$"
)
_SURE_COUNT = re.compile(
    r"num_(hidden_|decoder_|single_)?layers|n_layers?|(en|de)coder_layers|layers_block_type|depth"
)
_SURE_LIST = re.compile(r"(?<![^.])(layers?|h|blocks?|(single_)?transformer_blocks|resblocks)$")
_SIDE_LIST = re.compile(r"head|postnet|predictor")
# A count is unsure beside the key that loaders read in its place.
_OVERRULED_BY = {"depth": "num_hidden_layers", "num_hidden_layers": "encoder_layers"}
# With one of these, a count is of stages, of layers that share weights, or of an inner model.
_GROUPED = (
    "depths", "num_hidden_groups", "block_out_channels", "block_sizes", "hidden_sizes",
    "num_block_repeats", "num_layers_per_stack", "n_recurrent_layers", "backbone_config", "text_config",
)  # fmt: skip
_MORE_ROWS = ("mllama", "mllama_text_model", "moshi")
_PREDICTS_TOKENS = re.compile(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration)$")
# No text gives these tokens, and sound models such as Gemma 3 1B and BART CNN have no row for them.
_PLACEHOLDER = re.compile(r"image|audio|video|vision|img|mask", re.IGNORECASE)
# With one of these, a layer may use a part of an earlier one.
_SHARING = ("num_kv_shared_layers", "indexer_types", "kv_source_layers")
_WIDTH = re.compile(r"hidden_size|d_model|n_embd|dim")
_OTHER_WIDTH = re.compile(r"embed\w*_(size|dim|rank)")  # of an embedding that is then projected

# ERNIE's `moe_num_experts` is not one of them, since it may count half of a layer's.
_EXPERT_COUNT = re.compile(r"num_(local_)?experts|n_routed_experts")
_EXPERT = re.compile(r"\.experts\.(?:(?P<number>[0-9]{1,9})\.|down_proj$)")


class Misfit(NamedTuple):
    """A way in which a model's files contradict each other."""

    kind: str  # of the loss: "mismatch" or "incomplete"
    subject: str  # the same for the same misfit, whatever its numbers and tensors' names
    problem: str
    advice: str = ""
    has_too_few: bool = False  # the weights have fewer rows or experts than the config says


def check_folder(folder: Folder, checkpoint: Checkpoint) -> list[str]:
    """Say how the config and the tokenizer in a folder contradict the weights that lie there."""
    if not (record := folder.record(CONFIG)) or folder.has(ADAPTER_CONFIG):
        return []
    try:
        config = parsed(record, checkpoint._opener)
    except CorruptError as error:
        return [str(error)]
    tokenizer = {name: found for name in VOCABULARY_FILES if (found := folder.record(name))}
    misfits = find_misfits(config, checkpoint, tokenizer)
    return [f"{record.source.name}: {misfit.problem}" for misfit in misfits]


def find_misfits(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor], tokenizer: Mapping[str, Record]
) -> list[Misfit]:
    """Compare the names and shapes of a model's tensors with its config and its tokenizer's files."""
    embeddings = find_embeddings(tensors)
    misfits = list(_check_tokenizer(tokenizer, embeddings))
    if is_model_config(config):
        misfits += _check_layers(config, tensors)
        misfits += _check_experts(config, tensors)
        misfits += _check_embeddings(config, embeddings, tensors)
        misfits += _check_heads(config, embeddings, tensors)
    return misfits


def is_model_config(config: Mapping[str, Any]) -> bool:
    """Tell whether transformers or diffusers builds a model from a config."""
    return "model_type" in config or "_class_name" in config


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.search(name)) and not LAYER_NUMBER.search(name)


def find_embeddings(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    """Find the tables of token embeddings that are not packed, with their shapes."""
    named = filter(is_embedding, tensors)
    return {
        n: tensors[n].shape for n in named if tensors[n].ndim == 2 and tensors[n].dtype.kind == "f"
    }


def _check_layers(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Iterator[Misfit]:
    sections = list_sections(config)
    lists = [
        stack
        for stack in find_lists(tensors).values()
        if _SURE_LIST.search(stack.path) and not _SIDE_LIST.search(stack.path)
    ]
    checked = set()
    for count, found in match_counts(find_counts(sections), lists).items():
        section = sections[count.section]
        if not (found and _SURE_COUNT.fullmatch(count.key) and section.keys().isdisjoint(_GROUPED)):
            continue
        if _OVERRULED_BY.get(count.key) in section:
            continue
        stack = next((each for each in found if count.fits(max(each.layers) + 1)), None)
        if stack is None:
            yield _describe_length(count, found[0])
        elif stack.path not in checked:
            checked.add(stack.path)
            yield from _check_list(count, stack, section)
            yield from _check_slices(count, stack, section, tensors)
        kinds = section.get("layer_types")
        is_main = stack is not None and count.key == "num_hidden_layers"
        if is_main and isinstance(kinds, list) and not count.fits(len(kinds)):
            key = f"{count.section}layer_types"
            problem = (
                f"{quoted(key)} has {len(kinds):,} entries for {counted(count.value, 'layer')}"
            )
            yield Misfit("mismatch", key, problem)


def _describe_length(count: Count, stack: LayerList) -> Misfit:
    problem = (
        f"{quoted(count.path)} gives {counted(count.value, 'layer')}, and {quoted(stack.path)}"
    )
    if (last := max(stack.layers)) >= len(stack.layers):
        problem += f" has {len(stack.layers):,} with numbers up to {last:,}"
        return Misfit(
            "mismatch", count.path, problem, f"close the gaps with {option('reindex', True)}"
        )
    advice = ""
    if 0 < count.value <= last:
        surplus = str(last) if count.value == last else f"{count.value}-{last}"
        advice = f"remove the other layers with {option('drop_layers', f'{stack.path}:{surplus}')}"
    return Misfit("mismatch", count.path, f"{problem} has {last + 1:,}", advice)


def _check_list(count: Count, stack: LayerList, section: Mapping[str, Any]) -> Iterator[Misfit]:
    """Find the layers that are missing, or that lack weights which most others have."""
    if "block_configs" in section:  # which may make any part of a layer do nothing
        return
    if (
        missing := next(n for n in range(len(stack.layers) + 1) if n not in stack.layers)
    ) < count.value:
        problem = f"{quoted(stack.path)} has no layer {missing}, of {count.value:,}"
        yield Misfit(
            "incomplete", count.path, problem, f"close the gap with {option('reindex', True)}"
        )
        return
    layers = [
        frozenset(
            name[len(stack.path) :].split(".", 2)[-1] for name in names if name.endswith(".weight")
        )
        for names in islice(stack.layers.values(), count.value)
    ]
    if not layers or any(section.get(key) for key in _SHARING):
        return
    usual, times = Counter(layers).most_common(1)[0]
    # The first and the last layer are often built with less.
    odd = [n for n, layer in enumerate(layers) if layer < usual and 0 < n < len(layers) - 1]
    if odd and times > len(layers) // 2:
        lacking = [f"{stack.path}.{odd[0]}.{name}" for name in sorted(usual - layers[odd[0]])]
        problem = f"a layer lacks what the others have: {listing(lacking, 3)}"
        yield Misfit("incomplete", f"{count.path} layers", problem)


def _check_slices(
    count: Count, stack: LayerList, section: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> Iterator[Misfit]:
    width = section.get("hidden_size_per_layer_input")
    for name, axis in find_sliced_tensors(stack, tensors).items():
        if type(width) is int and tensors[name].shape[axis] != width * count.value:
            problem = f"{quoted(name)} does not have one slice for each of {count.value:,} layers"
            yield Misfit(
                "mismatch", "slices", problem, f"remove layers with {option('drop_layers')}"
            )


def _check_experts(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Iterator[Misfit]:
    """Compare the number of experts in each layer with the numbers in the config."""
    stated = {
        path + key: value
        for path, section in list_sections(config).items()
        for key, value in section.items()
        if type(value) is int and _EXPERT_COUNT.fullmatch(key)
    }
    if not stated:
        return
    # Only a language model's layers count. A vision tower may have its numbers under other keys.
    counts = {p: n for p, n in _count_experts(tensors).items() if "layers." in p and "vis" not in p}
    odd = [path for path, count in counts.items() if count not in stated.values()]
    # A model with its own code may give each layer its own number.
    if odd and ("auto_map" not in config or len({*counts.values()}) == 1):
        key, value = next(iter(stated.items()))
        problem = f"{quoted(key)} is {value:,}, and {quoted(odd[0])} has {counts[odd[0]]:,} experts"
        yield Misfit("mismatch", "experts", problem, has_too_few=counts[odd[0]] < value)


def _count_experts(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Count each layer's experts, which have numbers or are stacked in one tensor."""
    numbers: dict[str, set[str]] = {}
    stacked = {}
    for found in filter(None, map(_EXPERT.search, tensors)):
        path = found.string[: found.start()]
        if found["number"]:
            numbers.setdefault(path, set()).add(found["number"])
        elif tensors[found.string].ndim == 3:
            stacked[path] = len(tensors[found.string])
    return stacked | {path: len(each) for path, each in numbers.items()}


def _check_embeddings(
    config: Mapping[str, Any],
    embeddings: Mapping[str, tuple[int, ...]],
    tensors: Mapping[str, Tensor],
) -> Iterator[Misfit]:
    """Compare the sizes in the config with the embedding and the output layer."""
    sections = {p: s for p, s in list_sections(config).items() if type(s.get("vocab_size")) is int}
    path = "text_config." if "text_config" in config else ""
    if not embeddings or path not in sections or sections.keys() - {"", "text_config."}:
        return
    section, name = sections[path], next(iter(embeddings))
    numbers = {key: value for key, value in section.items() if type(value) is int}
    size, sides = section["vocab_size"], {side for shape in embeddings.values() for side in shape}

    def describe(key: str, name: str) -> Misfit:
        shape = list(tensors[name].shape)
        problem = f"{quoted(path + key)} is {section[key]:,}, and {quoted(name)} is {shape}"
        has_too_few = key == "vocab_size" and shape[0] < size
        return Misfit("mismatch", key, problem, has_too_few=has_too_few)

    # A model may pad its vocabulary, or add rows for tokens that it reads and never predicts.
    has_other_size = "auto_map" in config or any(
        v and "vocab" in k and k != "vocab_size" for k, v in numbers.items()
    )
    has_other_size |= config.get("model_type") in _MORE_ROWS
    if size not in sides and not (has_other_size and size < max(sides)):
        yield describe("vocab_size", name)
    head = tensors.get("lm_head.weight")
    if (
        head is not None
        and head.dtype.kind == "f"
        and size not in head.shape
        and not has_other_size
    ):
        yield describe("vocab_size", "lm_head.weight")._replace(subject="lm_head")
    if numbers.get("pad_token_id", 0) >= max(sides) > 0:
        yield describe("pad_token_id", name)._replace(advice=f"set it with {option('config')}")
    widths = [key for key in numbers if _WIDTH.fullmatch(key)]
    others = [key for key in numbers if _OTHER_WIDTH.search(key)]
    if widths and sides.isdisjoint(numbers[key] for key in widths + others):
        yield describe(widths[0], name)


def is_untied(config: Mapping[str, Any]) -> bool:
    """Tell whether a config says that the output layer has weights of its own."""
    holders = (config, config.get("text_config"))
    stated = [holder[TIE] for holder in holders if isinstance(holder, dict) and TIE in holder]
    return bool(stated) and not any(stated)


def _check_heads(
    config: Mapping[str, Any],
    embeddings: Mapping[str, tuple[int, ...]],
    tensors: Mapping[str, Tensor],
) -> Iterator[Misfit]:
    """Check the last layer of the class that the config names."""
    classes, labels = config.get("architectures"), config.get("id2label")
    model_class = shorten(str(classes[0])) if isinstance(classes, list) and classes else ""
    head = tensors.get("classifier.weight", tensors.get("score.weight"))
    is_classifier = model_class.endswith("Classification") and isinstance(labels, dict)
    if (
        is_classifier
        and labels
        and head is not None
        and head.dtype.kind == "f"
        and len(labels) not in head.shape
    ):
        problem = f"'id2label' has {counted(len(labels), 'label')}, and the classifier is {list(head.shape)}"
        yield Misfit("mismatch", "id2label", problem, f"set it with {option('config')}")
    if embeddings and _PREDICTS_TOKENS.search(model_class) and is_untied(config):
        shape = next(iter(embeddings.values()))
        if not any(_may_be_head(n, t, shape) for n, t in tensors.items() if n not in embeddings):
            problem = (
                f"{quoted(TIE)} is false, and the weights have no output layer for {model_class}"
            )
            yield Misfit("incomplete", "head", problem)


def _may_be_head(name: str, tensor: Tensor, embedding: tuple[int, ...]) -> bool:
    if LAYER_NUMBER.search(name):
        return "head" in name.partition(".")[0]
    return "head" in name or (tensor.ndim > 1 and max(embedding) in tensor.shape)


def _check_tokenizer(
    files: Mapping[str, Record], embeddings: Mapping[str, tuple[int, ...]]
) -> Iterator[Misfit]:
    if not embeddings or not files:
        return
    name = max(embeddings, key=lambda name: embeddings[name][0])
    rows = embeddings[name][0]
    # The one file holds all that the others do, and loaders prefer it.
    names = (
        ("tokenizer.json", "added_tokens.json") if "tokenizer.json" in files else VOCABULARY_FILES
    )
    for file in (file for file in names if file in files):
        try:
            tokens = read_tokens(file, files[file])
        except CorruptError as error:
            yield Misfit("mismatch", file, str(error))
            continue
        past = dict.fromkeys(text for text, number in tokens if number >= rows)
        beyond = [text for text in past if not _PLACEHOLDER.search(text)]
        if beyond:
            problem = (
                f"{file} has {counted(len(beyond), 'token')} beyond the {rows:,} rows of "
                f"{quoted(name)}: {listing(beyond, 3)}"
            )
            yield Misfit("mismatch", f"tokenizer for {rows}", problem)
            return
