"""`torch.export` archives (.pt2): the state dict, with constants and sample inputs unnamed."""

from __future__ import annotations

from functools import partial
from typing import Any

from ptfile.dtypes import DTYPES
from ptfile.errors import UnsupportedError
from ptfile.formats.contract import Claim, Claims, Contents, ReaderContext, parent_of
from ptfile.formats.documents import malformed, parse_json
from ptfile.formats.torch.archive import TorchArchive
from ptfile.rebuild.values import Unnamed, free_name
from ptfile.sources.folders import Folder
from ptfile.tensors.base import (
    PARAMETER,
    Form,
    MetaTensor,
    Tensor,
    check_view,
    checked_index,
    checked_indexes,
    checked_shape,
    extent,
)
from ptfile.tensors.strided import StridedTensor
from ptfile.tensors.undecoded import UnknownDTypeTensor

_COMPILED, _COMPILED_CONFIG = "data/aotinductor/", "/weights_config.json"
# ScalarType in torch's _export/serde/schema.py.
SCALAR_TYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32",
    8: "float64", 9: "complex32", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16",
    28: "uint16", 29: "float8_e4m3fn", 30: "float8_e5m2", 31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}  # fmt: skip


def claims(folder: Folder, names: list[str], opening: ReaderContext) -> Claims:
    return [Claim(parent_of(name)) for name in names]


def read(folder: Folder, opening: ReaderContext) -> Contents:
    archive = TorchArchive(folder, opening)
    return archive.add_findings(_read_programs(archive))


def _read_programs(archive: TorchArchive) -> Contents:
    if archive.record("serialized_state_dict.pt"):  # the layout before archive_format
        parts = ("state_dict", "constants", "example_inputs")
        return _program(*(_embedded(archive, f"serialized_{part}.pt") for part in parts))
    models = [
        name.removeprefix("data/weights/").removesuffix(ending)
        for name in archive.names()
        for ending in ("_weights_config.json", ".pt")
        if name.startswith("data/weights/") and name.endswith(ending)
    ]
    members = {model: partial(_read_model, archive, model) for model in models}
    for name in archive.names():
        if name.startswith(_COMPILED) and name.endswith(_COMPILED_CONFIG):
            model = name.removeprefix(_COMPILED).removesuffix(_COMPILED_CONFIG)
            members.setdefault(model, partial(_read_compiled, archive, name))
    if not members:
        problem = "this .pt2 holds no exported weights; those of a compiled model lie in its code"
        raise UnsupportedError(problem, file=archive.file)
    return archive.opening.choose(members, archive.file)


def _read_compiled(archive: TorchArchive, config: str) -> Contents:
    """AOTInductor saves each storage by `torch.save`, and lists the weights as views of them."""
    record, tree = archive.require(config), dict[str, Tensor]()
    described = parse_json(record, archive.opening)
    with malformed("it does not describe the weights of a compiled model", record):
        for name, (file, sizes, steps, start) in described.items():
            whole = archive.embedded(archive.require(f"data/weights/{file}"))
            if not isinstance(whole, StridedTensor):
                problem = "this weight of a compiled model is not a dense tensor"
                raise UnsupportedError(problem, file=archive.file, tensor=name)
            shape, strides = checked_shape(sizes), checked_indexes(steps, "strides")
            offset = checked_index(start, "offset")
            check_view(shape, strides, offset, whole.storage.nbytes // whole.dtype.itemsize)
            tree[name] = whole._view(shape, strides, offset)
    if not tree:
        problem = "the weights of this compiled model lie in its code"
        raise UnsupportedError(problem, file=archive.file)
    return Contents("pt2", tree)


def _read_model(archive: TorchArchive, model: str) -> Contents:
    weights, constants = (_payloads(archive, model, kind) for kind in ("weights", "constants"))
    return _program(weights, constants, _embedded(archive, f"data/sample_inputs/{model}.pt"))


def _program(weights: Any, constants: Any, inputs: Any) -> Contents:
    tree = dict(weights) if isinstance(weights, dict) else {}
    if isinstance(constants, dict) and constants:
        tree[free_name("constants", tree)] = Unnamed(constants)
    if isinstance(inputs, tuple) and len(inputs) == 2:
        tree[free_name("sample_inputs", tree)] = Unnamed(args=inputs[0], kwargs=inputs[1])
    return Contents("pt2", tree)


def _embedded(archive: TorchArchive, name: str) -> Any:
    record = archive.record(name)
    return archive.embedded(record) if record and record.nbytes else None


def _payloads(archive: TorchArchive, model: str, kind: str) -> Any:
    record = archive.record(f"data/{kind}/{model}_{kind}_config.json")
    if record is None:
        return _embedded(archive, f"data/{kind}/{model}.pt")
    config, found = parse_json(record, archive.opening), {}
    with malformed("it does not describe the payloads of an exported model", record):
        for name, entry in config["config"].items():
            path = f"data/{kind}/{entry['path_name']}"
            if entry["use_pickle"] or not entry["tensor_meta"]:
                found[name] = archive.embedded(archive.require(path))
            else:
                found[name] = _raw_tensor(archive, path, entry)
    return found


def _raw_tensor(archive: TorchArchive, path: str, entry: dict[str, Any]) -> Tensor:
    meta = entry["tensor_meta"]
    shape = checked_shape([n["as_int"] for n in meta["sizes"]])
    if meta["dtype"] not in SCALAR_TYPES:
        return UnknownDTypeTensor(f"scalar type {int(meta['dtype'])}", shape, archive.record(path))
    dtype = DTYPES[SCALAR_TYPES[meta["dtype"]]]
    strides = checked_indexes([n["as_int"] for n in meta["strides"]], "strides")
    offset = checked_index(meta["storage_offset"]["as_int"], "offset")
    reach, stored = extent(shape, strides), archive.record(path)
    if reach and stored and not stored.nbytes:  # a fake or meta tensor is saved as no bytes
        return MetaTensor(dtype, shape, strides)
    needed = (offset + reach) * dtype.itemsize if reach else 0
    record = archive.storage(path, entry["path_name"], needed)
    index = meta["device"]["index"]
    device = f"{meta['device']['type']}{'' if index is None else f':{index}'}"
    view = (record, dtype, shape, strides, offset, archive.pending, device)
    tensor = StridedTensor(*view, meta["requires_grad"] is True, archive.opening.limits)
    if entry["is_param"]:
        tensor._form = Form(PARAMETER)
    return tensor
