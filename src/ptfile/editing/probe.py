"""`probe`: gives the weights distinct values, so that a converter's output shows where each went."""

from __future__ import annotations

import re
from functools import partial
from hashlib import sha256

from ptfile import lazy
from ptfile.editing.draft import Draft, Entry
from ptfile.editing.maps.example import is_alpha, is_counter
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.errors import UsageError
from ptfile.models.consistency import is_model_config, is_untied
from ptfile.models.graph_constants import find_graph_constants
from ptfile.tensors.base import Tensor
from ptfile.tensors.comparing import find_copied_tables
from ptfile.tensors.probe import MOST_LISTED, Probe
from ptfile.text import quoted
from ptfile.trees.quantizers import OPTIMIZER_SCHEME
from ptfile.wording import option

# Buffers that follow from the config, and that a converter may compute anew or check.
_DERIVED = re.compile(r"(inv_freq|rope_freqs(\.weight)?|(cos|sin)_cached|masked_bias|causal_mask)$")


def prepare(options: Options) -> Edit:
    return _Prober().apply_to


class _Prober:
    """It serves all the parts of a model, so that their tiny tensors differ too."""

    def __init__(self) -> None:
        self._listed = 0  # how many numbers tiny tensors have taken

    def apply_to(self, draft: Draft) -> None:
        source = draft.context.source
        constants = set() if source is None else find_graph_constants(source)
        _tie_copies(draft)
        probes: dict[object, Tensor] = {}
        for name, entry in draft.all_entries():
            _refuse_codes(name, entry)
            identity = entry.tensor._identity()
            if (
                identity not in probes
                and name
                and name not in constants
                and _is_weight(name, entry)
            ):
                probes[identity] = self._make_probe(f"{draft.context.part}/{name}", entry)
            if identity in probes:
                entry.tensor = probes[identity]
                if name:
                    draft.report("probed", name, "has made-up values")

    def _make_probe(self, name: str, entry: Entry) -> Tensor:
        tensor = entry.tensor
        if tensor.size > MOST_LISTED:
            seed = int.from_bytes(sha256(ascii(name).encode()).digest()[:8])
            return tensor._with_values(partial(Probe, seed=seed))
        seed, self._listed = self._listed, self._listed + tensor.size
        if entry.dtype.kind == "f":
            return tensor._with_values(partial(Probe, seed=seed))
        import numpy as np

        # An odd alpha, since ranks are even.
        return lazy.cast(np.full(tensor.shape, 3 + 2 * seed), entry.dtype.name)


def _is_weight(name: str, entry: Entry) -> bool:
    tensor = entry.tensor
    if tensor._is_meta or entry.role.kind not in ("weight", "optimizer") or is_counter(name):
        return False
    is_mask = tensor.ndim == 4 and name.endswith(("attn.bias", "attention.bias"))
    has_numbers = entry.dtype.kind == "f" or is_alpha(name, tensor)
    return has_numbers and not (is_mask or _DERIVED.search(name))


def _tie_copies(draft: Draft) -> None:
    """Make one tensor of a head and an embedding that the config ties, and the file stores twice."""
    config = draft.context.config
    if is_model_config(config) and not is_untied(config):
        for first, *others in find_copied_tables(draft.tensors()):
            for name in others:
                draft.replace(name, draft.entries[first].tensor)


def _refuse_codes(name: str, entry: Entry) -> None:
    if entry.role.kind == "quantizer" and entry.role.owner != OPTIMIZER_SCHEME:
        raise UsageError(
            f"{option('probe', True)} needs a dense model, and {quoted(name)} is part of "
            f"{entry.role.owner}",
            advice=f"add {option('densify', True)}",
        )
