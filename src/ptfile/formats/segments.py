"""The one way that a checkpoint is written: a format lists segments, and they are streamed out.

Listing the segments reads no tensor, and finds all that the format cannot hold.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from zlib_ng.zlib_ng import crc32, crc32_combine

from ptfile.errors import UnsupportedError
from ptfile.sources.jobs import Job, Progress
from ptfile.sources.output import Output
from ptfile.tensors.base import Array, Tensor, whole
from ptfile.tensors.runs import Formula, Run, find_formula, gather_runs, read_run
from ptfile.tensors.streaming import Pass
from ptfile.tensors.strided import ArrayTensor
from ptfile.text import quoted

Bytes: TypeAlias = bytes | bytearray | memoryview
Part: TypeAlias = bytes | bytearray | Tensor
Jobs: TypeAlias = Iterable[Job]
T = TypeVar("T")

LARGEST_FRAMED = 32 << 10


class Summed:
    """Segments whose CRC-32 is taken as they are written."""

    __slots__ = ("crc", "parts")

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts, self.crc = parts, 0


class Compressor(Protocol):
    def compress(self, data: Bytes, /) -> bytes: ...

    def flush(self) -> bytes: ...


class Compressed:
    """A part whose CRC-32 and compressed `size` are taken as it is written.

    In a plan and in the progress it counts as the bytes that go in.
    """

    __slots__ = ("compressor", "crc", "part", "size")

    def __init__(self, part: Part, compressor: Callable[[], Compressor]) -> None:
        self.part, self.compressor, self.crc, self.size = part, compressor, 0, 0


class Framed(NamedTuple):
    """Small tensors, which are read whole and written at once with what `frame` puts around them."""

    size: int
    tensors: Sequence[Tensor]
    frame: Callable[[Sequence[Bytes]], bytes]


class Spliced(NamedTuple):
    """A tensor's bytes in runs of equal length, each after a head. The last run may be shorter."""

    tensor: Tensor
    run: int
    heads: Sequence[bytes]


class Postponed(NamedTuple):
    """Bytes of known size that can be made only once all before them is written."""

    size: int
    make: Callable[[], bytes]


class Amendment(NamedTuple):
    """Bytes that replace those which were written `back` bytes earlier."""

    back: int
    make: Callable[[], bytes]


class Layouts(NamedTuple):
    """The same tensors in the same number of bytes, so that a plan holds for any output."""

    streamed: Sequence[Segment]
    amended: Callable[[], Sequence[Segment]]  # preferred, where the output can go back


Segment: TypeAlias = Part | Summed | Compressed | Framed | Spliced | Postponed | Amendment | Layouts


def cannot_hold(
    format: str, path: str, what: str, advice: str = "use the zip format"
) -> UnsupportedError:
    place = f" at {quoted(path)}" if path else ""
    return UnsupportedError(f"{format} cannot hold {what}{place}", advice=advice)


def size_of(segment: Segment) -> int:
    if isinstance(segment, Tensor):
        return segment.nbytes
    if isinstance(segment, Summed):
        return sum(map(size_of, segment.parts))
    if isinstance(segment, Layouts):
        return sum(map(size_of, segment.streamed))
    if isinstance(segment, Amendment):
        return 0
    if isinstance(segment, Spliced):
        return segment.tensor.nbytes + sum(map(len, segment.heads))
    if isinstance(segment, Compressed):
        return size_of(segment.part)
    return segment.size if isinstance(segment, Framed | Postponed) else len(segment)


def tensors_in(segments: Iterable[Segment]) -> Iterator[Tensor]:
    for segment in segments:
        if isinstance(segment, Tensor):
            yield segment
        elif isinstance(segment, Summed):
            yield from tensors_in(segment.parts)
        elif isinstance(segment, Layouts):
            yield from tensors_in(segment.streamed)
        elif isinstance(segment, Framed):
            yield from segment.tensors
        elif isinstance(segment, Spliced):
            yield segment.tensor
        elif isinstance(segment, Compressed):
            yield from tensors_in([segment.part])


def write(
    segments: Sequence[Segment], output: Output, threads: int | None, progress: Progress | None
) -> None:
    """Write, and check the CRC of every record that was read on the way."""
    tensors = list(tensors_in(segments))
    arrays = _little_endian_arrays(tensors)
    stored = [tensor for tensor in tensors if tensor not in arrays]
    total, reading = sum(map(size_of, segments)), Pass(stored, threads)
    output.reserve(total)

    def jobs(part: Part, produce: Callable[[Bytes], T], consume: Callable[[T], object]) -> Jobs:
        if not isinstance(part, Tensor):
            return [Job(len(part), partial(produce, part), consume)]
        data = part._raw()
        return reading.map((data,), lambda box: produce(reading.bytes(data, box)), consume)

    def whole_bytes(tensor: Tensor) -> Bytes:
        if tensor in arrays:
            return arrays[tensor].tobytes()
        data = tensor._raw()
        return reading.bytes(data, whole(data.shape))

    def read_small(tensors: Iterable[Tensor], formulas: dict[Tensor, Formula]) -> list[Bytes]:
        found = read_run(formulas, reading.reader)
        return [found.get(tensor) or whole_bytes(tensor) for tensor in tensors]

    def joined(run: Run[Any]) -> bytes:
        return b"".join(read_small(run.items, run.formulas))

    def framed(segment: Framed) -> bytes:
        formulas = {t: f for t in segment.tensors if (f := find_formula(t))} if stored else {}
        return segment.frame(read_small(segment.tensors, formulas))

    def write_framed(segment: Framed, _: None) -> None:
        output.write(framed(segment))

    def write_summed(summed: Summed, block: tuple[Bytes, int]) -> None:
        summed.crc = crc32_combine(summed.crc, block[1], len(block[0]))
        output.write(block[0])

    def write_postponed(segment: Postponed, _: None) -> None:
        output.write(segment.make())

    def amend(segment: Amendment, _: None) -> None:
        output.amend(segment.back, segment.make())

    def all_jobs(listed: Sequence[Segment]) -> Iterator[Job]:
        for segment in gather_runs(listed, _list_bare_tensor):
            if isinstance(segment, Run):
                yield Job(segment.size, partial(joined, segment), output.write)
            elif isinstance(segment, Layouts):
                yield from all_jobs(segment.amended() if output.can_amend() else segment.streamed)
            elif isinstance(segment, Amendment):
                yield Job(0, None, partial(amend, segment))
            elif isinstance(segment, Postponed):
                yield Job(segment.size, None, partial(write_postponed, segment))
            elif isinstance(segment, Framed) and stored:
                yield Job(segment.size, partial(framed, segment), output.write)
            elif isinstance(segment, Framed):  # with nothing to read, threads only pass the GIL
                yield Job(segment.size, None, partial(write_framed, segment))
            elif isinstance(segment, Spliced):
                yield from jobs(segment.tensor, _as_it_is, _Splicer(segment, output).write)
                yield Job(sum(map(len, segment.heads)), None)  # for the progress alone
            elif isinstance(segment, Summed):
                for part in segment.parts:
                    yield from jobs(part, _with_crc, partial(write_summed, segment))
            elif isinstance(segment, Compressed):
                squeezer = _Squeezer(segment, output)
                yield from jobs(segment.part, _as_it_is, squeezer.write)
                yield Job(0, None, squeezer.finish)
            else:
                yield from jobs(segment, _as_it_is, output.write)

    reading.run(all_jobs(segments), progress, total)


class _Splicer:
    """The tensor is read in the blocks that suit it, wherever the runs end."""

    def __init__(self, segment: Spliced, output: Output) -> None:
        self._segment, self._output, self._written = segment, output, 0

    def write(self, block: Bytes) -> None:
        rest = memoryview(block)
        while rest:
            index, within = divmod(self._written, self._segment.run)
            if not within:
                self._output.write(self._segment.heads[index])
            length = min(self._segment.run - within, len(rest))
            self._output.write(rest[:length])
            rest, self._written = rest[length:], self._written + length


class _Squeezer:
    """Its compressor is large, so it lives only from the first block to the last."""

    def __init__(self, segment: Compressed, output: Output) -> None:
        self._segment, self._output = segment, output
        self._compressor: Compressor | None = None

    def write(self, block: Bytes) -> None:
        self._compressor = self._compressor or self._segment.compressor()
        self._segment.crc = crc32(block, self._segment.crc)
        self._emit(self._compressor.compress(block))

    def finish(self, _: None) -> None:
        self._emit((self._compressor or self._segment.compressor()).flush())
        self._compressor = None

    def _emit(self, data: bytes) -> None:
        self._segment.size += len(data)
        self._output.write(data)


def _list_bare_tensor(segment: Segment) -> Sequence[Tensor]:
    """List the segment itself if it is a tensor. Only those can be joined with nothing between."""
    return (segment,) if isinstance(segment, Tensor) else ()


def _little_endian_arrays(tensors: Sequence[Tensor]) -> dict[Tensor, Array]:
    """Those whose bytes are at hand, with no reading."""
    if sys.byteorder != "little":
        return {}
    return {t: t.array for t in tensors if type(t) is ArrayTensor and t.array.dtype.isnative}


def _as_it_is(data: Bytes) -> Bytes:
    return data


def _with_crc(data: Bytes) -> tuple[Bytes, int]:
    return data, crc32(data)
