"""Refuses a base that the adapter does not fit, with what the files tell of the cause."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence

from ptfile.editing.adapters.adapter import Adapter
from ptfile.editing.adapters.base import Base
from ptfile.editing.adapters.names import list_path, without_numbers
from ptfile.errors import UsageError
from ptfile.models.layer_counts import LAYER_NUMBER
from ptfile.text import listing, quoted, suggestion
from ptfile.wording import either


class Mismatches:
    def __init__(self, adapter: Adapter, base: Base, adapter_file: str, base_file: str) -> None:
        self._adapter, self._base = adapter, base
        self._adapter_file, self._base_file = adapter_file, base_file

    def other_model(self, problem: str) -> UsageError:
        return UsageError(f"it is for another model than {self._base_file}: {problem}")

    def absent(self, names: Sequence[str]) -> UsageError:
        base, problem = self._base, f"the base has no {listing(names)}"
        if without_numbers(names[0]) in map(without_numbers, base.tensors):
            return self.other_model(problem)
        cause = "its names are not the file's, as when transformers renames tensors on loading"
        classes = base.config.get("architectures")
        if not (isinstance(classes, list) and self._adapter.settings.model_class in classes):
            cause = f"it is for another model than {self._base_file}, or {cause}"
        ending = "." + names[0].rpartition(".")[2]
        nearest = suggestion(names[0], (name for name in base.tensors if name.endswith(ending)))
        source, adapter = self._base_file, self._adapter_file
        steps = either(
            python=f"convert({source!r}, 'renamed/', rename=['OLD=NEW']), and then "
            f"convert('renamed', 'out/', lora={adapter!r})",
            command=f"`ptfile convert {shlex.quote(source)} renamed/ --rename 'OLD=NEW'`, and then "
            f"`ptfile convert renamed out/ --lora {shlex.quote(adapter)}`",
        )
        return UsageError(
            f"{cause}: {problem}{nearest}. To give the base the adapter's names and fold it: {steps}. "
            "transformers' save_pretrained('renamed', save_original_format=False) also does the first"
        )

    def require_same_layers(self) -> None:
        """An adapter for a shallower model of the same width would fit without a complaint."""
        base, adapter = self._base, self._adapter
        weights = {module: base.weight_of(module) for module in adapter.updates}
        if absent := [n for n in weights.values() if n not in base.excluded and not base.tied(n)]:
            raise self.absent(absent)
        pairs = {f"{module}.weight": name for module, name in weights.items()}
        pairs |= {name: base.own_name(name) for name in (*adapter.originals, *adapter.copies)}
        self._require_one_to_one(pairs.items())
        lists = [
            (list_path(name), list_path(own)) for name, own in pairs.items() if list_path(name)
        ]
        self._require_one_to_one(lists)
        paths, kinds = {own: path for path, own in lists}, set(map(without_numbers, weights))
        modules = (
            paths[path] + name.removeprefix(path).removesuffix(".weight")
            for name, tensor in base.tensors.items()
            if (path := list_path(name)) in paths and name.endswith(".weight") and tensor.ndim > 1
        )
        missed = [
            module
            for module in modules
            if module not in weights and without_numbers(module) in kinds
            if adapter.settings.surely_targets(module) and not self._is_for_prediction(module)
        ]
        if missed:
            raise self.other_model(f"it targets {listing(missed)}, and holds nothing for them")

    def _is_for_prediction(self, module: str) -> bool:
        """Tell a layer for multi-token prediction, which lies past those that transformers loads."""
        count, number = self._base.setting("num_hidden_layers"), LAYER_NUMBER.search(module)
        return isinstance(count, int) and number is not None and int(number[0]) >= count

    def _require_one_to_one(self, pairs: Iterable[tuple[str, str]]) -> None:
        forth: dict[str, str] = {}
        back: dict[str, str] = {}
        for name, own in pairs:
            if back.setdefault(own, name) != name:
                both = listing([back[own], name])
                raise self.other_model(f"the base has only {quoted(own)} for its {both}")
            if forth.setdefault(name, own) != own:
                both = listing([forth[name], own])
                raise self.other_model(f"its {quoted(name)} fits partly each of {both}")
