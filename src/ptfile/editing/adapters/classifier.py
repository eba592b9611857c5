"""Makes the config describe a classifier whose head an adapter brings."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ptfile.editing.adapters.settings import AdapterConfig
from ptfile.editing.draft import Draft
from ptfile.losses import Loss
from ptfile.tensors.base import Tensor
from ptfile.text import quoted
from ptfile.wording import option

_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_TASK_IN_CLASS = re.compile(r"(For[A-Z]\w*|WithLMHeadModel|LMHeadModel|Model)$")
_LAST_LAYER = re.compile(
    r"(score|qa_outputs|(classifier|classification_head)(\.out_proj|\.[0-9]+)?)\.weight"
)
_LANGUAGE_HEAD = re.compile(
    r"((language_model\.)?lm_head|embed_out|cls|vocab_\w+|lm_predictions|generator_\w+"
    r"|discriminator_predictions)\.|decoder\.(weight|bias)$|final_logits_bias$"
)
_FROM_TRAINING = ("problem_type", "pad_token_id")
# The model types whose sequence classifier reads a pooler, which a language model may lack.
POOLED = (
    "albert", "bert", "canine", "deberta", "deberta-v2", "ernie", "fnet", "gte", "layoutlm", "luke",
    "markuplm", "megatron-bert", "mobilebert", "nomic_bert", "rembert", "roc_bert", "squeezebert",
    "tapas",
)  # fmt: skip


def follow_classifier(
    draft: Draft,
    settings: AdapterConfig,
    brought: Mapping[str, Tensor],
    trained_config: Mapping[str, Any],
) -> None:
    """Set the class and the labels, and leave out the head that the base had for another task.

    `brought` are the adapter's whole tensors, and `trained_config` a config.json beside it.
    """
    config, suffix = draft.context.config, _CLASSES.get(str(settings.task))
    heads = sorted(filter(_LAST_LAYER.fullmatch, brought))
    classes = config.get("architectures")
    old = str(classes[0]) if isinstance(classes, list) and classes else ""
    if not heads:
        has_head = any(map(_LAST_LAYER.fullmatch, (*draft.entries, *draft.excluded)))
        if suffix and old and not (old.endswith(suffix) or has_head):
            problem = (
                f"its task_type is {quoted(str(settings.task))}, and neither it nor the base holds "
                "the head that was trained"
            )
            advice = "save it again with the head in modules_to_save"
            draft.context.accepted.require(Loss("incomplete", problem, advice))
        return
    if not config:
        return
    keys = {key: trained_config[key] for key in _FROM_TRAINING if key in trained_config}
    labels = _choose_labels(len(brought[heads[-1]]), config, trained_config)
    if "id2label" in labels and config.get("problem_type"):  # which went with the base's labels
        keys.setdefault("problem_type", None)
    draft.config_changes |= keys | labels
    new = _TASK_IN_CLASS.sub("", old) + suffix if suffix and old else settings.model_class
    if isinstance(new, str) and new != old:
        draft.config_changes["architectures"] = [new]
        if new.endswith(("Classification", "QuestionAnswering")):
            _drop_language_head(draft, brought)
    if str(new or old).endswith(_CLASSES["SEQ_CLS"]):
        _require_pooler(draft, brought)
        if len(brought[heads[-1]]) == 1 and "id2label" in labels and not trained_config:
            draft.config_changes["problem_type"] = "regression"  # as transformers' loss sets it
        _note_unknown_keys(draft, is_decoder=heads[-1] == "score.weight")


def _require_pooler(draft: Draft, brought: Mapping[str, Tensor]) -> None:
    """Refuse a classifier whose pooler was drawn at random for training, and never saved."""
    config, names = draft.context.config, (*draft.entries, *draft.excluded, *brought)
    # Without `classifier_activation`, MobileBERT's pooler has no weights.
    if config.get("model_type") not in POOLED or config.get("classifier_activation") is False:
        return
    if not any("pooler" in name.split(".") for name in names):
        problem = (
            "its classifier reads a pooler that neither it nor the base holds, and that loaders "
            "would fill at random"
        )
        advice = 'train it with modules_to_save=["pooler"]'
        draft.context.accepted.require(Loss("incomplete", problem, advice))


def _note_unknown_keys(draft: Draft, *, is_decoder: bool) -> None:
    """Note the settings of a sequence classifier that PEFT does not save."""
    multiple = option("config", "problem_type=multi_label_classification")
    draft.unknown_keys["problem_type"] = (
        f"not saved by PEFT; unless each text has exactly one label, pass {multiple} or "
        f"{option('config', 'problem_type=regression')}"
    )
    text = draft.context.config.get("text_config")
    if is_decoder and not (isinstance(text, dict) and text.get("pad_token_id") is not None):
        draft.unknown_keys["pad_token_id"] = (
            "not saved by PEFT, and needed to classify a batch; pass the id that training padded "
            f"with, as {option('config', 'pad_token_id=ID')}"
        )


def _choose_labels(
    count: int, config: Mapping[str, Any], trained_config: Mapping[str, Any]
) -> dict[str, Any]:
    """Take the first labels that there are enough of, or else transformers' default names."""
    known = (each.get("id2label") for each in (trained_config, config))
    default = {str(number): f"LABEL_{number}" for number in range(count)}
    labels = next(
        (each for each in known if isinstance(each, dict) and each.keys() == default.keys()),
        default,
    )
    keys: dict[str, Any] = {key: count for key in ("num_labels", "_num_labels") if key in config}
    if labels is not config.get("id2label"):
        keys |= {"id2label": labels, "label2id": {str(text): int(n) for n, text in labels.items()}}
    return keys


def _drop_language_head(draft: Draft, brought: Mapping[str, Tensor]) -> None:
    names = [name for name in draft.entries if _LANGUAGE_HEAD.match(name) and name not in brought]
    if names:
        draft.flatten("replacing a model's head")
    for name in names:
        draft.unneeded.add(draft.entries[name].source_name)
        draft.report("unneeded", name, "left out: a classifier has no use for it")
    draft.remove(names)
