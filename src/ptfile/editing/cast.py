"""`dtype` and `keep_dtype`: chooses the type that each floating tensor is written in."""

from __future__ import annotations

import re
from collections.abc import Container
from functools import cache, partial

from ptfile.dtypes import ALIASES, TORCH_DTYPES, DType, needs_ml_dtypes
from ptfile.editing.draft import Draft, Entry
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.editing.roles import IN_PACKED_PARAMETER, IN_SUBCLASS
from ptfile.errors import UsageError
from ptfile.models.float32 import compile_float32_names
from ptfile.pickling.opaque import Opaque
from ptfile.tensors.base import NUMPY
from ptfile.text import quoted
from ptfile.trees.graph import Graph
from ptfile.trees.patterns import Patterns
from ptfile.trees.quantizers import OPTIMIZER_SCHEME
from ptfile.wording import option

_EXPONENT_BITS = {"float64": 11, "float32": 8, "bfloat16": 8, "float16": 5}


def prepare(options: Options) -> Edit:
    if options["dtype"] is None:
        raise UsageError(f"{option('keep_dtype')} names what {option('dtype')} spares; give both")
    globs = list(Patterns("keep_dtype", options["keep_dtype"]))
    return partial(_cast, _parse_dtype(options["dtype"]), globs)


def _parse_dtype(wanted: object) -> DType:
    name = str(getattr(wanted, "__name__", wanted)).removeprefix("torch.").removeprefix("mlx.core.")
    if name == "float":  # torch's word for float32, and Python's type for float64
        name = "float64" if wanted is float else "float32"
    dtype = TORCH_DTYPES.get(ALIASES.get(name.lower(), name.lower()))
    if re.fullmatch(r"(?i)(fp|f|float)8[-_]?(e4m3|e5m2)?|e4m3|e5m2", name) and dtype is None:
        meant = "float8_e5m2" if name.lower().endswith("e5m2") else "float8_e4m3fn"
        raise UsageError(
            f"{option('dtype')} {quoted(name)} is not the full name of a floating type of 8 bits",
            advice=f"write {option('dtype', meant)} (weights mostly have float8_e4m3fn, and "
            "gradients float8_e5m2); that is a plain cast, which adds no scales",
        )
    if dtype is None or dtype.kind != "f":
        choices = ", ".join(known.name for known in TORCH_DTYPES.values() if known.kind == "f")
        is_quantized = re.match(r"(?i)u?int[248]$|i?q\d|[nf][fp]4|[48].?bit", name)
        raise UsageError(
            f"{option('dtype')} must be a floating type ({choices}), not {quoted(name)}",
            advice="to quantize, use a tool such as llama-quantize" if is_quantized else "",
        )
    return dtype


def _cast(dtype: DType, globs: list[str], draft: Draft) -> None:
    context, draft.cast_dtype = draft.context, dtype
    kept = Patterns("keep_dtype", map(context.localize, globs), subtrees=True)
    # By leaf, since one object has one dtype under all of its names.
    named = filter(kept.match, draft.entries) if kept else ()
    asked = {id(draft.entries[name].leaf) for name in named}
    context.note_matches(globs, kept, draft.entries)
    arrays = _find_kept_arrays(draft, dtype)
    float32 = _find_float32_tensors(draft, dtype)
    describe = cache(lambda old: f"{old} became {dtype}")  # one text for all such tensors
    for name, entry in draft.all_entries():
        if entry.dtype.kind != "f" or entry.dtype is dtype:
            continue
        if exemption := _find_exemption(entry, dtype, asked, arrays, float32):
            draft.report("spared", name, f"stays {entry.dtype}: {exemption[1]}", exemption[0])
            continue
        if entry.leaf.layout == "jagged" and context.objects == "load":
            # It is not going to be written back as the call that it was read from.
            entry.leaf._form = entry.leaf._form._replace(original=None)
        if name:
            draft.report("cast", name, describe(entry.dtype.name), "dtype")
        entry.dtype = dtype


def _find_exemption(
    entry: Entry,
    dtype: DType,
    asked: Container[int],
    arrays: Container[int],
    float32: Container[int],
) -> tuple[str, str] | None:
    """Say why a tensor must keep its dtype, as a code and in words."""
    if id(entry.leaf) in asked:
        return "asked", f"{option('keep_dtype')} names it"
    if entry.role == IN_SUBCLASS:
        return "quantizer", "it lies inside a tensor subclass, which has a dtype of its own"
    if entry.role == IN_PACKED_PARAMETER:
        return "quantizer", "it is part of a packed parameter"
    if entry.role.kind == "quantizer":
        scheme = entry.role.owner
        hint = "" if scheme == OPTIMIZER_SCHEME else f"; see {option('densify', True)}"
        return "quantizer", f"it is part of the encoding of {scheme}{hint}"
    if id(entry.leaf) in arrays:
        return "numpy", "it is a NumPy array, which its program reads as it is"
    if entry.role.kind == "counter":  # which would stop counting: 256 + 1 is 256 in bfloat16
        return "optimizer", "it is an optimizer's step count or setting"
    if entry.role.kind == "optimizer" and not _has_range_of(dtype, entry.dtype):
        return "optimizer", f"it is an optimizer's state, and {dtype} has a smaller range"
    if id(entry.leaf) in float32:
        return "float32", "it must not be rounded, since transformers loads it as float32"
    return None


def _has_range_of(new: DType, old: DType) -> bool:
    """Whether a new type reaches as far as an old one. No float8 type is trusted to."""
    return _EXPONENT_BITS.get(new.name, 0) >= _EXPONENT_BITS.get(old.name, 1)


def _find_float32_tensors(draft: Draft, dtype: DType) -> set[int]:
    """Find the tensors that a model needs in float32, and that the new type would round."""
    if dtype.itemsize >= 4:
        return set()
    config = draft.context.target_config or draft.context.config
    pattern = compile_float32_names([*draft.entries, *draft.excluded], config)
    return {
        id(entry.leaf)
        for name, entry in draft.entries.items()
        if entry.dtype.itemsize >= dtype.itemsize
        and (
            pattern.search(name)
            or (entry.source_name != name and pattern.search(entry.source_name))
        )
    }


def _find_kept_arrays(draft: Draft, dtype: DType) -> set[int]:
    """Find the NumPy arrays that lie in kept objects, or all of them if NumPy lacks the new type."""
    if draft.context.objects != "keep":
        return set()
    graph = Graph(draft.tree, draft.context.limits)
    if not needs_ml_dtypes(dtype):
        objects = [value for value in graph.values.values() if isinstance(value, Opaque)]
        graph = Graph(objects, draft.context.limits)
    return {number for number, tensor in graph.tensors.items() if tensor._form.role == NUMPY}
