"""What must be written when an adapter changes only some of the tensors that are tied together.

A model folder holds tied tensors once, under the embedding's name, and the loader fills in the
others from it. So they can be parted only if the names of all of them are known.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection

from ptfile import lazy
from ptfile.editing.adapters.base import TIE, Base
from ptfile.editing.adapters.names import beside, is_embedding, is_head, is_shared
from ptfile.editing.draft import Draft
from ptfile.errors import UnsupportedError
from ptfile.text import listing, quoted
from ptfile.wording import option

_PREDICTS_TOKENS = re.compile(
    "CAUSAL_LM|SEQ_2_SEQ_LM|(Causal|Masked)LM|LMHead|Generation|PreTraining|DoubleHeads|MTModel"
)
_GENERATES = re.compile("CAUSAL_LM|SEQ_2_SEQ_LM|CausalLM|LMHead|Generation|MTModel")
# In each of transformers' generating models whose embedding has such a name, the head is `lm_head`.
_TIED_TO_LM_HEAD = re.compile(
    r"((model|language_model)\.((model|language_model|text_model)\.)*embed_tokens|wte"
    r"|transformer\.(wte|word_embeddings)|(model\.)?shared|backbone\.embeddings)\.weight"
)
# The heads of masked language models, whose own bias is in the file.
_HEADS_WITH_BIAS = (
    "cls.predictions", "predictions", "lm_head", "vocab_projector", "generator_lm_head", "decoder",
)  # fmt: skip
# By the type of model, since in another model such a name may mean a second head.
_UNUSUAL_HEADS = {
    "bert-generation": "lm_head.decoder.weight",
    "git": "output.weight",
    "modernbert": "decoder.weight",
    "modernbert-decoder": "decoder.weight",
    "rwkv": "head.weight",
    "t5gemma": "lm_head.out_proj.weight",
    "ultrabert": "head.decoder.weight",
}
# The setting that ties the head of these models also ties other tensors, which their files leave out.
_TIE_MORE = (
    "diffusion_gemma", "neomme", "prophetnet", "seamless_m4t", "seamless_m4t_v2", "t5gemma2", "zamba",
    "zamba2",
)  # fmt: skip
# These divide their logits by the root of their width, but only while the config ties their head.
SCALE_IF_TIED = ("t5", "umt5", "longt5", "switch_transformers", "pop2piano")
_SCALES = "scale_decoder_outputs"


def list_left_out(base: Base, stored: str, known: Collection[str], kind: object) -> list[str]:
    """List the names that the model ties to its stored embedding, other than the `known` ones.

    `kind` is the adapter's task or class, if it has one.
    """
    names, kind = [], str(kind or base.config.get("architectures"))
    if is_shared(stored):
        for half in (
            stored.removesuffix("shared.weight") + side for side in ("encoder.", "decoder.")
        ):
            is_named = any(n.startswith(half) and is_embedding(n) for n in (*known, *base.tensors))
            if not is_named and any(name.startswith(half) for name in base.tensors):
                names.append(f"{half}embed_tokens.weight")
    if not base.may_be_tied or any(map(is_head, (*known, *base.unfiltered))):
        return names
    layers = list(filter(base.is_output_layer, known))
    if layers:  # they may be second heads, so ask whether the base's own class has one too
        kind += f" {base.config.get('architectures')}"
    if not _PREDICTS_TOKENS.search(kind):
        return names
    if head := _name_head(base, stored, kind):
        return names if head in known or head in base.unfiltered else [*names, head]
    if not any(_is_own_head(base, name) for name in layers):
        raise _describe_nameless_head(stored, layers)
    return names


def _name_head(base: Base, stored: str, kind: str) -> str:
    """Name the head that a kind of model ties to its embedding. Empty if that is not known."""
    if unusual := _UNUSUAL_HEADS.get(str(base.config.get("model_type"))):
        return "" if ".encoder." in stored else unusual  # T5Gemma's encoder has its own embedding
    for head in _HEADS_WITH_BIAS:
        if f"{head}.bias" in base.unfiltered:
            inner = {name for name in base.unfiltered if name.startswith(f"{head}.")}
            has_parts = inner - {f"{head}.bias", f"{head}.weight"}
            return f"{head}.decoder.weight" if has_parts else f"{head}.weight"
    is_usual = _TIED_TO_LM_HEAD.fullmatch(stored) or base.config.get("model_type") == "opt"
    return "lm_head.weight" if is_usual and _GENERATES.search(kind) else ""


def _is_own_head(base: Base, name: str) -> bool:
    """Tell an output layer of the base, which stores it or its bias, from one that an adapter adds."""
    return bool(base.tied(name)) or beside(name, "bias") in base.unfiltered


def _describe_nameless_head(stored: str, layers: list[str]) -> UnsupportedError:
    entries = [{"to": name, "from": stored} for name in (stored, "NAME.weight")]
    doubt = f"which may or may not be {listing(layers)}" if layers else "neither file names"
    return UnsupportedError(
        f"it unties {quoted(stored)} from the output layer, which the base leaves out and "
        f"{doubt}. First add what is left out, in a conversion of the base with "
        f"{option('map')} and an entry for each name in the model's state_dict(): "
        f"{json.dumps({'version': 1, 'tensors': entries})}; then fold into that"
    )


def untie_in_config(draft: Draft, base: Base) -> None:
    """Keep loaders from tying the embedding and the output layer again."""
    config = base.config
    if not (config and base.may_be_tied):
        return
    stores_ties = any(base.tied(name)[1:] for name in base.embeddings)
    if config.get("model_type") in _TIE_MORE and not stores_ties:
        raise UnsupportedError(
            "the adapter unties the embedding from the output layer, and a model of this type then "
            "also needs other tied tensors, which the base leaves out",
            advice="replace the base's weights with a pytorch_model.bin that torch.save makes of the "
            "model's state_dict(), and fold into that",
        )
    draft.config_changes |= {prefix + TIE: False for prefix in base.sections()}
    head = draft.entries.get("lm_head.weight")
    if head and config.get("model_type") in SCALE_IF_TIED and config.get(_SCALES, True):
        factor = head.tensor.shape[-1] ** -0.5
        draft.replace("lm_head.weight", lazy.weighted_sum([head.tensor], [factor]))
        detail = f"multiplied by {factor:.6g}, which the model does to its logits only when tied"
        draft.report("tie", "lm_head.weight", detail)
        draft.config_changes |= {_SCALES: False} if _SCALES in config else {}
