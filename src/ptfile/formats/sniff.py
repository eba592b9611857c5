"""Tells a format by its first bytes. A file's name is never consulted."""

from __future__ import annotations

import re

from ptfile.sources.compression import codec_of

HEAD = 512
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
LARGEST_SAFETENSORS_HEADER = 100_000_000
_LEGACY_FORMS = (b"\x8a\x0a" + LEGACY_MAGIC.to_bytes(10, "little"), b"%d" % LEGACY_MAGIC)
# Protocols 0 and 1 have no marker, so these are the ways in which their picklers begin.
_PICKLE = (
    rb"\x80[\x02-\x05]|\(+(?:X..\0\0|U[\0-\x1f])"
    rb"|\(*(?:\([dl]p\d|[}\]](?:q[\0\1]|\()|[ci][\w.]+\r?\n[\w.]+\r?\n(?:p\d|q[\0\1]|[()]))"
)
# What ptfile writes for no arrays: an empty zip, which NumPy accepts, marked by its comment.
EMPTY_NPZ = b"PK\5\6" + bytes(16) + b"\3\0npz"

ZIP, LEGACY, TAR, SAFETENSORS, PICKLE = "zip", "legacy", "tar", "safetensors", "pickle"
NPY, COMPRESSED = "npy", "compressed"


def sniff(head: bytes) -> str | None:
    if _is_tar_header(head) and not head.startswith(b"PK\3\4"):  # the order in which torch looks
        return TAR
    # Early, because the length with which it begins can look like any other format.
    length = int.from_bytes(head[:8], "little")
    if 2 <= length <= LARGEST_SAFETENSORS_HEADER and head[8:].lstrip()[:1] == b"{":
        return SAFETENSORS
    if head.startswith(b"PK\3\4"):
        return ZIP
    if head[:1] in b"\x80\x8aLI" and any(form in head[:40] for form in _LEGACY_FORMS):
        return LEGACY
    if head.startswith(b"\x93NUMPY"):
        return NPY
    if head[257:262] == b"ustar" and head[:1] != b"\x80":  # its header is cut or damaged
        return TAR
    if codec_of(head):
        return COMPRESSED
    return PICKLE if re.match(_PICKLE, head, re.DOTALL) else None


def _is_tar_header(head: bytes) -> bool:
    stated = re.fullmatch(rb" *([0-7]+)[ \0]*", head[148:156].partition(b"\0")[0])
    if stated is None or len(head) < HEAD:
        return False
    rest = head[:148] + b" " * 8 + head[156:HEAD]
    return int(stated[1], 8) in (sum(rest), sum(memoryview(rest).cast("b")))
