"""`lora`: folds an adapter into its base, which gives the weights that PEFT's `merge_and_unload` would."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from ptfile import lazy
from ptfile.editing.adapters.adapter import Adapter, read_adapter
from ptfile.editing.adapters.base import Base
from ptfile.editing.adapters.combining import Folded, Weighted, combine, parse_adapters
from ptfile.editing.adapters.methods.update import Update
from ptfile.editing.adapters.mismatch import Mismatches
from ptfile.editing.adapters.names import is_about_vocabulary, is_embedding, is_head, is_in_layer
from ptfile.editing.adapters.orientation import Orientations
from ptfile.editing.adapters.placing import SingleFile
from ptfile.editing.adapters.single_file import is_single_file
from ptfile.editing.adapters.untying import untying
from ptfile.editing.draft import Draft
from ptfile.editing.options import Options
from ptfile.errors import Error, UnsupportedError, UsageError, warn
from ptfile.opening.inputs import opened
from ptfile.reports import Change
from ptfile.tensors.base import Tensor
from ptfile.text import listing, quoted
from ptfile.wording import option


def prepare(options: Options) -> Callable[[Draft], None]:
    parse_adapters(options)
    return partial(_fold, options)


@contextmanager
def _open_adapter(
    path: Any, options: Options, draft: Draft
) -> Iterator[tuple[SingleFile | _Fold | None, str]]:
    """Give what folds an adapter, and its file's name, which errors then carry. It stays open."""
    files = opened(path, limits=options["limits"], storage_options=options["storage_options"])
    draft.context.held.enter_context(files)
    try:
        if is_single_file(files._checked()):
            yield SingleFile(files, draft), files._file
        elif not _is_root(draft):
            yield None, files._file
        else:
            yield _Fold(read_adapter(files), files._file, draft), files._file
    except Error as error:
        raise error._at(file=files._file) from None


def _is_root(draft: Draft) -> bool:
    """Whether this is the model that a PEFT folder is for, among parts of which it names none."""
    parts = draft.context.model and draft.context.model.parts
    if parts and "" not in parts.weights:
        several = f"this folder has parts ({listing(list(parts.weights), 10)})"
        problem = f"{option('lora')} is for one model, and {several}; give one as the source"
        raise UsageError(problem, file=parts.folder.name)
    return not draft.context.part


def _fold(options: Options, draft: Draft) -> None:
    adapters, folds = [], []
    for path, strength in parse_adapters(options):
        with _open_adapter(path, options, draft) as (fold, file):
            adapters += [Weighted(file, strength, fold.fold())] if fold else []
            folds += [fold] if isinstance(fold, _Fold) else []
    tensors, changes = combine(adapters, draft.tensors(), lambda name: folds[0]._base.tied(name))
    draft.changes += changes
    _store(draft, tensors, folds)


def list_adapted(options: Options, draft: Draft) -> list[str]:
    """List the base's names that the adapters change, with those that are tied to them."""
    names = []
    for path, _ in parse_adapters(options):
        with _open_adapter(path, options, draft) as (fold, _file):
            names += fold.list_adapted() if fold else []
    return names


class _Fold:
    """Works out what a PEFT adapter makes of a base's tensors."""

    def __init__(self, adapter: Adapter, file: str, draft: Draft) -> None:
        self._adapter, self._draft = adapter, draft
        self._base = Base(draft, adapter.updates)
        self._mismatches = Mismatches(adapter, self._base, file, draft.context.file)
        self._orientations = Orientations(adapter, self._base)
        self._exact: dict[str, Tensor] = {}  # not yet rounded to the base's types
        self._changes: dict[str, Change] = {}
        self._renormed: dict[str, str] = {}  # the DoRA module that has changed each tensor

    def list_adapted(self) -> list[str]:
        base, adapter = self._base, self._adapter
        names = [*map(base.weight_of, adapter.updates)]
        names += map(base.own_name, [*adapter.originals, *adapter.copies])
        return [each for name in names for each in base.tied(name) or [name]]

    def fold(self) -> Folded:
        base, adapter, draft = self._base, self._adapter, self._draft
        self._mismatches.require_same_layers()
        for name, tensor in adapter.originals.items():
            if (name := base.own_name(name)) not in base.excluded:
                self._take(self._places(name), tensor)
        for module, update in adapter.updates.items():
            if base.weight_of(module) not in base.excluded:
                self._add(module, update)
        copies = {base.own_name(name): tensor for name, tensor in adapter.copies.items()}
        self._take_copies({name: t for name, t in copies.items() if draft.filters.passes(name)})
        if not self._exact:
            raise UsageError("the filters leave out every tensor that it changes")
        return Folded(self._exact, self._changes)

    def _places(self, name: str) -> list[str]:
        if not (names := self._base.tied(name)):
            raise self._mismatches.absent([name])
        return names

    def _now(self, name: str) -> Tensor:
        return self._exact.get(name) or self._base.tensors[name]

    def _put(self, names: list[str], tensor: Tensor, kind: str, detail: str) -> None:
        for name in names:
            self._exact[name], self._changes[name] = tensor, Change(kind, name, detail)

    def _take(self, names: list[str], tensor: Tensor) -> None:
        name, old = names[0], self._base.tensors.get(names[0])
        if old is not None and old.shape != tensor.shape:
            if old.ndim != tensor.ndim or old.shape[1:] != tensor.shape[1:] or is_in_layer(name):
                raise self._mismatches.other_model(
                    f"{quoted(name)} is {old!r} there, and {tensor!r} in it"
                )
            for prefix, section in self._base.sections().items():
                if is_about_vocabulary(name) and "vocab_size" in section:
                    self._draft.config_changes[f"{prefix}vocab_size"] = len(tensor)
        is_new_shape = old is None or old.shape != tensor.shape
        if is_new_shape and not is_about_vocabulary(name) and tensor.ndim > 1:
            warn(
                f"the adapter brings {quoted(name)} with {len(tensor):,} outputs, which the base's "
                "config does not describe; load it with the class and labels that it was trained with"
            )
        self._put(names, tensor, "replaced", "taken from the adapter")

    def _add(self, module: str, update: Update) -> None:
        name = self._base.weight_of(module)
        names = self._places(name)
        weight = self._now(names[0])
        if weight.dtype.kind in "qp":
            problem = f"{quoted(name)} is quantized in the base, as {weight.dtype}"
            raise UnsupportedError(problem, advice=f"pass {option('densify', True)}")
        is_transposed = self._orientations.is_transposed(name, weight.shape, update)
        shape = update.shape
        if weight.dtype.kind != "f" or weight.shape != (shape[::-1] if is_transposed else shape):
            raise self._mismatches.other_model(
                f"{quoted(name)} is {weight!r}, and its update {list(shape)}"
            )
        if update.magnitude is not None:
            self._require_one_norm(module, names[0])
        total = update.apply(weight, is_transposed)
        total._name = name
        self._put(names, total, "folded", update.describe())
        if names != [name] and not self._adapter.settings.keeps_ties:
            others = listing([other for other in names if other != name])
            warn(
                f"{quoted(name)} is tied to {others}, which changes with it as in PEFT's merge; "
                "the result may differ from the base with the adapter loaded beside it"
            )
        if update.bias is not None:
            biases = self._places(self._base.own_name(f"{module}.bias"))
            total = lazy.weighted_sum([self._now(biases[0]), update.bias], [1, update.scale])
            self._put(biases, total, "folded", f"scaled by {update.scale:.6g}")

    def _require_one_norm(self, module: str, name: str) -> None:
        if (other := self._renormed.setdefault(name, module)) != module:
            raise UnsupportedError(
                f"it has DoRA on both {quoted(other)} and {quoted(module)}, which are tied, so the "
                "merge depends on the order of the model's modules, and the files do not give "
                "that; merge it with PEFT, or fold it into a base in which the two are untied"
            )

    def _take_copies(self, copies: dict[str, Tensor]) -> None:
        base, settings = self._base, self._adapter.settings
        new = {name: tensor for name, tensor in copies.items() if name not in base.tensors}
        if renamed := _maybe_renamed(new, base):
            raise self._mismatches.absent(renamed)
        untied = untying(base, copies, settings.task or settings.model_class)
        self._draft.config_changes |= untied.config
        for name, former in untied.written.items():
            self._put([name], self._now(former), "tie", "written, as it is no longer tied")
        for name, tensor in copies.items():
            self._take([name], tensor)


def _store(draft: Draft, tensors: dict[str, Tensor], folds: Sequence[_Fold]) -> None:
    """Put the new values in the draft. An added tensor takes the type of the base's first."""
    if not tensors:
        return
    usual = next(entry.dtype for entry in draft.entries.values() if entry.dtype.kind == "f")
    added = [name for name in tensors if name not in draft.entries]
    if added:
        draft.flatten("adding or untying a tensor")
    for name, tensor in tensors.items():
        dtype = usual if name in added else draft.entries[name].dtype
        dtype = dtype if tensor.dtype.kind == dtype.kind == "f" else tensor.dtype
        (draft.add if name in added else draft.replace)(name, tensor, dtype)
    if added and (prefix := folds[0]._base.pairing.bare_prefix):
        # A bare base that gains a head takes the prefix by which loaders tell the two apart.
        inner = {
            fold._base.own_name(name)
            for fold in folds
            for name in fold._adapter.copies
            if name.startswith(prefix)
        }
        heads = set(added) - inner

        def add_prefix(name: str) -> str:
            return name if name in heads else prefix + name

        draft.restructure(lambda tree: {add_prefix(n): tree[n] for n in tree}, add_prefix)


def _maybe_renamed(new: dict[str, Tensor], base: Base) -> list[str]:
    """Of the tensors that the base lacks, those that are neither tied nor part of a new head.

    Written beside its older self, such a tensor might be the one that a loader ignores.
    """
    heads = {name.partition(".")[0] for name, tensor in new.items() if tensor.ndim > 1}
    holds_output = not base.may_be_tied and base.like_embedding.keys() - base.embeddings
    has_halves = base.config.get("is_encoder_decoder") or not base.embeddings
    return [
        name
        for name in new
        if is_in_layer(name)
        or name.partition(".")[0] not in heads
        or (is_head(name) and holds_output)
        or (is_embedding(name) and not has_halves)
    ]
