"""Tells from a tensor's name whether it is a language model's embedding, its head, or in a layer.

transformers leaves a tied tensor out of the file, and only a name tells which it was.
"""

from __future__ import annotations

import re

from ptfile.models.layer_counts import LAYER_NUMBER

_EMBEDDING = re.compile(
    r"(?<![^.])(embed_tokens|wte|word_embeddings?|shared|embed_in|tok_embeddings|token_embedding"
    r"|(backbone|model)\.embeddings)\.weight\Z"
)
_HEAD = re.compile(
    r"(?<![^.])(lm_head(\.decoder)?|embed_out|predictions\.decoder|vocab_projector|proj_out"
    r"|output_projection|output)\.weight\Z"
)


def is_in_layer(name: str) -> bool:
    """Tell whether a name has a number as one of its steps."""
    return bool(LAYER_NUMBER.search(name))


def is_embedding(name: str) -> bool:
    """Tell whether a name is that of a table of token embeddings, wherever it lies."""
    return bool(_EMBEDDING.search(name))


def is_main_embedding(name: str) -> bool:
    """Tell whether a name is that of a table of token embeddings outside the numbered layers."""
    return is_embedding(name) and not is_in_layer(name)


def is_head(name: str) -> bool:
    """Tell whether a name is that of the output layer."""
    return bool(_HEAD.search(name)) and not is_in_layer(name)
