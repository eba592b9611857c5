"""Refuses a fold that changes nothing, or whose update the output's dtype mostly rounds away.

The rounding is judged from a sample, so that the model is still read only once.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import starmap
from typing import NamedTuple

from ptfile import lazy
from ptfile.dtypes import FLOAT64, DType
from ptfile.editing.draft import Draft, Entry
from ptfile.errors import UsageError
from ptfile.losses import Loss
from ptfile.sources.reader import Reader
from ptfile.tensors.base import Array, Box, Tensor
from ptfile.tensors.comparing import same_bytes
from ptfile.wording import option

SAMPLED_TENSORS, SAMPLED_VALUES = 32, 1 << 13  # the second is for each tensor
MOST_LOST = 0.5  # the norm of the rounding error, as a share of the update's norm


class Addition(NamedTuple):
    """A tensor that an update was added to."""

    entry: Entry
    before: Tensor
    after: Tensor  # not yet rounded


def note_change(draft: Draft, pairs: Iterable[tuple[Tensor | None, Tensor]], file: str) -> None:
    """Note whether any new value differs from the old. The call fails if none does, in any part."""
    error = partial(
        UsageError,
        "folding it changes no value: its factors are zero, as they are before training, or its "
        "updates cancel out",
        advice="give an adapter that was saved after training",
        file=file,
    )
    draft.context.matches.note("lora", "", any(starmap(_differs, pairs)), error)


def _differs(old: Tensor | None, new: Tensor) -> bool:
    """Compare two tensors' values. It stops reading at the first that differs."""
    if old is None or old.shape != new.shape:
        return True
    box, reader = _choose_box(new), Reader(check=False)
    if (_read(old, box, reader) != _read(new, box, reader)).any():
        return True
    return not same_bytes(lazy.cast(old, FLOAT64), lazy.cast(new, FLOAT64))


def require_survival(draft: Draft, folded: Sequence[Addition]) -> None:
    """Refuse updates that rounding would mostly lose. The draft's dtypes must be final."""
    import numpy as np

    from ptfile.kernels.casts import cast

    kept, reader = set(draft.entries.values()), Reader(check=False)
    update, errors = 0.0, dict[DType, float]()
    for entry, before, after in random.Random(0).sample(folded, min(len(folded), SAMPLED_TENSORS)):
        dtype = entry.dtype if entry in kept else draft.cast_dtype or entry.dtype  # after a map
        box = _choose_box(after)
        exact, old = (_read(tensor, box, reader) for tensor in (after, before))
        rounded = cast(cast(exact, FLOAT64, dtype)[0], dtype, FLOAT64)[0]
        is_finite = np.isfinite(rounded) & np.isfinite(old)  # an overflow has its own refusal
        exact, old, rounded = exact[is_finite], old[is_finite], rounded[is_finite]
        weight = after.size / max(exact.size, 1)
        update += weight * np.square(exact - old).sum()
        errors[dtype] = errors.get(dtype, 0) + weight * np.square(rounded - exact).sum()
    if update and (lost := math.sqrt(sum(errors.values()) / update)) > MOST_LOST:
        problem = (
            f"{max(errors, key=errors.__getitem__)} is too coarse for the adapter's update: the "
            f"rounding error would be about {lost:.0%} of it"
        )
        advice = f"keep the update with {option('dtype', 'float32')}"
        draft.context.accepted.require(Loss("rounding", problem, advice))


def _choose_box(tensor: Tensor) -> Box:
    """Take neighbouring values from the middle, where no padding or special token lies."""
    spans, room = [], SAMPLED_VALUES
    for length in reversed(tensor.shape):
        taken = min(length, room)
        spans.append(range((length - taken) // 2, (length + taken) // 2))
        room //= max(taken, 1)
    return tuple(reversed(spans))


def _read(tensor: Tensor, box: Box, reader: Reader) -> Array:
    from ptfile.kernels.casts import cast

    return cast(tensor._read(box, reader), tensor.dtype, FLOAT64)[0]
