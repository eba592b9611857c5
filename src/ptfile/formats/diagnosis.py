"""Says what a file is when it is no checkpoint, and what to do about it."""

from __future__ import annotations

import html
import json
import re

from ptfile.errors import Error, NotACheckpointError
from ptfile.formats.other_frameworks import TF_CHECKPOINT, TF_LITE, describe_unread
from ptfile.sources.base import Source
from ptfile.text import byte_size, shorten
from ptfile.wording import either

LOOK_AT = 256 << 10
_FETCH = "if it was downloaded, check the link and your access, and fetch it again"
_OTHER_FORMATS = (
    (rb"lmgg|tjgg|fmgg", "a GGML model; read it with llama.cpp or whisper.cpp"),
    (rb"[34]\n1\n", "a Lua Torch file in text mode; save it again from Lua in binary mode"),
    (rb"....TFL3", TF_LITE),
    # The file named "checkpoint", and the header of an .index file.
    (rb'model_checkpoint_path: "|\0\0\x06\x08.\x1a\x02\x08\x01', TF_CHECKPOINT),
    (rb"....ET\d\d", "an ExecuTorch program (.pte)"),
    (rb"....PTMF", "a PyTorch Mobile flatbuffer; open the model from which it was made"),
    (rb"ftrt|ptrt", "a TensorRT engine"),
    (rb"ZF0x", "a file from joblib before 0.9.3; load it with joblib and save it again"),
    (rb"Rar!\x1a\x07", "a RAR archive; unpack it first"),
    (rb"7z\xbc\xaf\x27\x1c", "a 7-Zip archive; unpack it first"),
    (rb"PK\x05\x06", "an empty zip archive"),
    (rb"PK\x07\x08", "the first volume of a split zip; join the volumes with `zip -s 0`"),
    (rb"%PDF", "a PDF document"),
    (rb"\x89PNG|\xff\xd8\xff|GIF8", "an image"),
    (rb"\x7fELF", "an executable program"),
    (rb"\0\x05\x16\x07", "a macOS resource file; open the one without ._ in its name"),
)  # fmt: skip
_STAND_IN = (
    rb"(?i)version https://(git-lfs|hawser)|(\.\./)*(\.git)?/annex/|\s*<(!doctype|html|\?xml)"
)
_BEGINNINGS = (b"PK\3\4", b"\x80\2", b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd")
_TAR_BEGINNINGS = (b"././@PaxHeader", b"sys_info", b"storages", b"tensors", b"pickle")


def diagnose(source: Source) -> Error:
    head = source.peek(0, LOOK_AT)
    if needed := _needed_to_tell(head):
        return source.truncated(needed)
    if head and not head.strip(b"\0"):
        extent = "all" if len(head) == source.size else f"at least the first {len(head)} of"
        problem = (
            f"{extent} its {source.size} bytes are zero: space was reserved for it, but the "
            "download or the save never filled it"
        )
        return NotACheckpointError(problem, advice="fetch or save it again", file=source.name)
    unread = describe_unread([source.name.replace("\\", "/")])
    if unread and not is_stand_in(source):
        return NotACheckpointError(f"ptfile does not read {unread}", file=source.name)
    return NotACheckpointError(_describe(head), file=source.name)


def is_stand_in(source: Source) -> bool:
    """Whether a file is what a clone or a failed download leaves: a pointer, a page or zeros."""
    head = source.peek(0, 4096)
    return not head.strip(b"\0") or bool(re.match(_STAND_IN, head))


def _needed_to_tell(head: bytes) -> int:
    """The least size of a checkpoint, if these bytes are only the start of its signature."""
    if not head.strip(b"\0"):
        return 0
    if any(magic.startswith(head) for magic in _BEGINNINGS):
        return 16
    if len(head) < 262 and any(
        head[:100] == n.ljust(100, b"\0")[: len(head)] for n in _TAR_BEGINNINGS
    ):
        return 1024
    if len(head) <= 8 and not head[4:].strip(b"\0") and _as_text(head) is None:
        return 8 + max(int.from_bytes(head, "little"), 2)  # the length of a safetensors header
    return 0


def _describe(head: bytes) -> str:
    if not head:
        return "the file is empty (0 bytes): the save or the download did not finish"
    for pattern, what in _OTHER_FORMATS:
        if re.match(pattern, head, re.DOTALL):
            return f"this is not a PyTorch checkpoint but {what}"
    if (text := _as_text(head)) is not None:
        return _describe_text(text.strip())
    joined = either(python="as a list", command="with --join")
    return (
        f"this is not a checkpoint in any known format (it begins {head[:8].hex(' ')}); if it is "
        f"one part of a split file, give all the parts {joined}"
    )


def _as_text(head: bytes) -> str | None:
    is_wide = head[:2] in (b"\xff\xfe", b"\xfe\xff")
    text = head.decode("utf-16" if is_wide else "utf-8-sig", "replace")
    sample = text[:2000]
    odd = sum(char == "\ufffd" or (char < " " and char not in "\t\r\n\x1b") for char in sample)
    return text if odd <= len(sample) // 20 else None


def _describe_text(text: str) -> str:
    if re.match(r"version https://(git-lfs|hawser)\.", text):
        size = re.search(r"^size (\d{1,20})", text, re.MULTILINE)
        real = f" of {size[1]} bytes ({byte_size(int(size[1]))})" if size else ""
        return f"this is a Git LFS pointer, not the file{real}; run `git lfs pull` in the clone"
    if text.startswith(("/annex/objects/", "../.git/annex/", ".git/annex/")):
        return "this is a git-annex pointer, not the file; run `git annex get` in the clone"
    if text.startswith("<"):
        if re.search(r"<(!doctype html|html|head|body|title)\b", text[:4000], re.IGNORECASE):
            title = _element(text, "title") or _element(text, "h1")
            return f"this is an HTML page{_saying(title)}, not a checkpoint; {_FETCH}"
        said = ": ".join(filter(None, (_element(text, "Code"), _element(text, "Message"))))
        return f"this is an XML document{_saying(said or text)}, not a checkpoint; {_FETCH}"
    if text.startswith(("{", "[")) and text[1:].lstrip()[:1] in '"{[]}':
        if said := _json_message(text):
            return f"this is a JSON reply{_saying(said)}, not a checkpoint; {_FETCH}"
        return f"this is a JSON document{_saying(text)}, not a checkpoint"
    return f"this is plain text{_saying(text)}, not a checkpoint; {_FETCH}"


def _saying(text: str) -> str:
    return f' that says "{shorten(" ".join(text[:2000].split()), 160)}"' if text else ""


def _element(text: str, tag: str) -> str:
    found = re.search(rf"<{tag}(?: [^>]{{0,200}})?>([^<]{{1,1000}})", text, re.IGNORECASE)
    return html.unescape(found[1]).strip() if found else ""


def _json_message(text: str) -> str:
    try:
        reply = json.loads(text)
    except (ValueError, RecursionError):
        return ""
    said: list[str] = []
    for part in (reply, reply.get("error") if isinstance(reply, dict) else None):
        if isinstance(part, dict):
            fields = ("error", "message", "detail", "msg", "error_description")
            said += [part[field] for field in fields if isinstance(part.get(field), str)]
    return ": ".join(said)
