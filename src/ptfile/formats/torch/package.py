"""`torch.package` archives. Each pickle in one is a member; their storages are shared."""

from __future__ import annotations

from functools import partial
from typing import Any

from ptfile.errors import NotACheckpointError
from ptfile.formats.contract import HEAD, Claim, Claims, Contents, ReaderContext, parent_of
from ptfile.formats.magic import is_pickle
from ptfile.formats.torch.archive import ArchiveDialect, TorchArchive
from ptfile.formats.torch.script import ScriptDialect
from ptfile.pickling.machine import Machine
from ptfile.pickling.opaque import CALL, made_by, name_of
from ptfile.rebuild.tensors import storage_key
from ptfile.sources.folders import Folder


class _PackageDialect(ArchiveDialect):
    def __init__(self, archive: TorchArchive) -> None:
        super().__init__(archive, ".data/", ".storage")
        self._reduced: dict[str, Any] = {}

    def persistent(self, machine: Machine, key: Any) -> Any:
        if type(key) is not tuple or key[:1] != ("reduce_package",):
            return super().persistent(machine, key)
        if len(key) == 3:  # the first releases gave no id
            return self._reduce(*key[1:])
        number = storage_key(key[1])
        if number not in self._reduced:
            self._reduced[number] = self._reduce(*key[2:])
        return self._reduced[number]

    def _reduce(self, function: Any, args: Any) -> Any:
        if name_of(function) != "torch.jit._script.unpackage_script_module":
            return made_by(function, CALL, tuple(args))
        dialect = ScriptDialect(self.archive, ".data/", ".data/ts_code/code/")
        return dialect.read(f".data/ts_code/{storage_key(args[0])}/data.pkl")


def claims(folder: Folder, names: list[str], opening: ReaderContext) -> Claims:
    return [Claim(parent_of(parent_of(name)[:-1])) for name in names]


def read(folder: Folder, opening: ReaderContext) -> Contents:
    archive = TorchArchive(folder, opening)

    def read_pickle(name: str) -> Contents:
        return Contents("package", _PackageDialect(archive).load_record(archive.require(name)))

    resources = [name for name in archive.names() if not name.startswith(".data/")]
    pickles = {
        name: partial(read_pickle, name)
        for name in resources
        if not name.endswith(".py") and is_pickle(archive.require(name).as_source().peek(0, HEAD))
    }
    if not pickles:
        raise NotACheckpointError("this torch.package holds no pickle", file=archive.file)
    contents = archive.add_findings(opening.choose(pickles, archive.file))
    return contents._replace(
        has_code=contents.has_code or any(n.endswith(".py") for n in resources)
    )
