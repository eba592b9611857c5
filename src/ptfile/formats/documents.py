"""Reading the JSON and other descriptions that some formats keep beside their tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ptfile.errors import CorruptError, Error
from ptfile.formats.contract import ReaderContext
from ptfile.pickling.machine import MALFORMED
from ptfile.sources.records import Record
from ptfile.text import quoted, shorten

CONTAINER_COST, ENTRY_COST = 40, 20


def parse_json(record: Record, opening: ReaderContext) -> Any:
    """JSON in any Unicode encoding, with or without a byte order mark."""
    import json

    data = opening.content(record)
    containers = data.count(b"[") + data.count(b"{")
    try:
        opening.work.spend(len(data) + CONTAINER_COST * containers + ENTRY_COST * data.count(b","))
    except Error as error:
        raise record.blame(error) from None

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            for key, value in pairs:
                if result[key] != value:
                    raise ValueError(f"the key {quoted(key)} is given twice, with different values")
        return result

    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        del data  # an index may take tens of megabytes
        return json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise record.blame(CorruptError(f"it is not valid JSON: {shorten(str(error))}")) from None


@contextmanager
def malformed(problem: str, record: Record) -> Iterator[None]:
    """Report a description that lacks a field, or has one of the wrong type, as damage."""
    try:
        yield
    except Error as error:
        raise error._at(file=record.source.name) from None
    except MALFORMED as error:
        detail = f"{type(error).__name__}: {shorten(str(error))}"
        raise record.blame(CorruptError(f"{problem} ({detail})")) from None
