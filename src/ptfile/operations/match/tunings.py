"""Sets aside the experts of a tuned model, since searching for each of thousands takes too long."""

from __future__ import annotations

from ptfile.operations.match.comparisons import measure_error
from ptfile.operations.match.derivations import Derivation, Explanation, Tensors, is_plain
from ptfile.operations.match.name_similarity import mask_numbers
from ptfile.operations.match.verifier import Verifier
from ptfile.tensors.base import Tensor

FEWEST_ALIKE = 1000  # names that differ only in their numbers; fewer are searched one by one
SAMPLE = 8
FARTHEST = 0.5  # relative error; unrelated weights are 1.4 apart


def find_tuned(sources: Tensors, targets: Tensors, threads: int | None) -> dict[str, Explanation]:
    """Find the targets that training has moved a little from their namesakes.

    That is taken to be so for thousands of like names, if no cast, factor or quantizer explains
    any of a sample of them.
    """
    kinds: dict[str, list[str]] = {}
    for name, target in targets.items() if len(targets) >= FEWEST_ALIKE else ():
        if name in sources and _are_comparable(sources[name], target):
            kinds.setdefault(mask_numbers(name), []).append(name)
    confirm, found = Verifier(sources, targets, threads).confirm, {}

    def measure(name: str) -> float:
        return measure_error(sources[name], targets[name], threads)

    def is_tuned(name: str) -> bool:
        close = Derivation((name,), formulas=(None,), is_close=True)
        return 0 < measure(name) <= FARTHEST and not confirm(name, close)

    for names in (names for names in kinds.values() if len(names) >= FEWEST_ALIKE):
        if all(map(is_tuned, names[:: len(names) // SAMPLE])):
            for name in names:
                if 0 < (error := measure(name)) <= FARTHEST:
                    found[name] = Explanation("unexplained", Derivation((name,), error=error))
    return found


def _are_comparable(source: Tensor, target: Tensor) -> bool:
    are_weights = all(is_plain(each) and each.dtype.kind == "f" for each in (source, target))
    return are_weights and source.shape == target.shape
