"""Finds the base's tensor for each layer of a single-file adapter, and folds the layer in.

kohya's names cannot be turned back into paths, so the base's are flattened and looked up. They may
have any steps in front, such as `model.diffusion_model.`, if all of a part's layers agree on them.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from math import prod

from ptfile.checkpoint import Checkpoint
from ptfile.editing.adapters.combining import Folded
from ptfile.editing.adapters.layer_names import DENOISER, flatten_path
from ptfile.editing.adapters.methods.update import Computed
from ptfile.editing.adapters.names import is_about_vocabulary, is_in_layer
from ptfile.editing.adapters.single_file import Layer, read_configs, read_layers
from ptfile.editing.draft import Draft
from ptfile.errors import UnsupportedError, UsageError
from ptfile.reports import Change
from ptfile.tensors.base import Shape
from ptfile.text import counted, listing, quoted
from ptfile.wording import option

MOST_STEPS_IN_FRONT = 8
_DENOISERS = ("unet", "transformer", "transformer_2")


class SingleFile:
    """Works out what a single-file adapter makes of one model, or of one part of a pipeline."""

    def __init__(self, adapter: Checkpoint, draft: Draft) -> None:
        self._draft, self._tensors = draft, draft.tensors()
        # By flattened path and "weight" or "bias", and then by the steps that stand in front.
        self._index: dict[tuple[str, str], dict[str, list[str]]] = {}
        for name in [*self._tensors, *draft.excluded]:
            self._add_to_index(name)
        by_part: dict[str, list[Layer]] = {}
        for layer in read_layers(adapter, read_configs(adapter.metadata), draft.context.accepted):
            if self._find_part(layer) == draft.context.part:
                by_part.setdefault(layer.name.part, []).append(layer)
        self._places: dict[str, Layer] = {}
        for layers in by_part.values():
            self._place(layers)

    def list_adapted(self) -> list[str]:
        return list(self._places)

    def fold(self) -> Folded:
        places = {name: layer for name, layer in self._places.items() if name in self._tensors}
        if self._places and not places and not self._draft.context.has_parts:
            raise UsageError("the filters leave out every tensor that it changes")
        tensors, changes = {}, {}
        for name, layer in places.items():
            self._require_foldable(name)
            tensors[name] = layer.update.apply(self._tensors[name], layer.update.is_embedding)
            tensors[name]._name = name
            changes[name] = Change("folded", name, layer.update.describe())
        return Folded(tensors, changes)

    def _add_to_index(self, name: str) -> None:
        target = "bias" if name.endswith(".bias") else "weight"
        steps = name.removesuffix(f".{target}").split(".", MOST_STEPS_IN_FRONT)
        for count in range(len(steps)):
            if count and steps[count - 1] == "text_model":  # flattening has dropped it already
                continue
            front, path = ".".join(steps[:count]), flatten_path(".".join(steps[count:]))
            self._index.setdefault((path, target), {}).setdefault(front, []).append(name)

    def _find_part(self, layer: Layer) -> str:
        """Choose the subfolder of a pipeline that a layer is for."""
        model = self._draft.context.model
        if not (model and model.parts) or "" in model.parts.weights:
            return ""
        parts, name = list(model.parts.weights), layer.name
        wanted = _DENOISERS if name.part == DENOISER else [name.part]
        if (own := name.prefix.removesuffix(".")) in parts:
            return own
        if len(found := [part for part in wanted if part in parts]) == 1:
            return found[0]
        raise UsageError(
            f"its {quoted(layer.key)} is for the {name.part}, and of the pipeline's parts "
            f"({listing(parts, 10)}) {'several are' if found else 'none is'} that",
            advice="give the part's own folder as the source",
        )

    def _look_up(self, layer: Layer) -> dict[str, list[str]]:
        found = self._index.get((flatten_path(layer.name.path), layer.method.target), {})
        if layer.name.part != DENOISER:  # which may lie in a list, as in conditioner.embedders.0
            return found
        return {front: names for front, names in found.items() if not is_in_layer(front)}

    def _place(self, layers: Sequence[Layer]) -> None:
        """Place all the layers of one part behind the same steps."""
        found = [self._look_up(layer) for layer in layers]
        scores: dict[str, float] = {}
        for layer, fronts in zip(layers, found, strict=True):
            for front, names in fronts.items():  # shapes tell two text encoders apart
                scores[front] = scores.get(front, 0) + 1 + self._fits(layer, names[0])
        most = max(scores.values(), default=0)
        best = [front for front, score in scores.items() if score == most] or [""]
        if best[1:] and "" not in best:
            raise UsageError(
                f"it fits the base at {listing(best)}", advice=f"choose one with {option('key')}"
            )
        front = min(best)
        pairs = list(zip(layers, found, strict=True))
        fits_any = any(front in own and self._fits(each, own[front][0]) for each, own in pairs)
        if not fits_any and layers[0].name.part != DENOISER:  # any like names are another encoder's
            raise self._explain_absent_encoder(layers)
        if absent := [each for each, own in pairs if front not in own]:
            raise self._explain_absence(absent, len(layers))
        for layer, fronts in pairs:
            self._take(layer, fronts[front])

    def _take(self, layer: Layer, names: list[str]) -> None:
        ending = f".{layer.name.path}.{layer.method.target}"
        name, *others = [each for each in names if f".{each}".endswith(ending)] or names
        if others:
            raise UsageError(f"its {quoted(layer.key)} may be any of the base's {listing(names)}")
        if not self._fits(layer, name):
            norms = f", with {norms.size:,} norms" if (norms := layer.update.magnitude) else ""
            raise UsageError(
                f"it is for another model than {self._draft.context.file}: {quoted(name)} is "
                f"{self._tensors[name]!r}, and the update {quoted(layer.spelled)} is "
                f"{list(layer.update.shape)}{norms}"
            )
        if (other := self._places.setdefault(name, layer)) is not layer:
            raise UsageError(
                f"the base has only {quoted(name)} for its {listing([other.key, layer.key])}",
                advice="give the whole pipeline as the source",
            )
        if layer.update.bias is not None:
            bias = name.removesuffix("weight") + "bias"
            if bias not in self._tensors and bias not in self._draft.excluded:
                raise UsageError(f"it changes {quoted(bias)}, which the base does not have")
            update = Computed(layer.update.bias, "lora_bias", scale=layer.update.scale)
            self._take(layer._replace(update=update), [bias])

    def _fits(self, layer: Layer, name: str) -> bool:
        if name not in self._tensors:  # the filters have left it out
            return True
        update, shape = layer.update, self._tensors[name].shape
        shape = shape[::-1] if update.is_embedding else shape
        axis = update.magnitude_axis
        if update.magnitude is not None and shape[axis : axis + 1] != (update.magnitude.size,):
            return False
        return update.shape == shape or is_same_layer(update.shape, shape)

    def _require_foldable(self, name: str) -> None:
        weight, config = self._tensors[name], self._draft.context.config
        if weight.dtype.kind != "f":
            problem = f"{quoted(name)} is quantized in the base, as {weight.dtype}"
            raise UnsupportedError(problem, advice=f"pass {option('densify', True)}")
        is_tied = "model_type" in config and config.get("tie_word_embeddings") is not False
        if is_tied and is_about_vocabulary(name):
            raise UnsupportedError(
                f"it changes {quoted(name)}, which may be tied to another layer, and a single file "
                "does not tell whether that was to change too",
                advice="save the adapter with PEFT's save_pretrained",
            )

    def _describe_absence(self, absent: Sequence[Layer], count: int) -> str:
        file, keys = self._draft.context.file, listing([layer.key for layer in absent])
        return f"{len(absent):,} of its {counted(count, 'update')} fit nothing in {file}: {keys}"

    def _explain_absent_encoder(self, layers: Sequence[Layer]) -> UsageError:
        name = layers[0].name
        return UsageError(
            f"{self._describe_absence(layers, len(layers))}. They are for a {name.part} that the "
            "base lacks, or holds under a different naming, such as OpenCLIP's",
            advice="give the folder of the whole pipeline that it was trained on; or, to do without "
            f"them, first convert the adapter with {option('exclude', name.prefix + '*')}",
        )

    def _explain_absence(self, absent: Sequence[Layer], count: int) -> UsageError:
        problem = self._describe_absence(absent, count)
        kinds = {_blank_numbers(path) for path, _ in self._index}
        if all(_blank_numbers(flatten_path(layer.name.path)) in kinds for layer in absent):
            return UsageError(f"{problem}. It is for another model, whose layers are other ones")
        matrices = [own for own, tensor in self._tensors.items() if tensor.ndim == 2]
        example = next(filter(is_in_layer, matrices), next(iter(self._tensors), ""))
        return UsageError(
            f"{problem}. The adapter and the base follow different namings, as diffusers and an "
            "original checkpoint do, or are of different models: the base has names such as "
            f"{quoted(example)}",
            advice="give the whole model in the layout that the adapter was trained on, or fold it "
            "with diffusers' load_lora_weights and fuse_lora, which translate names",
        )


def is_same_layer(one: Shape, other: Shape) -> bool:
    """Whether one shape is the other as a matrix, with a convolution's kernel among its columns."""
    small, large = sorted((one, other), key=len)
    return len(large) >= 2 and small == (large[0], prod(large[1:]))


def _blank_numbers(path: str) -> str:
    return re.sub(r"(?<![^_])[0-9]+(?![^_])", "0", path)
