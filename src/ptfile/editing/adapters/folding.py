"""`lora`: folds adapters into their base, which gives the model that the base is with them loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.dtypes import FLOAT32
from ptfile.editing.adapters import folder, survival
from ptfile.editing.adapters.adapter import read_adapter
from ptfile.editing.adapters.classifier import follow_classifier
from ptfile.editing.adapters.combining import Weighted, combine, parse_adapters
from ptfile.editing.adapters.names import is_embedding
from ptfile.editing.adapters.peft_fold import PeftFold
from ptfile.editing.adapters.placing import SingleFile
from ptfile.editing.adapters.sentence_modules import TrainedModule, require_modules
from ptfile.editing.adapters.side_files import take_trained_files
from ptfile.editing.adapters.single_file import is_single_file
from ptfile.editing.adapters.untying import untie_in_config
from ptfile.editing.adapters.wrapped import unwrap
from ptfile.editing.draft import Draft
from ptfile.editing.options import Options
from ptfile.editing.roles import WEIGHT
from ptfile.errors import Error, UsageError
from ptfile.models.config import MODEL_DTYPES
from ptfile.tensors.base import Tensor
from ptfile.text import listing
from ptfile.wording import option

# These keys of a trained model's config tell how training held the weights, not how they are written.
_OF_TRAINING = ("dtype", "torch_dtype", "quantization_config", "use_cache", "_name_or_path")
_Fold = SingleFile | PeftFold | TrainedModule


class _Opened(NamedTuple):
    files: Checkpoint
    strength: float
    fold: _Fold


def prepare(options: Options) -> Callable[[Draft], None]:
    parse_adapters(options)
    return partial(_fold, options)


def list_adapted(options: Options, draft: Draft) -> list[str]:
    """List the source's names that the adapters change, with those that are tied to them."""
    names = []
    for files, _, fold in _open_adapters(options, draft):
        with _blame(files):
            names += fold.list_adapted()
    return [draft.entries[name].source_name if name in draft.entries else name for name in names]


@contextmanager
def _blame(adapter: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise error._at(file=adapter._file) from None


def _open_adapters(options: Options, draft: Draft) -> list[_Opened]:
    """Open the adapters, and leave in the draft the base alone."""
    given = [
        (folder.open_adapter(path, options, draft.context), strength)
        for path, strength in parse_adapters(options)
    ]
    for files, _ in given:
        folder.refuse_swapped(files, draft)
    was_wrapped = unwrap(draft, [files for files, _ in given])
    found = []
    for files, strength in given:
        with _blame(files):
            fold: _Fold
            if is_single_file(files):
                fold = SingleFile(files, draft)
            elif _is_root(draft):
                fold = _plan_peft(files, options, draft, was_wrapped)
            else:
                fold = TrainedModule(files, draft)
        found.append(_Opened(files, strength, fold))
    return found


def _is_root(draft: Draft) -> bool:
    """Tell whether this is the model that a PEFT folder is for, among parts of which it names none."""
    parts = draft.context.model and draft.context.model.parts
    if parts and "" not in parts.weights:
        several = f"this folder has parts ({listing(list(parts.weights), 10)})"
        problem = f"{option('lora')} is for one model, and {several}; give one as the source"
        raise UsageError(problem, file=parts.folder.name)
    return not draft.context.part


def _plan_peft(files: Checkpoint, options: Options, draft: Draft, was_wrapped: bool) -> PeftFold:
    adapter = read_adapter(files, draft.context.accepted)
    if adapter.is_whole and was_wrapped:
        adapter.originals.clear()  # they are the base
    extras = folder.read_extra_tensors(files, options, draft.context)
    fold = PeftFold(adapter, files._file, draft)
    # LLaVA builds its model from the config beside the adapter, which may add modules to the base.
    config = folder.read_trained_config(files) if extras else {}
    fold.take_extras(extras, may_be_new=bool(config))
    if fold.new_tensors and draft.context.config:
        draft.config_changes |= {key: config[key] for key in config if key not in _OF_TRAINING}
    return fold


def _fold(options: Options, draft: Draft) -> None:
    folder.refuse_target_beside_adapter(draft.context)
    adapters, weighted = _open_adapters(options, draft), []
    for files, strength, fold in adapters:
        with _blame(files):
            weighted.append(Weighted(files._file, strength, fold.fold()))
    folds = [each.fold for each in adapters if isinstance(each.fold, PeftFold)]
    base = draft.tensors()

    def list_stored(name: str) -> Sequence[str]:
        return [name] if name in base else folds[0].base.tied(name)

    tensors, changes = combine(weighted, base, list_stored)
    if not tensors:
        return
    stored = {name: next(iter(list_stored(name)), "") for name in tensors}
    pairs = ((base.get(stored[name]), new) for name, new in tensors.items())
    survival.note_change(draft, pairs, adapters[0].files._file)
    draft.changes += changes
    _store(draft, tensors, stored)
    folded = [
        survival.Addition(draft.entries[name], base[stored[name]], tensors[name])
        for name in dict.fromkeys(change.name for change in changes if change.kind == "folded")
        if stored.get(name) and base[stored[name]].shape == tensors[name].shape
    ]
    draft.final_checks.append(partial(survival.require_survival, draft, folded))
    for files, _, fold in adapters:
        if isinstance(fold, PeftFold):
            with _blame(files):
                _describe_trained_model(files, fold, draft)
    if any(fold.unties_embedding for fold in folds):
        untie_in_config(draft, folds[0].base)
    if added := [name for name in tensors if name not in base]:
        _prefix_bare_base(draft, added, folds)


def _store(draft: Draft, tensors: Mapping[str, Tensor], stored: Mapping[str, str]) -> None:
    """Put the new values in the draft, in the dtype of what they replace or were tied to."""
    dtypes = (entry.dtype for entry in draft.entries.values() if entry.role == WEIGHT)
    usual = next((dtype for dtype in dtypes if dtype.name in MODEL_DTYPES), FLOAT32)
    if not tensors.keys() <= draft.entries.keys():
        draft.flatten("adding or untying a tensor")
    for name, tensor in tensors.items():
        dtype = draft.entries[stored[name]].dtype if stored[name] else usual
        dtype = dtype if tensor.dtype.kind == dtype.kind == "f" else tensor.dtype
        (draft.replace if name in draft.entries else draft.add)(name, tensor, dtype)


def _describe_trained_model(files: Checkpoint, fold: PeftFold, draft: Draft) -> None:
    """Give the output the class, the labels and the side files that training gave the model."""
    adapter = fold.adapter
    brought = adapter.originals | adapter.copies
    follow_classifier(draft, adapter.settings, brought, folder.read_trained_config(files))
    if draft.context.target and draft.context.target.folder is not None:
        require_modules(files, draft.context)
        take_trained_files(files, fold, draft)


def _prefix_bare_base(draft: Draft, added: Sequence[str], folds: Sequence[PeftFold]) -> None:
    """Give a bare base that gains a head the prefix by which loaders tell the two apart."""
    if not (prefix := folds[0].base.pairing.bare_prefix):
        return
    inner = {
        fold.base.own_name(name)
        for fold in folds
        for name in (*fold.adapter.copies, *fold.new_tensors)
        if name.startswith(prefix)
    }
    heads = {name for name in added if name not in inner and not is_embedding(name)}

    def add_prefix(name: str) -> str:
        return name if name in heads else prefix + name

    draft.restructure(lambda tree: {add_prefix(name): tree[name] for name in tree}, add_prefix)
