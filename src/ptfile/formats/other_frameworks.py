"""The formats that ptfile names but does not read, each with the way on. Their files' names tell."""

from __future__ import annotations

import re
from collections.abc import Collection

_SAVE = "and give the arrays to ptfile.save"
# Core ML calls its weights .bin, as torch's users do.
CORE_ML_DATA = r"(^|/)(com\.apple\.CoreML|[^/]*\.mlmodelc)/.*\.bin$|(^|/)coremldata\.bin$"
TF_CHECKPOINT = f"a TensorFlow checkpoint; read it with tf.train.load_checkpoint, {_SAVE}"
TF_LITE = "a TensorFlow Lite model; turn it into ONNX with `python -m tf2onnx.convert --tflite`"
_BY_NAME = (
    (
        r"(^|/)saved_model\.pb(txt)?$",
        "a TensorFlow SavedModel; turn it into ONNX with `python -m tf2onnx.convert --saved-model`, "
        f"or read its variables with tf.train.load_checkpoint, {_SAVE}",
    ),
    (
        r"\.data-[0-9]{5}-of-[0-9]{5}$|(^|/)variables\.index$|ckpt[^/]*\.(index|meta)$",
        TF_CHECKPOINT,
    ),
    (r"\.tflite$", TF_LITE),
    (
        r"(^|/)(_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt)$|(^|/)ocdbt\.process_[0-9]+/",
        f"an Orbax checkpoint; restore it with orbax.checkpoint, {_SAVE}",
    ),
    (
        rf"\.mlmodel$|{CORE_ML_DATA}",
        "a Core ML model; open the model from which it was made, or read its weights with "
        f"coremltools, {_SAVE}",
    ),
    (
        r"\.pb$",
        "what may be a TensorFlow graph; turn it into ONNX with `python -m tf2onnx.convert --graphdef`",
    ),
)


def describe_unread(names: Collection[str]) -> str:
    """Say which of these formats some files belong to, and what to do. It is empty for none."""
    for pattern, description in _BY_NAME:
        if any(map(re.compile(pattern).search, names)):
            return description
    return ""
