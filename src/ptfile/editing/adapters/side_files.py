"""Chooses which of the files that were saved with adapters a folded model gets.

An adapter's tokenizer replaces the base's only if that loses no token, or training gave the token's
id another meaning.
"""

from __future__ import annotations

from collections.abc import Mapping

from ptfile.checkpoint import Checkpoint
from ptfile.editing.adapters.peft_fold import PeftFold
from ptfile.editing.draft import Draft
from ptfile.errors import CorruptError
from ptfile.formats.opener import Opener
from ptfile.losses import Loss
from ptfile.models import vocabulary
from ptfile.models.agreement import CHAT_TEMPLATE, SETTINGS, read_chat_template
from ptfile.models.config import parsed
from ptfile.models.folders import folder_of
from ptfile.models.loader_files import find_group
from ptfile.models.trained_files import find_trained_files
from ptfile.sources.folders import Folder
from ptfile.sources.reader import Reader
from ptfile.sources.records import Record
from ptfile.text import quoted

_ADVICE = "give the base that it was trained on"
# transformers adds these keys to a tokenizer_config.json that it loads and saves again.
_OF_LOADING = ("is_local", "local_files_only", "name_or_path")


def take_trained_files(adapter: Checkpoint, fold: PeftFold, draft: Draft) -> None:
    """Give a target folder the tokenizer and the other files that were saved with the adapter."""
    if (folder := adapter._folder()) is None:
        return
    found, opened = find_trained_files(folder, adapter._opener), draft.context.opened
    for loss in found.losses:
        draft.context.accepted.require(loss)
    model = None if opened is None else folder_of(opened)

    def is_bases(name: str, record: Record) -> bool:
        theirs = model.folder.record(name) if model else None
        if theirs and name == SETTINGS:
            return _read_settings(theirs, adapter._opener) == _read_settings(
                record, adapter._opener
            )
        return _are_equal(theirs, record)

    tokenizer = {n: record for n, record in found.records.items() if find_group(n) == "tokenizer"}
    if all(is_bases(name, record) for name, record in tokenizer.items()):
        unwanted = list(tokenizer)
    elif model and _keeps_bases_tokenizer(model.folder, folder, fold, draft):
        unwanted = list(tokenizer)
        detail = "the adapter's left out, as the base's tokenizer has all its tokens and more"
        for name in unwanted:
            draft.report("file", name, detail, "left out")
    else:
        unwanted = []
    for name, record in found.records.items():
        earlier = draft.trained_files.get(name)
        if name in unwanted or (earlier and is_bases(name, record)):
            continue
        if earlier and not (_are_equal(earlier, record) or is_bases(name, earlier)):
            problem = (
                f"an earlier adapter has another {quoted(name)}, which this one's would replace"
            )
            loss = Loss("mismatch", problem, "remove the one that is not wanted")
            draft.context.accepted.require(loss)
        draft.trained_files[name] = record


def _read_settings(record: Record, opener: Opener) -> dict[str, object]:
    return {key: value for key, value in parsed(record, opener).items() if key not in _OF_LOADING}


def _are_equal(one: Record | None, other: Record | None) -> bool:
    if one is None or other is None or one.nbytes != other.nbytes:
        return False
    return Reader().read_all(one) == Reader().read_all(other)


def _keeps_bases_tokenizer(base: Folder, own: Folder, fold: PeftFold, draft: Draft) -> bool:
    """Tell whether the base's tokenizer extends the adapter's, and refuse one that contradicts it."""
    if _are_equal(base.record("tokenizer.json"), own.record("tokenizer.json")):
        return False
    require = draft.context.accepted.require
    try:
        old, new = _read_vocabularies(base, own)
    except CorruptError as error:
        problem = f"its tokenizer cannot be compared with the base's: {error}"
        require(Loss("guess", problem, "copy or download it again"))
        return False
    lost = sorted(number for number, text in old.items() if new.get(number) != text)
    if not lost:
        return False
    rows = fold.count_brought_rows()
    if new.items() <= old.items():
        # A template inside the adapter's tokenizer_config.json would be left out with that file.
        template = None if own.has(CHAT_TEMPLATE) else read_chat_template(own)
        if (not rows or lost[-1] < rows) and template in (None, read_chat_template(base)):
            return True
    elif rows or not (lost := sorted({*lost} - fold.list_trained_tokens())):
        return False
    ours = quoted(new[lost[0]]) if lost[0] in new else "no token"
    problem = (
        f"its tokenizer numbers tokens differently: {lost[0]:,} is {ours} in it, and "
        f"{quoted(old[lost[0]])} in the base's"
    )
    require(Loss("mismatch", problem, _ADVICE))
    return False


def _read_vocabularies(base: Folder, own: Folder) -> tuple[Mapping[int, str], Mapping[int, str]]:
    """Read both tokenizers' tokens, less the reserved ones. There are none unless both have some."""
    layouts = [vocabulary.list_layouts(folder) for folder in (base, own)]
    if not all(layouts):
        return {}, {}
    shared = [name for name in layouts[0] if name in layouts[1]]
    theirs = vocabulary.open_vocabulary(base, (shared or layouts[0])[0])
    ours = vocabulary.open_vocabulary(own, (shared or layouts[1])[0])
    new = vocabulary.read_vocabulary(ours, like={})
    old = vocabulary.read_vocabulary(theirs, like=new)
    if ours.keys() & vocabulary.SHIFTED:
        new = vocabulary.read_vocabulary(ours, like=old)
    return vocabulary.drop_reserved(old), vocabulary.drop_reserved(new)
