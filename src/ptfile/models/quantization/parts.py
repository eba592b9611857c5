"""Sorts a model's tensors into the parts of each weight that may be quantized.

A part is called as it would be beside `weight`, whatever the weight's own name. So the stacked
`experts.up_proj` and `experts.up_proj_scale_inv` are the parts `weight` and `weight_scale_inv`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ptfile.dtypes import DTYPES, DType
from ptfile.errors import CorruptError, UnsupportedError
from ptfile.tensors.base import Tensor
from ptfile.text import quoted, shorten

FP8 = frozenset(d for d in DTYPES.values() if d.name.startswith(("float8_e4", "float8_e5")))
CODE_TYPES = FP8 | {
    d for d in DTYPES.values() if d.kind == "p" or (d.kind in "iu" and d.itemsize <= 4)
}
# The names under which quantizers keep a layer's codes. Only they use those of the first group.
PACKED_NAMES = ("qweight", "weight_packed", "_weight_qdata", "q_weight", "W_q")
CODE_NAMES = (*PACKED_NAMES, "weight", "weight_blocks", "weight_quantized")
ACTIVATION_SCALES = frozenset(
    {"input_scale", "input_global_scale", "input_zero_point", "output_scale", "output_zero_point"}
    | {"scale_input", "activation_scale", "qscale_act", "input_scale_ub"}
    | {"_weight_act_quant_scale", "_weight_act_quant_zero_point"}
)
CACHE_SCALES = frozenset(
    f"{of}_{what}" for of in ("q", "k", "v", "kv", "prob") for what in ("scale", "zero_point")
)
IDLE_SCALES = ACTIVATION_SCALES | CACHE_SCALES  # which no weight depends on
LONGEST_NOTE = 1 << 16  # elements of a tensor that holds settings
MOST_SUFFIX_WORDS = 6  # as in `.quant_state.bitsandbytes__nf4`
# The ends of names that have a dot, and still are one part.
_DOTTED_PART = re.compile(
    r"(?<![^.])([^.]+\.((nested_)?(absmax|quant_map)|quant_state\.[^.]+)"
    r"|weight\.[^.]+|\w+_quantizer\.[^.]+)$"
)
_WEIGHT_LIKE = re.compile(r"(proj|weight|^w\d+)$")
_STACKED_CODES = re.compile(r"^_(.+)_qdata$|^(.+)_(?:blocks|packed|quantized)$", re.DOTALL)


class Parts:
    """The tensors that belong to one weight. It notes which of them a scheme has taken."""

    def __init__(self, prefix: str, weight: str, tensors: Mapping[str, Tensor]) -> None:
        self.module, self.name = prefix.removesuffix("."), prefix + weight
        self.stored: dict[str, str] = {}  # each part's name in the file
        self.taken: dict[str, None] = {}
        self._tensors = tensors

    def __contains__(self, part: str) -> bool:
        return part in self.stored

    def __getitem__(self, part: str) -> Tensor:
        return self._tensors[self.stored[part]]

    def find_codes(self) -> str | None:
        """Name the part that has the name and the type of codes."""
        return next((n for n in CODE_NAMES if n in self and self[n].dtype in CODE_TYPES), None)

    def choose(self, *spellings: str) -> str:
        """Pick the spelling of a part that is there, or else the first."""
        return next(filter(self.__contains__, spellings), spellings[0])

    def take(self, part: str, types: Collection[DType | str] = ()) -> Tensor:
        """Take a part that must be there, and must have one of `types` if any are given."""
        if part not in self:
            advice = "check that the config is this model's, and that no shard is left out"
            raise CorruptError(f"its {part} is missing", advice=advice)
        tensor = self[part]
        if types and tensor.dtype not in types:
            wanted = " or ".join(sorted(map(str, types)))
            raise CorruptError(f"its {part} is {tensor.dtype}, and its scheme stores {wanted}")
        if tensor.layout != "strided":
            raise UnsupportedError(f"its {part} has the layout {tensor.layout}")
        tensor._check_size(tensor.size)
        self.taken[part] = None
        return tensor

    def take_optional(self, part: str) -> Tensor | None:
        return self.take(part) if part in self else None

    def read_numbers(self, part: str, types: Collection[str] = ()) -> list[Any]:
        """Read a small part, such as a shape."""
        tensor = self.take(part, types)
        if tensor.size > LONGEST_NOTE:
            raise CorruptError(f"its {part} has {tensor.size:,} elements, too many for settings")
        return list(tensor.numpy().reshape(-1).tolist())

    def read_json(self, part: str) -> dict[str, Any]:
        return parse_object(bytes(self.read_numbers(part, ["uint8"])), f"its {part}")

    def refuse_unknown(self, idle: Collection[str]) -> None:
        """Refuse a part that nothing took, since it may change what the codes mean."""
        for part, name in self.stored.items():
            if part != "bias" and part not in self.taken and name not in idle:
                problem = f"{quoted(name)} lies beside it, and ptfile does not know what that does"
                raise UnsupportedError(problem)


def parse_object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CorruptError(f"{what} is not valid JSON: {shorten(str(error))}") from None
    if not isinstance(found, dict):
        raise CorruptError(f"{what} is no JSON object")
    return found


def group_parts(tensors: Mapping[str, Tensor], signs: Collection[str]) -> Iterator[Parts]:
    """Give the parts of each weight whose module has a tensor of a code's type, or one of `signs`."""
    ends = tuple(signs)
    modules: dict[str, dict[str, str]] = {
        split_name(name)[0]: {}
        for name, tensor in tensors.items()
        if tensor.dtype in CODE_TYPES or name.endswith(ends)
    }
    last_steps = {prefix[:-1].rpartition(".")[2] for prefix in modules}
    for name in tensors if modules else ():
        steps = name.rsplit(".", 4)
        if last_steps.isdisjoint(steps) and not ("" in last_steps and len(steps) < 4):
            continue  # quickly, since a dense model may have a few tensors of such types
        prefix, leaf = split_name(name)
        if prefix in modules:
            modules[prefix][leaf] = name
            continue
        # A module below a layer, such as a rotation, is a part of it. An adapter is not.
        above = prefix[: prefix.rfind(".", 0, -1) + 1]
        if above and above in modules and not name.startswith("lora_", len(above)):
            modules[above][name[len(above) :]] = name
    for prefix, leaves in modules.items():
        yield from _group_module(prefix, leaves, tensors, signs)


def split_name(name: str) -> tuple[str, str]:
    """Split a name into its module, with the dot, and its part."""
    tail = max(len(name) - 100, 0)
    dotted = _DOTTED_PART.search(name, tail)
    start = dotted.start() if dotted else name.rfind(".") + 1
    return name[:start], name[start:]


def _group_module(
    prefix: str, leaves: dict[str, str], tensors: Mapping[str, Tensor], signs: Collection[str]
) -> Iterator[Parts]:
    """A layer owns all its tensors. In any other module, a weight owns those named after it."""
    rest = Parts(prefix, "weight", tensors)
    weights: dict[str, Parts] = {}
    if not any(name in leaves for name in (*PACKED_NAMES, "weight")):
        for leaf, name in leaves.items():
            if "." not in leaf and (
                weight := _find_stacked_weight(leaf, tensors[name], leaves, signs)
            ):
                weights[weight] = Parts(prefix, weight, tensors)
    for leaf, name in leaves.items():
        weight, part = _find_owner(leaf, weights)
        weights.get(weight, rest).stored[part] = name
    for weight, parts in list(weights.items()):
        is_lone = list(parts.stored) == ["weight"] and parts["weight"].dtype not in FP8
        if is_lone and not _WEIGHT_LIKE.search(weight):  # a mask, or some indexes
            rest.stored[weight] = weights.pop(weight).stored["weight"]
    yield from weights.values()
    if rest.stored:
        yield rest


def _find_stacked_weight(
    leaf: str, tensor: Tensor, leaves: Collection[str], signs: Collection[str]
) -> str:
    """Find the weight that a tensor shows to be there, in a module that has no `weight`.

    Stacked experts are such a module. Both the codes `up_proj_blocks` and the scales
    `up_proj_scale_inv` show `up_proj`. For a tensor that is neither, the answer is empty.
    """
    for sign in (sign for sign in signs if sign.startswith("weight_")):
        if leaf.endswith(suffix := sign.removeprefix("weight")):
            weight = leaf.removesuffix(suffix)
            if weight in leaves:
                return weight
            if suffix != "_scale":  # which also ends a model's own names, such as `logit_scale`
                return weight.removesuffix("_weight")
    is_codes = tensor.dtype in CODE_TYPES and tensor.ndim > 1 and "scale" not in leaf
    has_absmax = f"{leaf}.absmax" in leaves  # bitsandbytes may type its codes as floats
    if leaf.endswith("_zero_point") or not (is_codes or has_absmax):
        return ""
    return _STACKED_CODES.sub(r"\1\2", leaf)


def _find_owner(leaf: str, weights: Collection[str]) -> tuple[str, str]:
    """Find the weight that a tensor is named after, and what it would be called beside `weight`."""
    end = len(leaf)
    for _ in range(MOST_SUFFIX_WORDS + 1 if weights else 0):
        head, suffix = leaf[:end], leaf[end:]
        if head in weights:
            is_whole = suffix[1:] in ("bias", *ACTIVATION_SCALES) or suffix.startswith("_weight_")
            return head, suffix[1:] if is_whole else "weight" + suffix
        if head.startswith("_") and head[1:] in weights:
            return head[1:], "_weight" + suffix
        end = max(head.rfind("_"), head.rfind("."), 0)
    return "", leaf
