"""What must be written when `modules_to_save` parts an embedding from what is tied to it.

A model folder holds tied tensors once, under the embedding's name. The loader fills in the others
from it, so it may change alone only if the names of all of them are known.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from ptfile.editing.adapters.base import TIE, Base
from ptfile.editing.adapters.names import beside, is_embedding, is_head, is_in_layer
from ptfile.errors import UnsupportedError, warn
from ptfile.tensors.base import Tensor
from ptfile.text import quoted
from ptfile.wording import option

_PREDICTS_TOKENS = re.compile(
    "CAUSAL_LM|SEQ_2_SEQ_LM|(Causal|Masked)LM|LMHead|Generation|PreTraining|DoubleHeads|MTModel"
)
# In each of transformers' causal models whose embedding has such a name, the head is `lm_head`.
_TIED_TO_LM_HEAD = (
    "model.embed_tokens.weight",
    "transformer.wte.weight",
    "transformer.word_embeddings.weight",
    "wte.weight",
)


class Untying(NamedTuple):
    config: dict[str, bool]
    written: dict[str, str]  # tensors that were left out as tied, and what each was tied to


def untying(base: Base, copies: Mapping[str, Tensor], kind: object) -> Untying:
    """`copies` have the base's names. `kind` is the adapter's task or class, if it has one."""
    stored = next((name for name in base.embeddings if name in copies), None)
    names = [*base.like_embedding, *copies]
    heads = [name for name in names if _is_output(name, base, copies)]
    left_out: dict[str, str] = {}
    if stored:
        kind = kind or base.config.get("architectures")
        if _is_shared(stored) and not any(is_embedding(n) and n != stored for n in names):
            raise _nameless(stored, "the encoder's and the decoder's embeddings")
        if not heads and base.may_be_tied and _PREDICTS_TOKENS.search(str(kind)):
            if stored not in _TIED_TO_LM_HEAD or not re.search("CAUSAL|Causal|LMHead", str(kind)):
                raise _nameless(stored, "the output layer")
            heads = ["lm_head.weight"]
            left_out["lm_head.weight"] = stored
    tied = [
        name
        for name in heads
        if (stored or name in copies) and not {*base.embeddings}.isdisjoint(_ties(name, base))
    ]
    if not tied:
        return Untying({}, {})
    if base.config.get("is_encoder_decoder") or any(map(_is_shared, base.embeddings)):
        # T5 also reads the key to scale its logits.
        warn(
            f"{quoted(tied[0])} is no longer tied to the embedding, but {TIE} stays, since it also "
            "governs other parts of an encoder-decoder; load the result with transformers 5 or "
            "later, as earlier versions tie the two again"
        )
        return Untying({}, {})
    biases = (beside(name, "bias") for name in tied)
    return Untying(
        {prefix + TIE: False for prefix in base.sections()},
        left_out | {n: base.tied(n)[0] for n in biases if n not in base.tensors and base.tied(n)},
    )


def _is_shared(name: str) -> bool:
    return f".{name}".endswith(".shared.weight")


def _is_output(name: str, base: Base, copies: Mapping[str, Tensor]) -> bool:
    """One of an unusual name is known by being tied, or by coming new in the embedding's shape."""
    if is_head(name) or is_embedding(name) or name in base.embeddings or is_in_layer(name):
        return is_head(name)
    if name in base.tensors:
        return not {*base.embeddings}.isdisjoint(base.tied(name))
    return any(copies[name].shape == base.tensors[other].shape for other in base.embeddings)


def _ties(head: str, base: Base) -> list[str]:
    if head in base.tensors:
        return base.tied(head)
    return base.embeddings if base.may_be_tied else []


def _nameless(stored: str, others: str) -> UnsupportedError:
    entries = [{"to": name, "from": stored} for name in (stored, "NAME.weight")]
    return UnsupportedError(
        f"its modules_to_save unties {quoted(stored)} from {others}, which the base leaves out and "
        f"neither file names. First add what is left out, in a conversion of the base with "
        f"{option('map')} and an entry for each name in the model's state_dict(): "
        f"{json.dumps({'version': 1, 'tensors': entries})}; then fold into that"
    )
