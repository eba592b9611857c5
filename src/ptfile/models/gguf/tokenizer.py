"""Compares a tokenizer's files with what llama.cpp's converter has made of a tokenizer."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ptfile.models.agreement import SETTINGS, Description, read_tokenizer_settings
from ptfile.models.vocabulary import LARGEST_TOKENIZER, LAYOUTS, read_preferred_vocabulary
from ptfile.sources.reader import Reader
from ptfile.sources.records import Record
from ptfile.text import counted, listing, quoted

PREFIX, CHAT_TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
WHOLE = "tokenizer.json"
UNUSED = 5  # the type of the tokens that fill a vocabulary up to the embedding's size
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_PADDING = re.compile(r"\[PAD\d+\]|<dummy\d+>")
# T5, Gemma and Llama 2 list these beyond their SentencePiece model, and the converter omits them.
_OMITTED = re.compile(r"<extra_id_\d+>|<image_soft_token>|<pad>")


def find_tokenizer_disagreements(source: Description, metadata: Mapping[str, Any]) -> Iterator[str]:
    """Say where the tokens, the merges or the special tokens are not those of a GGUF file."""
    tokens = metadata.get(f"{PREFIX}tokens")
    if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
        return
    if odd := list(dict.fromkeys(_find_odd_tokens(source, metadata, tokens))):
        yield (
            f"the source's tokenizer and the template's differ in {counted(len(odd), 'token')}: "
            f"{listing(odd, 3)}"
        )
    document = _read_json(source.tokenizer.get(WHOLE))
    with suppress(AttributeError, LookupError, TypeError):  # an unknown layout states nothing
        merges, old = document["model"]["merges"], metadata[f"{PREFIX}merges"]
        if len(merges) != len(old) or any(map(str.__ne__, map(_spell_merge, merges), old)):
            yield "the source's tokenizer has other merges than the template's"
    for kind in ("bos", "eos"):
        new, old = (
            _find_special_id(source, document, kind),
            metadata.get(f"{PREFIX}{kind}_token_id"),
        )
        # An eos that is not what the tokenizer appends to a text is written as the end of a turn.
        turn = metadata.get(f"{PREFIX}eot_token_id") if kind == "eos" else None
        if (
            type(new) is int
            and 0 <= new < len(tokens)
            and old is not None
            and new not in (old, turn)
        ):
            yield f"the source's {kind} token is {quoted(tokens[new])} ({new}), and the template's has the id {old}"
    adds, old = _list_bos_choices(source, document), metadata.get(f"{PREFIX}add_bos_token")
    if adds and old is not None and old not in adds:
        yield f"only the {'template' if old else 'source'}'s tokenizer begins a text with its bos token"


def find_new_chat_templates(source: Description, metadata: Mapping[str, Any]) -> dict[str, str]:
    """Give the keys that a GGUF file's metadata needs, to have the source's chat templates."""
    if f"{PREFIX}tokens" not in metadata:
        return {}
    stated = source.metadata.get(CHAT_TEMPLATE) or read_tokenizer_settings(source).get(
        "chat_template"
    )
    named = {"default": stated}
    if isinstance(stated, list):
        named = {str(t.get("name")): t.get("template") for t in stated if isinstance(t, dict)}
    texts = {}
    for name, text in named.items():
        suffix = "" if name == "default" else "." + re.sub("[^A-Za-z0-9]", "_", name)
        old = metadata.get(CHAT_TEMPLATE + suffix)
        # Jinja reads every kind of line break alike.
        if isinstance(text, str) and text.replace("\r\n", "\n") != str(old).replace("\r\n", "\n"):
            texts[CHAT_TEMPLATE + suffix] = text
    return texts


def _find_odd_tokens(
    source: Description, metadata: Mapping[str, Any], tokens: list[str]
) -> Iterator[str]:
    """Find the tokens that only one side has, or that have another id."""
    new = read_preferred_vocabulary(source.tokenizer, dict(enumerate(tokens)))
    kinds = metadata.get(f"{PREFIX}token_type")
    unused = (
        {n for n, kind in enumerate(kinds) if kind == UNUSED} if isinstance(kinds, list) else ()
    )
    is_wordpiece = metadata.get(f"{PREFIX}model") == "bert"

    def is_real(number: int) -> bool:
        is_listed = 0 <= number < len(tokens) and number not in unused
        return is_listed and not _PADDING.fullmatch(tokens[number])

    for number, text in sorted(new.items()):
        is_same = 0 <= number < len(tokens) and _is_spelling(tokens[number], text, is_wordpiece)
        if not is_same and (is_real(number) or not _OMITTED.fullmatch(text)):
            yield text
    if new and not source.tokenizer.keys().isdisjoint(LAYOUTS):
        yield from (text for n, text in enumerate(tokens) if n not in new and is_real(n))


def _is_spelling(written: str, text: str, is_wordpiece: bool) -> bool:
    """Whether the converter writes a token so. It spells out the spaces of added tokens."""
    if written == text:
        return True
    if is_wordpiece:  # the start of a word is marked, in place of its continuations
        return written == (text[2:] if text.startswith("##") else SPACE + text)
    return written == text.replace(SPACE, " ")


def _read_json(record: Record | None) -> Any:
    """Parse a file that `read_preferred_vocabulary` has found to be valid."""
    is_read = record is not None and record.nbytes <= LARGEST_TOKENIZER
    return json.loads(Reader().read_all(record)) if record and is_read else {}


def _spell_merge(merge: str | list[str]) -> str:
    if isinstance(merge, str):
        return merge
    return " ".join(
        [part.replace(" ", "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}") for part in merge]
    )


def _find_special_id(source: Description, document: Any, kind: str) -> object:
    """Find the id that the converter would write: the tokenizer's, or else the config's."""
    text = read_tokenizer_settings(source).get(f"{kind}_token")
    with suppress(LookupError, TypeError, StopIteration):
        return next(token["id"] for token in document["added_tokens"] if token["content"] == text)
    # Without a name for it, the converter takes one from the tokenizer's other special tokens.
    is_settled = text is not None or not document
    return source.config.get(f"{kind}_token_id") if is_settled else None


def _list_bos_choices(source: Description, document: Any) -> list[bool]:
    """List what the tokenizer's files say on whether a text begins with bos. They often conflict."""
    choices = []
    with suppress(LookupError, TypeError):
        choices.append(bool(_read_json(source.tokenizer.get(SETTINGS))["add_bos_token"]))
    with suppress(AttributeError, LookupError, TypeError):
        processor = document["post_processor"]
        steps = {step["type"]: step for step in processor.get("processors", [processor])}
        if "TemplateProcessing" in steps:
            choices.append("SpecialToken" in steps["TemplateProcessing"]["single"][0])
        elif steps.keys() == {"ByteLevel"}:
            choices.append(False)
    return choices
