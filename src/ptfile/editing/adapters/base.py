"""What the files tell of a base model: where an adapter's names lie, and what is tied to what."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from ptfile.editing.adapters.names import NamePairing, is_embedding, is_head, is_in_layer, is_shared
from ptfile.editing.draft import Draft
from ptfile.errors import UnsupportedError
from ptfile.tensors.base import Tensor
from ptfile.tensors.comparing import same_bytes
from ptfile.text import listing, quoted

TIE = "tie_word_embeddings"


class Base:
    """The base's tensors, and their names and ties. `modules` are those that the adapter changes.

    `holders` are those of which it changes parameters, such as a layer's experts.
    """

    def __init__(
        self, draft: Draft, modules: Collection[str], holders: Collection[str] = ()
    ) -> None:
        self.tensors, self.excluded = draft.tensors(), set(draft.excluded)
        source: Mapping[str, Tensor] = draft.context.source or {}
        self.unfiltered = {n: source[n] for n in draft.excluded if n in source} | self.tensors
        self.config, self._aliases = draft.context.config, draft.tie_notes
        self._by_identity: dict[object, list[str]] = {}
        for name, tensor in self.tensors.items():
            self._by_identity.setdefault(tensor._identity(), []).append(name)
        self._groups: dict[str, list[str]] = {}
        heads = [name for name in self.like_embedding if is_head(name)]
        heads += filter(is_head, draft.excluded)
        names = dict.fromkeys([*self.tensors, *draft.excluded])
        self.pairing = NamePairing(modules, holders, names, heads)
        self.own_name = self.pairing.own_name

    def weight_of(self, module: str) -> str:
        weight = self.own_name(f"{module}.weight")
        if weight in self.tensors:
            return weight
        fused = self.own_name(f"{module}.in_proj_weight")  # of torch's MultiheadAttention
        return fused if fused in self.tensors else weight

    def sections(self) -> dict[str, Mapping[str, Any]]:
        """The parts of the config that may describe the vocabulary, by their dotted prefix."""
        text = self.config.get("text_config")
        return {"": self.config, **({"text_config.": text} if isinstance(text, dict) else {})}

    def setting(self, key: str) -> object:
        return next((part[key] for part in self.sections().values() if key in part), None)

    @property
    def may_be_tied(self) -> bool:
        return self.setting(TIE) is not False

    def tied(self, name: str) -> list[str]:
        """The file's tensors that are this one to the model. It may itself have been left out."""
        if name not in self.tensors:
            name = self._stored_as(name)
        if name not in self.tensors:
            return []
        groups = map(self._group, self.embeddings if name in self.like_embedding else ())
        own = self._by_identity[self.tensors[name]._identity()]
        return next((group for group in groups if name in group), own)

    def list_aliases(self, stored: str) -> list[str]:
        """List the names that the file leaves out, and notes as tied to this tensor."""
        return [alias for alias, name in self._aliases.items() if name == stored]

    def tied_by_shape(self, name: str, tensor: Tensor) -> list[str]:
        """Find the embedding of a left-out output layer whose name is not a usual one."""
        if not self.may_be_tied or not self.is_output_layer(name):
            return []
        alike = (each for each in self.embeddings if self.tensors[each].shape == tensor.shape)
        return next(map(self.tied, alike), [])

    def is_output_layer(self, name: str) -> bool:
        """Of the tensors with the embedding's shape, tell the output layer from the embeddings."""
        return not (is_embedding(name) or name in self.embeddings or is_in_layer(name))

    def _stored_as(self, name: str) -> str:
        if name in self._aliases:  # which safetensors notes in its header
            return self._aliases[name]
        if name.endswith(".decoder.bias") and is_head(name.removesuffix("bias") + "weight"):
            return name.removesuffix("decoder.bias") + "bias"  # a head lends its decoder its own
        if not self.embeddings or not (is_embedding(name) or (is_head(name) and self.may_be_tied)):
            return name
        if not {*self.embeddings} <= {*self._group(self.embeddings[0])}:
            raise UnsupportedError(
                f"the base holds no {quoted(name)}, and its files do not tell to which of "
                f"{listing(self.embeddings)} that is tied; merge it with PEFT"
            )
        return self.embeddings[0]

    @cached_property
    def embeddings(self) -> list[str]:
        """Those of the input tokens: by their names, or as the one matrix with a row for each."""
        if named := list(filter(is_embedding, self.tensors)):
            # A layer for multi-token prediction has an embedding of its own.
            return [name for name in named if not is_in_layer(name)] or named
        sized = [
            name
            for name, tensor in self.tensors.items()
            if tensor.ndim == 2 and len(tensor) == self.setting("vocab_size")
            if not is_head(name) and not is_in_layer(name)
        ]
        return [] if sized[1:] else sized

    @cached_property
    def like_embedding(self) -> dict[str, None]:
        """The embeddings, and what else lies outside the layers with the shape of one."""
        shapes = {self.tensors[name].shape for name in self.embeddings}
        return dict.fromkeys(
            name
            for name, tensor in self.tensors.items()
            if tensor.shape in shapes and (name in self.embeddings or not is_in_layer(name))
        )

    def _group(self, embedding: str) -> list[str]:
        """An embedding, and each copy of it that transformers would tie to it."""
        if embedding not in self._groups:
            tensor = self.tensors[embedding]
            names = self._by_identity[tensor._identity()]
            others: Collection[str] = self.like_embedding if self.config else ()
            if not self.may_be_tied:  # an encoder and its decoder still share theirs
                others = self.embeddings if any(map(is_shared, self.embeddings)) else ()
            names = names + [
                name
                for name in others
                if name not in names and same_bytes(self.tensors[name], tensor)
            ]
            self._groups |= dict.fromkeys(names, names)
        return self._groups[embedding]
