"""Records whose checksum can be taken only in order."""

import hashlib
import random

import pytest

import ptfile
from ptfile.sources import reader as readers
from ptfile.sources.base import MemorySource
from ptfile.sources.digests import Digest
from ptfile.sources.reader import Reader
from ptfile.sources.records import DigestedRecord

DATA = random.Random(0).randbytes(20_000)


class Counting(MemorySource):
    count = 0

    def require(self, end):
        self.count += 1
        super().require(end)


def record(data=DATA):
    digest = Digest("SHA-256", hashlib.sha256(DATA).hexdigest())
    return DigestedRecord(Counting(data), 0, len(data), "w", digest)


def read(record, starts, length):
    reader = Reader()
    for start in starts:
        buffer = bytearray(min(length, record.nbytes - start))
        reader.read_into(record, start, memoryview(buffer))
        buffer[:] = bytes(len(buffer))  # as a caller may
    for unfinished in reader.unfinished():
        reader.finish(unfinished, threads=2)


@pytest.mark.parametrize(
    ("algorithm", "check_value"), [("CRC-32C", "e3069283"), ("XXH3", "72dcb18b67a17dff")]
)
def test_each_algorithm_gives_its_check_value(algorithm, check_value):
    assert Digest(algorithm, "").of(memoryview(bytearray(b"123456789"))) == check_value


@pytest.mark.parametrize("seed", range(20))
def test_pieces_in_any_order_with_gaps_and_overlaps_give_the_right_verdict(seed):
    chance = random.Random(seed)
    starts = chance.sample(range(0, len(DATA), 100), chance.choice([1, 50, 200]))
    length = chance.choice([60, 100, 250])
    read(record(), starts, length)
    with pytest.raises(ptfile.ChecksumError, match="SHA-256"):
        read(record(DATA[:-1] + b"?"), starts, length)


def test_pieces_that_come_a_little_early_are_not_read_again():
    source = record()
    starts = [(index ^ 3) * 1000 for index in range(20)]
    source.locate()
    before = source.source.count
    read(source, starts, 1000)
    assert source.source.count - before == len(starts)


def test_a_range_that_threads_fill_is_checked(monkeypatch):
    monkeypatch.setattr(readers, "LOCAL_PIECE", 1000)
    buffer = bytearray(len(DATA))
    Reader(4).read_into(record(), 0, memoryview(buffer))
    assert buffer == DATA
    with pytest.raises(ptfile.ChecksumError):
        Reader(4).read_into(record(b"?" + DATA[1:]), 0, memoryview(buffer))
