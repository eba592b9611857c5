"""Each tensor's SHA-256, as docs/hashing.md defines it. Users store these: none may ever change.

One digest cannot be split over threads, so different tensors go to different threads.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from hashlib import sha256
from itertools import chain
from operator import attrgetter
from struct import pack

from ptfile.dtypes import FLOAT64
from ptfile.errors import Error, UnsupportedError
from ptfile.limits import Limits
from ptfile.sources import jobs
from ptfile.sources.jobs import Job, Progress, interleaved
from ptfile.sources.reader import SMALL_RECORD, Reader, is_small
from ptfile.sources.records import Record
from ptfile.tensors.base import Box, Tensor
from ptfile.tensors.chunked import ChunkedTensor
from ptfile.tensors.computed import CastTensor
from ptfile.tensors.grains import are_followed
from ptfile.tensors.quantized import QuantizedTensor
from ptfile.tensors.streaming import BLOCK, WIDEST_ITEM, Pass, blaming, check_amplification
from ptfile.tensors.strided import ArrayTensor, PackedTensor, StridedTensor, fills_record
from ptfile.tensors.ties import tie_groups
from ptfile.wording import option

PER_TENSOR, PER_CHANNEL, PER_CHANNEL_FRACTIONAL = range(3)
_TRUTH = b"\0" + b"\1" * 255


def digests(
    tensors: Mapping[str, Tensor], limits: Limits, threads: int | None, progress: Progress | None
) -> dict[str, str]:
    """By name, in hexadecimal. Tied tensors are read once, and every checksum is checked."""
    others = {name: tensor for name, tensor in tensors.items() if not _is_small_message(tensor)}
    small = {name: tensors[name] for name in tensors if name not in others} if others else tensors
    groups = tie_groups(others)
    messages = [_Message(others[names[0]]) for names in groups]
    parts = [part for message in messages for part in message.tensors]
    check_amplification(parts, limits)
    reading = Pass(parts, threads)
    records: list[Record] = list(map(attrgetter("storage"), small.values()))
    found = dict.fromkeys(records, "")

    users = Counter(record for part in parts for record in part._records(opened_only=True))
    apart: list[_Message] = []
    in_order: list[_Message] = []
    for message in messages:
        (apart if _can_go_apart(message.tensors[0], users) else in_order).append(message)
    total = sum(record.nbytes for record in found) + sum(part.nbytes for part in parts)
    later = sum(part.nbytes for message in in_order for part in message.tensors)
    # The largest begin first, so that none is left to end alone. The rest keep the file's order.
    apart.sort(key=lambda message: -(64 * message.tensors[0].nbytes // total))

    def tell(before: int, done: int, _: int) -> None:
        if progress:
            progress(before + done, total)

    sources = {record.source for record in found}
    if found or apart:
        work = chain(
            _record_jobs(small.values(), found), interleaved(m.jobs(reading) for m in apart)
        )
        count = jobs.thread_count(threads, remote=any(source.remote for source in sources))
        jobs.run(work, count, partial(tell, 0), total - later, ordered=False)
    rest = (job for message in in_order for job in message.jobs(reading))
    reading.run(rest, partial(tell, total - later), later)
    for source in sources:
        source.finish_check()

    by_name = dict(zip(small, map(found.__getitem__, records), strict=True))
    for names, message in zip(groups, messages, strict=True):
        by_name.update(dict.fromkeys(names, message.state.hexdigest()))
    return by_name


class _Message:
    """What is hashed for one tensor: its elements, and if it is quantized, what scales them."""

    def __init__(self, tensor: Tensor) -> None:
        if fault := _fault(tensor):
            raise tensor._blame(fault)
        self.state = sha256()
        self._numbers, scales = _quantization(tensor)
        stored = tensor._stored if isinstance(tensor, QuantizedTensor) else tensor._dense()
        self._spare_bits = -stored.size * stored.dtype._bits % 8
        self.tensors = [stored._raw(), *scales]
        if isinstance(tensor, QuantizedTensor):
            self.tensors = [part._copy() for part in self.tensors]
            for part in self.tensors:
                part._name = tensor._name

    def jobs(self, reading: Pass) -> Iterator[Job]:
        elements, *scales = self.tensors
        yield from reading.map((elements,), partial(self._elements, reading), self.state.update)
        if self._numbers:
            yield Job(0, lambda: self._numbers, self.state.update)
        for part in scales:
            yield from reading.map((part,), partial(reading.bytes, part), self.state.update)

    def _elements(self, reading: Pass, box: Box) -> bytes | memoryview:
        """Bits that are no part of any value are cleared."""
        elements = self.tensors[0]
        data = reading.bytes(elements, box)
        if elements.dtype.kind == "b":
            return bytes(data).translate(_TRUTH)
        if self._spare_bits and box[0].stop == elements.size:
            return bytes(data[:-1]) + bytes([data[-1] & 0xFF >> self._spare_bits])
        return data


def _fault(tensor: Tensor) -> Error | None:
    advice = f"so it has no digest; leave it out with {option('exclude')}"
    if tensor._is_meta:
        return UnsupportedError(f"it is a meta tensor, a shape without values, {advice}")
    is_made_of_others = tensor._parts() and not isinstance(tensor, QuantizedTensor | PackedTensor)
    if tensor.dtype.kind == "q" and is_made_of_others:
        return UnsupportedError(f"its quantized parts have scales of their own, {advice}")
    return tensor._fault()


def _quantization(tensor: Tensor) -> tuple[bytes, list[Tensor]]:
    """Scheme, axis, scales and zero points, all in float64: as bytes, and then as tensors."""
    if not isinstance(tensor, QuantizedTensor):
        return b"", []
    scale, zero = tensor._scale, tensor._zero_point
    if tensor.axis is None:
        return pack("<4d", PER_TENSOR, 0, scale, zero), []
    scheme = PER_CHANNEL_FRACTIONAL if zero.dtype.kind == "f" else PER_CHANNEL
    return pack("<2d", scheme, tensor.axis), [CastTensor(part, FLOAT64) for part in (scale, zero)]


def _can_go_apart(tensor: Tensor, users: Mapping[Record, int]) -> bool:
    """Whether it is worth a thread, and is read in small blocks that disturb no other's reading.

    The others cost more to read than to hash, and a `Pass` spreads the reading over threads.
    """
    is_stored = isinstance(tensor, StridedTensor | ArrayTensor | ChunkedTensor)
    if not is_stored or tensor.nbytes <= SMALL_RECORD or tensor._is_remote():
        return False
    records: list[Record] = blaming(tensor, list, tensor._records())  # it opens deferred chunks
    for record in records:
        if record.source.sequential or (not record.is_stored and users.get(record, 0) > 1):
            return False
    return are_followed(tensor._storage_orders(), tensor.shape, BLOCK // WIDEST_ITEM)


def _is_small_message(tensor: Tensor) -> bool:
    """Whether a tensor's record is small, and is the very bytes that are hashed for it."""
    if type(tensor) is not StridedTensor or tensor.dtype.kind == "b" or not fills_record(tensor):
        return False
    return is_small(tensor.storage) and not tensor.storage.source.sequential


def _record_jobs(tensors: Collection[Tensor], found: dict[Record, str]) -> Iterator[Job]:
    def deliver(record: Record, block: bytes, at: int) -> None:
        found[record] = sha256(block[at : at + record.nbytes]).hexdigest()

    def failed(record: Record, error: Error) -> None:
        raise next(tensor for tensor in tensors if tensor.storage is record)._blame(error)

    return Reader().neighbour_jobs(found, deliver, failed)
