"""TorchScript archives. Their code is searched as text for what each module declares."""

from __future__ import annotations

import codecs
import re
from typing import Any

from ptfile.dtypes import DTYPES
from ptfile.errors import CorruptError
from ptfile.formats.contract import Claim, Claims, Contents, ReaderContext, parent_of
from ptfile.formats.documents import malformed, parse_json
from ptfile.formats.torch.archive import ArchiveDialect, TorchArchive, is_root
from ptfile.pickling.machine import Machine
from ptfile.pickling.opaque import Opaque
from ptfile.rebuild.values import Unnamed, free_name
from ptfile.sources.folders import Folder
from ptfile.tensors.base import Tensor, check_view, checked_index, checked_indexes, checked_shape
from ptfile.tensors.strided import StridedTensor
from ptfile.text import quoted

MARK_COST = 100  # of a class or a quote in the code
_CLASS = re.compile(r"^class (\w+)(?:\((\w+)\))?:", re.MULTILINE)
_STRING = re.compile(r'"((?:[^"\\\n]|\\.){0,1000})"')
_Declared = tuple[list[str], list[str] | None]  # parameters; buffers, which 1.4 does not list


class ScriptDialect(ArchiveDialect):
    """Notes each instance of a scripted class, to be matched with its declaration afterwards."""

    def __init__(self, archive: TorchArchive, prefix: str, code: str = "code/") -> None:
        super().__init__(archive, prefix)
        self._code, self._instances = code, list[Opaque]()
        self._modules: dict[str, dict[str, _Declared | None]] = {}

    def unknown(self, machine: Machine, made: Opaque) -> Any:
        if made.class_.startswith("__torch__.") and ".torch.classes." not in made.class_:
            self._instances.append(made)
        return made

    def read(self, name: str) -> Any:
        tree = self.load_record(self.archive.require(name))
        modules = {
            id(made): (made, declared)
            for made in self._instances
            if isinstance(made.state_, dict | tuple)
            and (declared := self._declaration(made.class_))
        }
        for made, (parameters, buffers) in modules.values():
            state = made.state_
            if isinstance(state, tuple):  # from its own __getstate__, as a quantized convolution's
                continue
            self.opening.work.spend(len(state) + len(parameters) + len(buffers or ()))
            tensors = [name for name, value in state.items() if isinstance(value, Tensor)]
            submodules = [name for name, value in state.items() if id(value) in modules]
            members = parameters + (tensors if buffers is None else buffers) + submodules
            made._members_ = list(dict.fromkeys(members))
        self._instances.clear()
        return tree

    def _declaration(self, class_: str) -> _Declared | None:
        module, _, name = class_.rpartition(".")
        if module not in self._modules:
            record = self.archive.require(f"{self._code}{module.replace('.', '/')}.py")
            text = self.opening.content(record).decode("utf-8", "replace")
            marks = text.count("class ") + text.count('"')
            self.opening.work.spend(len(text) + MARK_COST * marks)
            self._modules[module] = _declarations(text)
        if name not in self._modules[module]:
            raise CorruptError(f"its code does not declare {quoted(class_)}", file=self.file)
        return self._modules[module][name]


def _declarations(code: str) -> dict[str, _Declared | None]:
    """Each class of a source file: what it declares if it is a module, else None."""
    _, *parts = _CLASS.split(code)
    return {
        name: (_listed(body, "parameters") or [], _listed(body, "buffers"))
        if base == "Module"
        else None
        for name, base, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    }


def _listed(body: str, what: str) -> list[str] | None:
    line = re.search(rf"^  __{what}__ = \[(.*)", body, re.MULTILINE)
    return [_unescape(text) for text in _STRING.findall(line[1])] if line else None


def _unescape(text: str) -> str:
    try:
        data: Any = codecs.escape_decode(text.encode())[0]
        return str(data.decode())
    except ValueError:
        return text


def claims(folder: Folder, names: list[str], opening: ReaderContext) -> Claims:
    for name in names:
        root = parent_of(name)
        pickles = [root + leaf for leaf in ("data.pkl", "DATA.PKL") if folder.has(root + leaf)]
        if name.lower().endswith(".pkl"):
            is_script = any(is_root(folder, pickle, opening) for pickle in pickles)
        else:
            is_script = folder.has(root + "version") and not pickles
        if is_script:
            yield Claim(root)


def read(folder: Folder, opening: ReaderContext) -> Contents:
    archive = TorchArchive(folder, opening)
    module = _read_pickled(archive) if archive.record("data.pkl") else _read_described(archive)
    return archive.add_findings(Contents("torchscript", module, has_code=True))


def _read_pickled(archive: TorchArchive) -> Any:
    module = ScriptDialect(archive, "data/").read("data.pkl")
    constants = ScriptDialect(archive, "constants/").read("constants.pkl")
    if isinstance(constants, tuple) and constants:
        named = Unnamed({f"c{index}": value for index, value in enumerate(constants)})
        if isinstance(module, Opaque) and isinstance(module.state_, dict):
            module.state_[free_name("CONSTANTS", module.state_)] = named  # as the code calls them
        else:
            module = {"module": module, "CONSTANTS": named}
    return module


_OLD_TYPES = {
    "FLOAT": "float32", "DOUBLE": "float64", "FLOAT16": "float16", "INT64": "int64",
    "INT32": "int32", "INT16": "int16", "INT8": "int8", "UINT8": "uint8", "BOOL": "bool",
}  # fmt: skip


def _read_described(archive: TorchArchive) -> Opaque:
    """Before 1.3, `model.json` described the modules and tensors."""
    record = archive.require("model.json")
    description = parse_json(record, archive.opening)
    pickled, dialect = archive.record("attributes.pkl"), ArchiveDialect(archive, "tensors/")
    attributes = dialect.load_record(pickled) if pickled else ()
    with malformed("it does not describe a TorchScript model", record):
        tensors = [_described_tensor(archive, entry) for entry in description.get("tensors", ())]
        others = dict(enumerate(tensors))
        root = Opaque("__torch__.Module", ())
        pending = [(root, description["mainModule"])]
        while pending:
            module, entry = pending.pop()
            module.state_ = {}
            for member in entry.get("parameters", ()):
                module.state_[str(member["name"])] = tensors[int(member["tensorId"])]
                others.pop(int(member["tensorId"]), None)
            for member in entry.get("attributes", ()):  # torch 1.1 keeps buffers here
                if member["type"] == "Tensor":
                    number = attributes[int(member["id"])][0]  # of build_tensor_from_id
                    module.state_[str(member["name"])] = tensors[number]
                    others.pop(number, None)
            for member in entry.get("submodules", ()):
                module.state_[str(member["name"])] = inner = Opaque("__torch__.Module", ())
                pending.append((inner, member))
            module._members_ = list(module.state_)
    if others:
        named = Unnamed({f"c{index}": tensor for index, tensor in others.items()})
        root.state_[free_name("CONSTANTS", root.state_)] = named
    return root


def _described_tensor(archive: TorchArchive, entry: dict[str, Any]) -> Tensor:
    dtype, key = DTYPES[_OLD_TYPES[entry["dataType"]]], str(entry["data"]["key"])
    shape = checked_shape([int(n) for n in entry.get("dims", ())])
    strides = checked_indexes([int(n) for n in entry.get("strides", ())], "strides")
    offset, record = (
        checked_index(int(entry.get("offset", 0)), "offset"),
        archive.storage(key, key, 0),
    )
    if not record.error:
        check_view(shape, strides, offset, record.nbytes // dtype.itemsize)
    return StridedTensor(record, dtype, shape, strides, offset, limits=archive.opening.limits)
