"""Takes the adapter out of a base that is a PEFT model saved whole, as FSDP and ZeRO leave it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ptfile import lazy
from ptfile.editing.adapters.keys import COPY, simplify_keys, simplify_names, unwrap_name
from ptfile.editing.draft import Draft
from ptfile.errors import UsageError
from ptfile.tensors.base import Tensor
from ptfile.tensors.comparing import same_bytes
from ptfile.text import quoted
from ptfile.wording import option

_FACTORS = (".lora_A.", ".lora_embedding_A")


def unwrap(draft: Draft, adapters: Sequence[Mapping[str, Tensor]]) -> bool:
    """Leave only the frozen model in the draft, under its plain names. Tell whether it had more.

    The adapter that is taken out must be one of `adapters`, which the caller then folds in.
    """
    names = [name for name in draft.entries if any(factor in name for factor in _FACTORS)]
    if not names:
        return False
    keys, given = simplify_names(draft.entries), list(map(simplify_keys, adapters))
    trained = [name for name, key in keys.items() if _is_trained(key)]
    for name in trained:
        tensor, key = draft.entries[name].tensor, keys[name]
        if ".lora_" in key and not any(_is_same(tensor, each.get(key)) for each in given):
            raise UsageError(
                f"it holds an adapter of its own, whose {quoted(name)} is not the given one's",
                advice=f"first fold that one in, by giving the source itself as {option('lora')}",
            )
    draft.flatten("taking the adapter out of a model")
    draft.unneeded.update(draft.entries[name].source_name for name in trained)
    draft.remove(trained)

    def rename(name: str) -> str:
        return unwrap_name(keys.get(name, name))

    draft.excluded[:] = map(unwrap_name, simplify_names(dict.fromkeys(draft.excluded)).values())
    draft.restructure(lambda tree: {rename(name): tree[name] for name in tree}, rename)
    return True


def _is_trained(key: str) -> bool:
    return ".lora_" in key or key.endswith(".trainable_tokens_delta") or bool(COPY.search(key))


def _is_same(one: Tensor, other: Tensor | None) -> bool:
    """Compare in the narrower type, since ZeRO keeps a wider copy than the one that is saved."""
    if other is None:
        return False
    dtype = min(one.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
    return same_bytes(lazy.cast(one, dtype), lazy.cast(other, dtype))
