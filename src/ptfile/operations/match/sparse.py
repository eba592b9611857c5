"""Lets a large sparse tensor be matched by its entries, and never be made dense.

A map can only rename a sparse tensor, so all that counts is which ones are equal.
"""

from __future__ import annotations

from hashlib import sha256

import numpy as np

from ptfile.dtypes import FLOAT32, INT64
from ptfile.operations.match.derivations import Tensors
from ptfile.sources.reader import Reader
from ptfile.tensors.sparse import SparseTensor
from ptfile.tensors.strided import ArrayTensor
from ptfile.tensors.ties import tie_groups

MOST_DENSE = 1 << 14  # elements; thousands of such tensors are within `view_bytes` when dense


def replace_large_sparse(tensors: Tensors) -> Tensors:
    """Put a small tensor in the place of each large sparse one. Equal ones stay equal, and tied."""
    large = {
        name: tensor
        for name, tensor in tensors.items()
        if isinstance(tensor, SparseTensor) and tensor.size > MOST_DENSE
    }
    digests: dict[str, SparseTensor] = {}
    for names in tie_groups(large):
        digests |= dict.fromkeys(names, _digest(large[names[0]]))
    return {**tensors, **digests} if digests else tensors


def _digest(tensor: SparseTensor) -> SparseTensor:
    """Hash a tensor's form and nonzero entries. The result is sparse too, so it is only renamed."""
    places, values = tensor._flat_entries(reader := Reader())
    tensor._finish_checks(reader)
    state = sha256(repr((tensor.dtype.name, tensor.layout, tensor.shape)).encode())
    for array in (places, values):
        state.update(array[values != 0].tobytes())
    dtype = FLOAT32 if tensor.dtype.kind == "f" else INT64  # only equal floats raise doubts
    digest = np.frombuffer(state.digest(), np.int8).astype(dtype.name)
    if not values.any():  # zeros get a constant digest, so that they are doubted as zeros are
        digest[:] = int.from_bytes(state.digest()[:7], "little")
    indices = ArrayTensor(np.arange(digest.size, dtype=np.int64)[None], INT64)
    return SparseTensor("sparse_coo", [indices], ArrayTensor(digest, dtype), digest.shape)
