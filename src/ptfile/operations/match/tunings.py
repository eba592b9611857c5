"""Sets aside the experts of a tuned model, since searching for each of thousands takes too long."""

from __future__ import annotations

from collections.abc import Iterator

from ptfile.operations.match.comparisons import measure_error
from ptfile.operations.match.derivations import Derivation, Tensors, is_plain
from ptfile.operations.match.name_similarity import mask_numbers
from ptfile.operations.match.verifier import Verifier
from ptfile.tensors.base import Tensor

FEWEST_ALIKE = 1000  # names that differ only in their numbers; fewer are searched one by one
SAMPLE = 8
NEAR = 0.5  # relative error; unrelated weights are 1.4 apart


def find_tuned(
    unmatched: list[str], sources: Tensors, targets: Tensors, threads: int | None
) -> Iterator[tuple[str, float]]:
    """Yield the targets that training has moved a little from their namesakes, with the error.

    That is taken to be so for thousands of like names, if no factor or quantizer explains any of a
    sample of them. The `unmatched` targets equal no source, not even after a cast.
    """
    kinds: dict[str, list[str]] = {}
    for name in unmatched:
        if name in sources and _are_comparable(sources[name], targets[name]):
            kinds.setdefault(mask_numbers(name), []).append(name)
    confirm = Verifier(sources, targets, threads).confirm

    def measure(name: str) -> float:
        return measure_error(sources[name], targets[name], threads)

    def is_tuned(name: str) -> bool:
        close = Derivation((name,), formulas=(None,), is_close=True)
        return measure(name) <= NEAR and not confirm(name, close)

    for names in kinds.values():
        if len(names) >= FEWEST_ALIKE and all(map(is_tuned, names[:: len(names) // SAMPLE])):
            yield from ((name, error) for name in names if (error := measure(name)) <= NEAR)


def _are_comparable(source: Tensor, target: Tensor) -> bool:
    are_weights = all(is_plain(each) and each.dtype.kind == "f" for each in (source, target))
    return are_weights and source.shape == target.shape
