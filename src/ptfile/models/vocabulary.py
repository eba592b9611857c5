"""Reads which id a tokenizer gives each token, from any of the usual layouts of its files."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from ptfile.errors import CorruptError
from ptfile.sources.folders import Folder
from ptfile.sources.reader import Reader
from ptfile.sources.records import Record
from ptfile.text import shorten

LARGEST_TOKENIZER = 64 << 20  # bytes of a file that is parsed; it takes ten times that in memory
VOCABULARY_FILES = (
    "tokenizer.json", "vocab.json", "vocab.txt", "added_tokens.json", "tokenizer_config.json",
)  # fmt: skip
# The files that hold a whole vocabulary, in the order in which loaders prefer them.
LAYOUTS = (
    "tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "tokenizer.model", "tiktoken.model",
    "qwen.tiktoken", "spiece.model", "spm.model", "spm_char.model", "sentencepiece.model",
    "sentencepiece.bpe.model", "dict.txt", "prophetnet.tokenizer", "vocab-src.json",
)  # fmt: skip
ADDED_TOKENS = ("added_tokens.json", "tokenizer_config.json")
# Loaders put their own special tokens before these files' pieces: XLM-R one more, Pegasus 103.
SHIFTED = ("sentencepiece.bpe.model", "spiece.model", "dict.txt")
_SPECIAL = ("<unk>", "<s>", "</s>", "<pad>")
# A place that a vocabulary keeps free, for a tuning to name. Gemma's tokenizer.json names the tab.
_RESERVED = re.compile(
    r"[<\[].*(reserved|unused|placeholder|dummy|control_|special_|extra_|pad[0-9]).*|<0x09>", re.I
)
_SENTENCEPIECE_TAG = 0x0A  # of the model's pieces, and of a piece's text
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level vocabulary spells each byte as a printable character.
_BYTE_LETTERS = {
    byte: 256 + index for index, byte in enumerate(b for b in range(256) if b not in _PRINTABLE)
}


def list_layouts(folder: Folder) -> list[str]:
    return [name for name in LAYOUTS if folder.has(name)]


def open_vocabulary(folder: Folder, layout: str) -> dict[str, Record]:
    """Open the file of a layout, and those that add tokens to it."""
    return {name: record for name in (layout, *ADDED_TOKENS) if (record := folder.record(name))}


def read_vocabulary(files: Mapping[str, Record], like: Mapping[int, str]) -> dict[int, str]:
    """Read the token of each id. Added tokens take the place of those in the vocabulary.

    Some layouts give only the order of their tokens. Those start where `like` has their first.
    """
    tokens: dict[int, str] = {}
    shifted: dict[int, str] = {}
    for name, record in files.items():
        if record.nbytes > LARGEST_TOKENIZER:
            raise record.blame(
                CorruptError(f"{record.nbytes:,} bytes are too many for a tokenizer")
            )
        try:
            own = {number: text for text, number in reversed(_read_file(name, record))}
        except (ValueError, LookupError, TypeError, RecursionError):
            raise record.blame(CorruptError("its tokens cannot be read")) from None
        if name in SHIFTED:
            shifted = _shift(own, like)
        else:
            tokens |= own
    return tokens | shifted


def drop_reserved(tokens: Mapping[int, str]) -> dict[int, str]:
    return {number: text for number, text in tokens.items() if not _RESERVED.fullmatch(text)}


def read_preferred_vocabulary(
    files: Mapping[str, Record], like: Mapping[int, str]
) -> dict[int, str]:
    """Read the token of each id from the layout that a loader would take, with the added tokens."""
    layout = [name for name in LAYOUTS if name in files][:1]
    chosen = {name: files[name] for name in (*layout, *ADDED_TOKENS) if name in files}
    return read_vocabulary(chosen, like)


def read_tokens(file: str, record: Record) -> list[tuple[str, int]]:
    """Read the tokens and their ids from one of a tokenizer's files. An unknown layout has none."""
    data = Reader().read_all(record) if record.nbytes <= LARGEST_TOKENIZER else b"{}"
    if file == "vocab.txt":
        lines = data.decode(errors="replace").rstrip("\r\n").split("\n")
        return [(line, number) for number, line in enumerate(lines)]
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise record.blame(CorruptError(f"it is not valid JSON: {shorten(str(error))}")) from None
    pairs: list[tuple[object, object]] = []
    with suppress(AttributeError, KeyError, IndexError, TypeError, ValueError):
        if file == "tokenizer.json":
            pairs += [(token["content"], token["id"]) for token in document.get("added_tokens", ())]
            vocabulary = document["model"]["vocab"]
            is_list = isinstance(vocabulary, list)  # of a unigram model, with each token's score
            pairs += (
                [(each[0], n) for n, each in enumerate(vocabulary)]
                if is_list
                else vocabulary.items()
            )
        elif file == "tokenizer_config.json":
            pairs += [(t["content"], int(n)) for n, t in document["added_tokens_decoder"].items()]
        else:
            pairs += document.items()
    return [(str(text), number) for text, number in pairs if type(number) is int]


def _shift(tokens: Mapping[int, str], like: Mapping[int, str]) -> dict[int, str]:
    ordinary = {number: text for number, text in tokens.items() if text not in _SPECIAL}
    first = min(ordinary, default=0)
    start = next((number for number, text in like.items() if text == tokens.get(first)), first)
    return {number - first + start: text for number, text in ordinary.items()}


def _read_file(name: str, record: Record) -> Sequence[tuple[str, int]]:
    if name.endswith(".json") and name != "tekken.json":
        return read_tokens(name, record) or _read_languages(name, record)
    data = bytes(Reader().read_all(record))
    if name == "tekken.json":
        document = json.loads(data)
        first = document["config"]["default_num_special_tokens"]
        special = [(t["token_str"], int(t["rank"])) for t in document.get("special_tokens") or ()]
        return special + [(_spell(t["token_bytes"]), first + t["rank"]) for t in document["vocab"]]
    if re.match(rb"[A-Za-z0-9+/=]+ [0-9]+\r?\n", data) and name != "dict.txt":  # tiktoken
        ranks = (line.split() for line in data.splitlines() if line)
        return [(_spell(token), int(rank)) for token, rank in ranks]
    if name.endswith(".model"):
        texts = [next(_read_first_fields(piece)) for piece in _read_first_fields(data)]
    else:
        texts = data.removeprefix(b"\xef\xbb\xbf").splitlines()
        if name == "dict.txt":  # a token and its count
            texts = [line.rpartition(b" ")[0] for line in texts]
    return [(text.decode(errors="replace"), number) for number, text in enumerate(texts)]


def _read_languages(name: str, record: Record) -> list[tuple[str, int]]:
    """Read a speech model's vocab.json that has a vocabulary for each language, if it is one."""
    with suppress(AttributeError):
        languages = json.loads(bytes(Reader().read_all(record))) if name == "vocab.json" else {}
        by_id: dict[int, list[str]] = {}
        for language, vocabulary in sorted(languages.items()):
            for text, number in vocabulary.items():
                by_id.setdefault(int(number), []).append(f"{language}: {text}")
        return [(", ".join(texts), number) for number, texts in by_id.items()]
    return []


def _spell(encoded: str | bytes) -> str:
    return base64.b64decode(encoded).decode("latin-1").translate(_BYTE_LETTERS)


def _read_first_fields(message: bytes) -> Iterator[bytes]:
    """Yield the values of field 1, with which a SentencePiece model and each of its pieces begin."""
    from ptfile.formats.foreign.onnx.wire import varint

    if message[0] != _SENTENCEPIECE_TAG:
        raise ValueError
    at = 0
    while at < len(message) and message[at] == _SENTENCEPIECE_TAG:
        length, at = varint(message, at + 1)
        yield message[at : at + length]
        at += length
