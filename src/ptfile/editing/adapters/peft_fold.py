"""Works out the model that a base is with a PEFT adapter loaded.

A loaded adapter acts on modules, not on tensors. So where two modules are tied, an update to one
leaves the other as it was, while new values for the base's own tensor reach both.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby

from ptfile import lazy
from ptfile.dtypes import numpy_dtype
from ptfile.editing.adapters.adapter import Adapter
from ptfile.editing.adapters.base import Base
from ptfile.editing.adapters.combining import Folded
from ptfile.editing.adapters.experts import Experts, Placed
from ptfile.editing.adapters.mismatch import Mismatches
from ptfile.editing.adapters.names import (
    beside,
    is_about_vocabulary,
    is_embedding,
    is_head,
    is_in_layer,
)
from ptfile.editing.adapters.orientation import Orientations
from ptfile.editing.adapters.settings import CONFIG
from ptfile.editing.adapters.untying import list_left_out
from ptfile.editing.draft import Draft
from ptfile.errors import CorruptError, UnsupportedError, UsageError
from ptfile.reports import Change
from ptfile.tensors.base import Tensor
from ptfile.tensors.comparing import same_bytes
from ptfile.text import counted, quoted
from ptfile.wording import option

_TAKEN, _LOGITS_BIAS = "taken from the adapter", "final_logits_bias"


class PeftFold:
    """One adapter on one base."""

    def __init__(self, adapter: Adapter, file: str, draft: Draft) -> None:
        self.adapter, self._draft = adapter, draft
        self.new_tensors: dict[str, Tensor] = {}  # of modules that the base does not have
        modules = adapter.updates if adapter.updates or adapter.parameters else adapter.tokens
        self.base = Base(draft, modules, adapter.parameters)
        self.unties_embedding = False
        self._mismatches = Mismatches(adapter, self.base, file, draft.context.file)
        self._shared: dict[str, Tensor] = {}  # by the first stored name, for all that is tied to it
        self._own: dict[str, Tensor] = {}  # for one name alone, which the base may leave out
        self._changes: dict[str, Change] = {}

    @cached_property
    def _parameters(self) -> list[Placed]:
        return list(Experts(self.adapter, self.base, self._mismatches).place_updates())

    def take_extras(self, tensors: Mapping[str, Tensor], *, may_be_new: bool) -> None:
        """Note the tensors that were trained whole, and saved beside the adapter."""
        for name, tensor in tensors.items():
            is_new = may_be_new and not self.base.tied(self.base.own_name(name))
            (self.new_tensors if is_new else self.adapter.originals)[name] = tensor

    def list_adapted(self) -> list[str]:
        """List the base's names that the adapter changes, with those that are tied to them."""
        base, adapter = self.base, self.adapter
        names = [*map(base.weight_of, [*adapter.updates, *adapter.tokens])]
        names += map(base.own_name, [*adapter.originals, *adapter.copies, *self.new_tensors])
        names += (placed.name for placed in self._parameters)
        return [each for name in names for each in base.tied(name) or [name]]

    def count_brought_rows(self) -> int:
        """Count the rows of the embedding that the adapter holds whole, or give 0 without one."""
        whole = self._select(self.adapter.originals | self.adapter.copies)
        tables = (t for n, t in whole.items() if is_embedding(n) or n in self.base.embeddings)
        return max(map(len, tables), default=0)

    def list_trained_tokens(self) -> set[int]:
        settings = self.adapter.settings
        return {n for module in self.adapter.tokens for n in settings.list_tokens(module) or ()}

    def fold(self) -> Folded:
        base, adapter = self.base, self.adapter
        self._mismatches.require_same_layers()
        self._take_originals()
        self._take_tokens()
        self._add_updates()
        copies = self._select(adapter.copies)
        self._require_new_head({n: t for n, t in copies.items() if n not in base.tensors})
        for name, tensor in (copies | self._select(self.new_tensors)).items():
            self._take(name, tensor, is_shared=False)
        tensors = dict(self._settle_ties())
        if not tensors:
            raise UsageError("the filters leave out every tensor that it changes")
        return Folded(tensors, {name: self._describe(name) for name in tensors})

    def _select(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Give the tensors that the filters pass, under the base's names."""
        renamed = {self.base.own_name(name): tensor for name, tensor in tensors.items()}
        return {
            name: tensor
            for name, tensor in renamed.items()
            if name in self.base.tensors
            or (name not in self.base.excluded and self._draft.filters.passes(name))
        }

    def _find_stored(self, name: str) -> str:
        """Find the first of the base's tensors that this name is, or is tied to."""
        if not (names := self.base.tied(name)):
            raise self._mismatches.absent([name])
        return names[0]

    def _get(self, name: str) -> Tensor:
        if name in self._own:
            return self._own[name]
        stored = self._find_stored(name)
        return self._shared.get(stored, self.base.tensors[stored])

    def _put(self, tensor: Tensor, change: Change, *, is_shared: bool) -> None:
        name = self._find_stored(change.name) if is_shared else change.name
        (self._shared if is_shared else self._own)[name], self._changes[name] = tensor, change

    def _describe(self, name: str) -> Change:
        if name in self._own:
            return self._changes[name]
        stored = self.base.tied(name)[0] if name in self.base.tensors else ""
        if stored in self._shared:
            return replace(self._changes[stored], name=name)
        return Change("tie", name, "written, as it is no longer tied")

    def _take_originals(self) -> None:
        """Take new values of the base's own tensors. Tied ones that differ were trained apart."""
        for name, tensor in self._select(self.adapter.originals).items():
            earlier = self._shared.get(self._find_stored(name))
            if earlier is None or not same_bytes(earlier, tensor):
                self._take(name, tensor, is_shared=earlier is None)

    def _take(self, name: str, tensor: Tensor, *, is_shared: bool) -> None:
        old = self.base.tensors.get(self._find_stored(name) if is_shared else name)
        if old is not None and old.shape != tensor.shape:
            if old.ndim != tensor.ndim or old.shape[1:] != tensor.shape[1:] or is_in_layer(name):
                problem = f"{quoted(name)} is {old!r} there, and {tensor!r} in it"
                raise self._mismatches.other_model(problem)
            self._follow_vocabulary(name, len(tensor))
        self._put(tensor, Change("replaced", name, _TAKEN), is_shared=is_shared)

    def _follow_vocabulary(self, name: str, size: int) -> None:
        if is_about_vocabulary(name) or name in self.base.like_embedding:
            for prefix, section in self.base.sections().items():
                if "vocab_size" in section:
                    self._draft.config_changes[f"{prefix}vocab_size"] = size
            if self.base.config.get("share_encoder_decoder_embeddings"):  # as Marian may
                self._draft.config_changes["decoder_vocab_size"] = size
            self._resize_logits_bias(size)

    def _resize_logits_bias(self, size: int) -> None:
        """Cut BART's buffer or fill it with zeros, as transformers did. PEFT does not save it."""
        import numpy as np

        old = self.base.tensors.get(_LOGITS_BIAS)
        if old is not None and old.ndim == 2 and old.shape[1] != size:
            zeros = np.zeros((len(old), max(size - old.shape[1], 0)), numpy_dtype(old.dtype))
            new = lazy.slice(lazy.concat([old, zeros], 1), (..., slice(size)))
            change = Change("replaced", _LOGITS_BIAS, "resized with the vocabulary")
            self._put(new, change, is_shared=False)

    def _take_tokens(self) -> None:
        """Put in the rows of `trainable_token_indices`, which PEFT gives to tied layers too."""
        base, settings = self.base, self.adapter.settings
        for module, rows in self.adapter.tokens.items():
            name, indices = base.weight_of(module), settings.list_tokens(module)
            if name in base.excluded:
                continue
            stored = self._find_stored(name)
            peers = [m for m in self.adapter.tokens if base.tied(base.weight_of(m))[:1] == [stored]]
            if indices is None and peers[1:]:  # a tied layer's repetition of the embedding's rows
                continue
            is_alike = all(settings.list_tokens(peer) in (indices, None) for peer in peers)
            is_shared = is_alike and (bool(peers[1:]) or not is_head(name))
            weight = _replace_rows(name, self._get(name), indices or [], rows)
            if len(weight) != len(base.tensors[stored]):
                self._follow_vocabulary(name, len(weight))
            change = Change("replaced", name, f"{counted(len(rows), 'row')} {_TAKEN}")
            self._put(weight, change, is_shared=is_shared)

    def _add_updates(self) -> None:
        base, orientations = self.base, Orientations(self.adapter, self.base)
        for module, update in self.adapter.updates.items():
            if (name := base.weight_of(module)) in base.excluded:
                continue
            is_transposed = orientations.is_transposed(name, self._get(name).shape, update)
            self._add(Placed(name, update, is_transposed))
            if update.bias is not None:
                self._add_bias(base.own_name(f"{module}.bias"), update.bias, update.scale)
        for placed in self._parameters:
            if placed.name not in base.excluded:
                self._add(placed)

    def _add_bias(self, name: str, bias: Tensor, scale: float) -> None:
        if name in self.base.excluded:
            return
        if not self.base.tied(name):
            problem = f"its lora_bias adds to {quoted(name)}, and that layer has no bias"
            raise UnsupportedError(problem, advice="load it with PEFT")
        total = lazy.weighted_sum([self._get(name), bias], [1, scale])
        self._put(total, Change("folded", name, f"scaled by {scale:.6g}"), is_shared=False)

    def _add(self, placed: Placed) -> None:
        name, update, is_transposed = placed
        weight, shape = self._get(name), update.shape
        if weight.dtype.kind in "qp":
            problem = f"{quoted(name)} is quantized in the base, as {weight.dtype}"
            raise UnsupportedError(problem, advice=f"pass {option('densify', True)}")
        stored_shape = (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape
        if weight.dtype.kind != "f" or weight.shape != stored_shape:
            problem = f"{quoted(name)} is {weight!r}, and its update {list(shape)}"
            raise self._mismatches.other_model(problem)
        total = update.apply(weight, is_transposed)
        total._name = name
        # In mlx-lm, a tied output layer is the embedding's own module.
        is_shared = self.adapter.settings.is_from_mlx
        self._put(total, Change("folded", name, update.describe()), is_shared=is_shared)

    def _require_new_head(self, new: Mapping[str, Tensor]) -> None:
        """Refuse the tensors that the base lacks, unless they are tied or part of a new head.

        The base may have such a tensor under an older name, which a loader might then prefer.
        """
        base = self.base
        heads = {name.partition(".")[0] for name, tensor in new.items() if tensor.ndim > 1}
        holds_output = not base.may_be_tied and base.like_embedding.keys() - base.embeddings
        has_halves = base.config.get("is_encoder_decoder") or not base.embeddings
        renamed = [
            name
            for name in new
            if is_in_layer(name)
            or name.partition(".")[0] not in heads
            or (is_head(name) and holds_output)
            or (is_embedding(name) and not has_halves)
        ]
        if renamed:
            raise self._mismatches.absent(renamed)

    def _settle_ties(self) -> Iterator[tuple[str, Tensor]]:
        """Give the tensors to write. Tied ones stay tied if the adapter leaves them all equal."""
        base, settings = self.base, self.adapter.settings
        groups: dict[str, list[str]] = {stored: [] for stored in self._shared}
        for name, tensor in self._own.items():
            if tied := base.tied(name) or base.tied_by_shape(name, tensor):
                groups.setdefault(tied[0], []).append(name)
            else:
                yield name, tensor
        for stored, changed in groups.items():
            names = list(dict.fromkeys([*base.tied(stored), *base.list_aliases(stored), *changed]))
            embedding = next((name for name in names if name in base.embeddings), None)
            if embedding and changed:
                names += list_left_out(
                    base, embedding, names, settings.task or settings.model_class
                )
            unchanged = self._shared.get(stored, base.tensors[stored])
            values = [self._own.get(name, unchanged) for name in names]
            if all(each is values[0] or same_bytes(each, values[0]) for each in values):
                yield from dict.fromkeys(base.tied(stored), values[0]).items()
                continue
            yield from zip(names, values, strict=True)
            if embedding:
                self.unties_embedding = True
                # Once nothing is tied, a head no longer gets the bias that the base has elsewhere.
                biases = (beside(name, "bias") for name in names)
                yield from (
                    (n, self._get(n)) for n in biases if n not in base.tensors and base.tied(n)
                )


def _replace_rows(name: str, weight: Tensor, indices: Sequence[int], rows: Tensor) -> Tensor:
    """Put rows into a matrix at the given indices, which may go on from its end."""
    if rows.shape != (len(indices), *weight.shape[1:]) or len({*indices}) != len(indices):
        raise CorruptError(
            f"its trained tokens are {rows!r}, which fits neither {quoted(name)} nor the "
            f"trainable_token_indices of its {CONFIG}"
        )
    added = sorted(index for index in indices if index >= len(weight))
    if added != list(range(len(weight), len(weight) + len(added))):
        raise UsageError(
            f"it trains token {added[-1]:,}, and holds nothing for some others beyond the "
            f"{len(weight):,} rows of {quoted(name)}",
            advice="save it again with save_embedding_layers=True",
        )
    old, new = (lazy.weighted_sum([tensor], [1]) for tensor in (weight, rows))  # in one dtype
    parts, end = [], 0
    in_order = sorted((index, place) for place, index in enumerate(indices))
    # A run of tokens that are neighbours in both the matrix and the adapter is one slice.
    for _, pairs in groupby(enumerate(in_order), lambda p: (p[1][0] - p[0], p[1][1] - p[0])):
        run = [pair for _, pair in pairs]
        index, place = run[0]
        parts += [
            lazy.slice(old, slice(end, index)),
            lazy.slice(new, slice(place, place + len(run))),
        ]
        end = index + len(run)
    return lazy.concat(part for part in (*parts, lazy.slice(old, slice(end, None))) if part.size)
