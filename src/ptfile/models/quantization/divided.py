"""Finds the quantized layers of which one shard holds only a part."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from ptfile.dtypes import UINT8
from ptfile.errors import UnsupportedError
from ptfile.models.quantization.found import Layer, make_refused_layer
from ptfile.models.quantization.parts import IDLE_SCALES, PACKED_NAMES, group_parts, split_name
from ptfile.models.quantization.schemes import SIGNS
from ptfile.models.quantization.schemes.base import Scheme
from ptfile.tensors.base import Tensor, Unreadable
from ptfile.text import quoted


def find_divided_layers(
    tensors: Mapping[str, Tensor], elsewhere: Collection[str], scheme: Scheme | None, method: str
) -> Iterator[Layer]:
    """Refuse each layer that needs one of the names `elsewhere`, which other shards hold."""
    modules = {split_name(name)[0] for name in tensors} if elsewhere else ()
    # An index gives only names, so any of them may be codes.
    stand_in = Unreadable(UINT8, (1, 1), UnsupportedError("it lies in another shard"))
    absent = {n: stand_in for n in elsewhere if n not in tensors and split_name(n)[0] in modules}
    for parts in group_parts({**tensors, **absent}, SIGNS) if absent else ():
        has_sign = any(sign in parts for sign in (*SIGNS, *PACKED_NAMES))
        if not (has_sign or (scheme and scheme.has_sign(parts))):
            continue
        order = dict.fromkeys([parts.choose(*PACKED_NAMES, "weight"), *parts.stored])
        names = {part: parts.stored[part] for part in order if part in parts and part != "bias"}
        here = [name for name in names.values() if name not in absent]
        needed = [
            name for part, name in names.items() if name in absent and part not in IDLE_SCALES
        ]
        if here and needed:
            problem = (
                f"it is part of a quantized layer, and {quoted(needed[0])} is in another shard"
            )
            error = UnsupportedError(problem, advice="give the model's folder")
            yield make_refused_layer(here, tensors, method, error)
