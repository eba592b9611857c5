"""A Keras model as a template: a .keras zip, or its unpacked folder."""

from __future__ import annotations

from ptfile.checkpoint import Checkpoint
from ptfile.errors import UnsupportedError
from ptfile.formats.foreign.keras import METADATA, WEIGHTS
from ptfile.losses import Accepted
from ptfile.sources.locations import split_name
from ptfile.writing.templates import hdf5


class Format(hdf5.Format):
    def __init__(self, template: Checkpoint, accepted: Accepted) -> None:
        super().__init__(template, accepted)
        names = [split_name(file.name)[1] for file in self.list_files()]
        if len(names) > 1 or not (template._is_one_file() or names == [WEIGHTS]):
            raise UnsupportedError(
                "a template cannot be Keras's shards",
                advice="save the model as one .keras or .weights.h5 file, without max_shard_size",
                file=template._file,
            )

    def list_side_files(self) -> list[str]:
        folder = self.template._folder()
        files = folder.files() if folder else ()
        return [name for name in files if name == METADATA or name.startswith("assets/")]
