"""An HDF5 file, or a Keras model, as a template. Only the bytes of its datasets change."""

from __future__ import annotations

from collections.abc import Iterable

from ptfile.errors import UnsupportedError
from ptfile.formats.foreign.hdf5.chunks import GridTensor
from ptfile.losses import Loss
from ptfile.tensors.base import Tensor
from ptfile.tensors.comparing import same_bytes
from ptfile.tensors.structural import SlicedTensor
from ptfile.text import listing
from ptfile.writing.hashes import is_own_hash
from ptfile.writing.templates.base import TemplateFormat
from ptfile.writing.templates.patches import Patch, View


class Format(TemplateFormat):
    def replace(self, name: str, old: Tensor, new: Tensor) -> Iterable[Patch | View]:
        if isinstance(old, GridTensor):
            if chunks := old.list_plain_chunks():
                return [View(chunk, SlicedTensor(new, box), name) for box, chunk in chunks]
            reason = "its chunks are compressed, shuffled, checksummed or not all written"
        elif old.storage and old.storage.source.size == old.nbytes:  # it was copied out of the file
            reason = "it lies inside its own header"
        else:
            return super().replace(name, old, new)
        if same_bytes(old, new):
            return ()
        raise UnsupportedError(
            f"its bytes in the template cannot be replaced: {reason}",
            advice="make a plain template with h5repack -f NONE -l CONTI",
            tensor=name,
        )

    def renew(self) -> Iterable[Patch]:
        if stale := [key for key in self.template.metadata if key[:1] != "/" and is_own_hash(key)]:
            problem = f"the template's {listing(stale)} would still be a hash of its old weights"
            self.accepted.require(Loss("mismatch", problem, "delete the attribute with h5py"))
        return ()
