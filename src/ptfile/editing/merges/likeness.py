"""Refuses sources whose tensors have the same names and shapes, and yet another meaning."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from ptfile.editing.draft import Draft, EditContext
from ptfile.editing.merges import configs
from ptfile.errors import CorruptError, Error
from ptfile.losses import Loss
from ptfile.models import vocabulary
from ptfile.models.agreement import read_chat_template
from ptfile.models.config import parsed
from ptfile.models.folders import folder_of
from ptfile.models.vocabulary import LARGEST_TOKENIZER
from ptfile.sources.folders import Folder
from ptfile.sources.reader import Reader
from ptfile.sources.records import Record
from ptfile.text import quoted, shorten

MOST_SHOWN = 5
_SCHEDULER = "scheduler/scheduler_config.json"
_ADVICE = "merge models that were tuned from one base"


TokenizerFiles: TypeAlias = tuple[EditContext, dict[str, Record]]


class Tokenizer(NamedTuple):
    file: str  # of the source
    tokens: Mapping[int, str]


def read_settings(context: EditContext) -> dict[str, Any]:
    """Read what gives a part its meaning: its config, and for a denoiser what it predicts."""
    settings = configs.read_settings(context.config)
    if context.opened is not None:
        settings |= configs.read_gguf_settings(context.opened.metadata)
    model, is_denoiser = context.model, context.part.startswith(("unet", "transformer"))
    if is_denoiser and model and model.parts and (record := model.parts.folder.record(_SCHEDULER)):
        predicted = parsed(record, model.opener).get("prediction_type", "epsilon")
        settings["scheduler/prediction_type"] = predicted
    return settings


def require_same_settings(
    contexts: Sequence[EditContext], lengths: Collection[int], *, is_whole: bool
) -> None:
    """Refuse configs that contradict each other.

    `lengths` are those of the tensors that are merged. Unless these are the whole of each source,
    a config may differ in the sizes and the labels of the others.
    """
    seen: list[tuple[str, dict[str, Any]]] = []
    for context in contexts:
        settings = read_settings(context)
        if any(settings == known for _, known in seen):
            continue
        for file, known in seen:
            shown = [
                f"{quoted(key)} ({_show(ours)} against {_show(theirs)})"
                for key, (ours, theirs) in configs.find_differences(settings, known).items()
                if is_whole or not _describes_the_rest(key, ours, theirs, lengths)
            ]
            if shown:
                problem = (
                    f"its config gives the tensors another meaning than that of {file}, in "
                    f"{', '.join(shown[:MOST_SHOWN])}"
                )
                context.accepted.require(Loss("mismatch", problem, _ADVICE), file=context.file)
        seen.append((context.file, settings))


def _describes_the_rest(key: str, ours: Any, theirs: Any, lengths: Collection[int]) -> bool:
    if key.endswith("id2label") and isinstance(ours, dict) and isinstance(theirs, dict):
        return len(ours) != len(theirs) or len(ours) not in lengths
    return configs.is_size(key)


def _show(value: object) -> str:
    return shorten(json.dumps(value, ensure_ascii=False), 60)


def read_tokenizers(contexts: Sequence[EditContext]) -> Iterator[Tokenizer]:
    """Read the tokenizers of the sources, but none whose files equal an earlier one's."""
    found = [(c, folder) for c in contexts if (folder := _find_tokenizer_folder(c))]
    layouts = [vocabulary.list_layouts(folder) for _, folder in found]
    shared = [name for name in vocabulary.LAYOUTS if all(name in own for own in layouts if own)]
    distinct: dict[object, TokenizerFiles] = {}
    for (context, folder), own in zip(found, layouts, strict=True):
        if own:
            files = vocabulary.open_vocabulary(folder, layout := (shared or own)[0])
            small = [r for r in files.values() if r.nbytes <= LARGEST_TOKENIZER]
            digests = [hashlib.sha256(Reader().read_all(record)).digest() for record in small]
            distinct.setdefault((layout, *digests), (context, files))
    if len(distinct) > 1:
        yield from _read_vocabularies(distinct.values())
    for context in contexts:
        metadata = {} if context.opened is None else context.opened.metadata
        if isinstance(tokens := metadata.get("tokenizer.ggml.tokens"), list):
            yield Tokenizer(context.file, dict(enumerate(map(str, tokens))))


def _read_vocabularies(found: Iterable[TokenizerFiles]) -> Iterator[Tokenizer]:
    """Read first the layouts that state their ids, and line the others up with them."""
    first: dict[int, str] = {}
    for context, files in sorted(found, key=lambda each: bool(each[1].keys() & vocabulary.SHIFTED)):
        try:
            tokens = vocabulary.read_vocabulary(files, like=first)
        except CorruptError as error:
            problem = f"its tokenizer cannot be compared with the others: {error}"
            loss = Loss("guess", problem, "copy or download it again")
            context.accepted.require(loss, file=context.file)
        else:
            first = first or tokens
            yield Tokenizer(context.file, tokens)


def _find_tokenizer_folder(context: EditContext) -> Folder | None:
    if context.model and (parts := context.model.parts):
        return parts.folder.subfolder(context.part.replace("text_encoder", "tokenizer"))
    with suppress(Error, OSError):
        model = None if context.opened is None else folder_of(context.opened)
        return model.folder if model else None
    return None


def require_same_numbering(contexts: Sequence[EditContext], *, whole: bool = True) -> None:
    """Refuse an id that stands for two tokens. One tokenizer may have tokens that another lacks.

    Unless `whole`, only the first half of each vocabulary is compared.
    """
    known: dict[int, tuple[str, str]] = {}
    ids: dict[str, tuple[int, str]] = {}
    for tokenizer in read_tokenizers(contexts):
        tokens = {
            n: text
            for n, text in vocabulary.drop_reserved(tokenizer.tokens).items()
            if whole or 2 * n < len(tokenizer.tokens)
        }
        if problem := _find_renumbered(tokens, known, ids):
            loss = Loss("mismatch", f"its tokenizer numbers tokens differently: {problem}", _ADVICE)
            contexts[0].accepted.require(loss, file=tokenizer.file)
        known |= {number: (text, tokenizer.file) for number, text in tokens.items()}
        ids |= {text: (number, tokenizer.file) for number, text in tokens.items()}


def _find_renumbered(
    tokens: Mapping[int, str],
    known: Mapping[int, tuple[str, str]],
    ids: Mapping[str, tuple[int, str]],
) -> str:
    for number, text in sorted(tokens.items()):
        if number in known:
            theirs, file = known[number]
            if theirs != text:
                return f"{number:,} is {quoted(text)} here, and {quoted(theirs)} in {file}"
        elif text in ids and tokens.get(ids[text][0]) != text:
            return f"{quoted(text)} is {number:,} here, and {ids[text][0]:,} in {ids[text][1]}"
    return ""


def report_other_templates(main: Draft, drafts: Sequence[Draft], advice: str) -> None:
    """Name the sources whose chat template a target folder does not get."""

    def read(draft: Draft) -> object:
        folder = _find_tokenizer_folder(draft.context)
        return None if folder is None else read_chat_template(folder)

    if main.context.part or not main.context.target or main.context.target.folder is None:
        return
    own = read(main)
    detail = f"chat template left out, as the main source has {'another' if own else 'none'}"
    for draft in drafts:
        if draft is not main and read(draft) not in (None, own):
            main.report("file", draft.context.file, f"{detail}; to keep it, {advice}", "left out")


def has_tokenizer(context: EditContext) -> bool:
    folder = _find_tokenizer_folder(context)
    return folder is not None and bool(vocabulary.list_layouts(folder))


def have_same_tokens(one: EditContext, other: EditContext) -> bool:
    tokens = [tokenizer.tokens for tokenizer in read_tokenizers([one, other])]
    return tokens[:-1] == tokens[1:]
