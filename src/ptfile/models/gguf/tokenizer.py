"""Compares a tokenizer's files with what llama.cpp's converter has made of a tokenizer."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ptfile.errors import CorruptError
from ptfile.formats.foreign.onnx.wire import TO_THE_END, Wire, tag
from ptfile.limits import DEFAULT_LIMITS, Allowance
from ptfile.models.agreement import SENTENCEPIECE, SETTINGS, Description, read_settings
from ptfile.models.consistency import LARGEST_TOKENIZER, VOCABULARY_FILES, read_tokens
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
_PIECE = _TEXT = tag(1)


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
    stated = read_settings(source).get("chat_template") if f"{PREFIX}tokens" in metadata else None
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
    kinds, is_wordpiece = (
        metadata.get(f"{PREFIX}token_type"),
        metadata.get(f"{PREFIX}model") == "bert",
    )
    kinds = kinds if isinstance(kinds, list) and len(kinds) == len(tokens) else [0] * len(tokens)
    seen: set[int] = set()

    def is_real(number: int) -> bool:
        is_listed = 0 <= number < len(tokens) and kinds[number] != UNUSED
        return is_listed and not _PADDING.fullmatch(tokens[number])

    files, is_whole = source.tokenizer, False
    names = [WHOLE, *VOCABULARY_FILES[3:]] if WHOLE in files else [*VOCABULARY_FILES, SENTENCEPIECE]
    for name in (name for name in names if name in files):
        if name == SENTENCEPIECE:  # added tokens take the place of its pieces
            pairs = [pair for pair in _read_pieces(files[name]) if pair[1] not in seen]
        else:
            pairs = read_tokens(name, files[name])
        is_whole |= bool(pairs) and name not in VOCABULARY_FILES[3:]
        for number, text in {number: text for text, number in reversed(pairs)}.items():
            seen.add(number)
            if 0 <= number < len(tokens) and _is_spelling(tokens[number], text, is_wordpiece):
                continue
            if is_real(number) or not _OMITTED.fullmatch(text):
                yield text
    if is_whole:
        yield from (text for n, text in enumerate(tokens) if n not in seen and is_real(n))


def _is_spelling(written: str, text: str, is_wordpiece: bool) -> bool:
    """Whether the converter writes a token so. It spells out the spaces of added tokens."""
    if written == text:
        return True
    if is_wordpiece:  # the start of a word is marked, in place of its continuations
        return written == (text[2:] if text.startswith("##") else SPACE + text)
    return written == text.replace(SPACE, " ")


def _read_pieces(record: Record) -> list[tuple[str, int]]:
    """Read the tokens of a SentencePiece model. A tiktoken file of the same name has none."""
    source = record.as_source()
    if record.nbytes > LARGEST_TOKENIZER or source.peek(0, 1) != bytes([_PIECE]):
        return []
    work = Allowance(1 << 62, DEFAULT_LIMITS, "pickle_bytes", "")  # its size bounds the work
    wire, pieces = Wire(source, work), []
    try:
        for key, start, stop in wire.fields(0, TO_THE_END):
            if key == _PIECE:
                spans = {key: span for key, *span in wire.fields(start, stop)}
                pieces.append(wire.text(*spans.get(_TEXT, (0, 0))))
    except CorruptError as error:
        raise record.blame(error) from None
    return [(text, number) for number, text in enumerate(pieces)]


def _read_json(record: Record | None) -> Any:
    """Parse a file that `read_tokens` has found to be valid."""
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
    text = read_settings(source).get(f"{kind}_token")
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
