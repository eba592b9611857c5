"""A safetensors file, or a folder's shards, as a template. Its metadata may hash the old data."""

from __future__ import annotations

import json
from collections.abc import Iterator

from ptfile.formats import magic
from ptfile.formats.contract import HEAD
from ptfile.formats.safetensors import METADATA
from ptfile.reports import Change
from ptfile.writing.hashes import is_own_hash
from ptfile.writing.templates.base import TemplateFormat
from ptfile.writing.templates.patches import Patch


class Format(TemplateFormat):
    def renew(self) -> Iterator[Patch]:
        stale = [key for key in self.template.metadata if is_own_hash(key)]
        detail = "left out: it is a hash of the template's data"
        self.changes += [Change("metadata", key, detail, "stale") for key in stale]
        for file in self.list_files() if stale else ():
            if magic.is_safetensors(file.peek(0, HEAD)):
                length = int.from_bytes(file.read(0, 8), "little")
                header = json.loads(file.read(8, length))
                for key in stale:
                    (header.get(METADATA) or {}).pop(key, None)
                text = json.dumps(header, separators=(",", ":")).encode()
                text += b" " * (-len(text) % 8)
                yield Patch(file, 0, 8 + length, [len(text).to_bytes(8, "little") + text])
