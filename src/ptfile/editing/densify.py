"""`densify`: makes sparse tensors and torch's quantized ones dense. `decoding` does the rest."""

from __future__ import annotations

from ptfile.editing.draft import Draft
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.editing.roles import WEIGHT
from ptfile.sources.reader import Reader
from ptfile.tensors.streaming import blaming
from ptfile.trees.quantizers import TORCH_SCHEME


def prepare(options: Options) -> Edit:
    return _densify


def _densify(draft: Draft) -> None:
    for name, entry in draft.all_entries():
        tensor = entry.tensor
        blaming(tensor, tensor._validate, Reader())  # so that a dry run finds bad indices too
        if entry.role.owner == TORCH_SCHEME:
            entry.role = WEIGHT
        if (dense := tensor._dense()) is not tensor:
            entry.tensor, entry.dtype = dense, dense.dtype
            was = tensor.dtype if tensor.layout == "strided" else tensor.layout
            if name:
                draft.report("densified", name, f"{was} became dense {dense.dtype}")
