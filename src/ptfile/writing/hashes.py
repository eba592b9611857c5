"""Tells whether the hashes that a safetensors file states of its own data hold for a new file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from ptfile.formats.segments import Segment, tensors_in
from ptfile.tensors.base import Tensor

_HASH_WORDS = re.compile(r"hash(es)?|checksum|digest|crc(32)?|md5|sha\d*|blake\w*|xxh\w*|autov\d")
# Any other word, as in kohya's `ss_sd_model_hash`, says that the hash is of something else.
_OWN_WORDS = re.compile(r"modelspec|sshs|legacy|model|file|data|content|(tensor|weight)s?|\d*")


def is_own_hash(key: str) -> bool:
    """Whether a metadata key names a hash of the file's own data, as `modelspec.hash_sha256` does."""
    words = [word for word in re.split(r"[\W_]+", key.lower()) if not _OWN_WORDS.fullmatch(word)]
    return bool(words) and all(map(_HASH_WORDS.fullmatch, words))


def is_same_data(tensors: Mapping[str, Tensor], segments: Iterable[Segment]) -> bool:
    """Whether segments hold all of one safetensors file's data, in its order and under its names."""
    if not all(t.storage is not None and t.storage.name == name for name, t in tensors.items()):
        return False
    records = [t.storage for t in tensors_in(segments) if t.storage is not None and t.nbytes]
    if not records:
        return False
    source = records[0].source
    position = 8 + int.from_bytes(source.peek(0, 8), "little")
    for record in records:
        if record.source is not source or record.position != position:
            return False
        position += record.nbytes
    return position == source.size
