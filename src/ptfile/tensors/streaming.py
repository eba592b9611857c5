"""`Pass`: the one loop over boxes. It cuts tensors into blocks, so their size does not matter."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from math import prod
from typing import TypeVar

from ptfile.budget import Budget
from ptfile.dtypes import swap_unit
from ptfile.errors import Error
from ptfile.limits import Limits, exceeded
from ptfile.sources import jobs
from ptfile.sources.base import Source
from ptfile.sources.jobs import Job, Progress
from ptfile.sources.reader import REMOTE_PIECE, SMALL_RECORD, TINY_RECORD, PassCache, Reader
from ptfile.sources.records import Record
from ptfile.tensors.base import Array, Box, StorageOrder, Tensor, whole
from ptfile.tensors.chunked import DeferredTensor
from ptfile.tensors.grains import are_followed, boxes, evened, has_long_strips, tiles
from ptfile.tensors.spooling import CopyingReader, Spool
from ptfile.tensors.strided import views_in

BLOCK = 2 << 20  # stays in the cache from the read to the write
BLOCK_ACROSS = 20 << 20  # against the grain, a block costs a read for each stored row or tile
MOST_THREADS = 4  # each holds a block and its intermediates
WIDEST_ITEM = 16  # working bytes an element, of any kind
T = TypeVar("T")


class _SpooledCopies(threading.local):
    """The spooled copies that stand in for the tensors of the job that this thread is on."""

    def __init__(self) -> None:
        self.of: dict[Tensor, Tensor] = {}


class Pass:
    """One pass over many tensors, with every CRC on the way checked by the end."""

    def __init__(self, tensors: Iterable[Tensor], threads: int | None) -> None:
        self._owners: dict[Record, Tensor] = {}
        self._spools: set[Spool] = set()
        self._copies = _SpooledCopies()
        remote, in_order, sizes = False, False, []
        sharers: dict[Record, list[Tensor]] = {}
        self._sources: set[Source] = set()
        tensors = list(tensors)
        for tensor in tensors:
            remote = remote or tensor._is_remote()
            for record in tensor._records(opened_only=True):
                if record in self._owners:
                    sharers.setdefault(record, [self._owners[record]]).append(tensor)
                    continue
                self._sources.add(record.source)
                sizes.append(record.nbytes)
                in_order = in_order or not record.is_stored
                if record.nbytes > TINY_RECORD or record.has_own_checksum:  # else none will ask
                    self._owners[record] = tensor
        reread = {record for record, users in sharers.items() if _is_reread(record, users)}
        self.reader = CopyingReader(reread, threads) if reread else Reader()
        self._kept = self.reader.kept = PassCache()
        self._plain_block = REMOTE_PIECE // 2 if remote else BLOCK
        self._threads = jobs.thread_count(threads, remote=remote)
        if not remote:
            are_tiny = (
                sum(sizes) < TINY_RECORD * len(sizes) if sizes else _has_small_chunks(tensors)
            )
            self._threads = 1 if in_order or are_tiny else min(self._threads, MOST_THREADS)
        elif len(sizes) > 16:
            for source in self._sources:
                source.expect_many_reads()

    def map(
        self,
        tensors: Sequence[Tensor],
        produce: Callable[[Box], T],
        consume: Callable[[T], object],
        *,
        any_order: bool = False,
        box_size: int = 0,
    ) -> Iterable[Job]:
        """Jobs over the boxes in which tensors of one shape can be read side by side.

        `produce` runs on any thread, and `consume` gets its results one by one: in C order,
        unless `any_order` lets the boxes follow the storage. With a `box_size`, in elements, the
        boxes depend on nothing but the shape.
        """
        shape, width = tensors[0].shape, sum([tensor.dtype.itemsize for tensor in tensors])
        size = prod(shape)
        small = box_size or self._plain_block // (len(tensors) * WIDEST_ITEM)
        if 0 < size <= small:  # most tensors, by far
            work: Iterable[Job] = [Job(size * width, partial(produce, whole(shape)), consume)]
        else:
            work = self._cut(tensors, produce, consume, any_order, box_size)
        if all(tensor.storage is not None for tensor in tensors):
            return work
        return chain(work, [Job(0, None, partial(self._let_go, tensors))])

    def _let_go(self, tensors: Sequence[Tensor], _: None) -> None:
        if self._kept:
            self._kept.drop(_with_parts(tensors))

    def _cut(
        self,
        tensors: Sequence[Tensor],
        produce: Callable[[Box], T],
        consume: Callable[[T], object],
        any_order: bool,
        box_size: int,
    ) -> Iterator[Job]:
        shape, width = tensors[0].shape, sum([tensor.dtype.itemsize for tensor in tensors])
        working = len(tensors) * max(tensor._cost().item_bytes for tensor in tensors)
        most = box_size or max(self._plain_block // working, 1)
        grains = {}
        # A tensor with a fault is read plainly, which raises it.
        if prod(shape) > most and not any(tensor._fault() for tensor in tensors):
            grains = {tensor: blaming(tensor, self._storage_orders, tensor) for tensor in tensors}
        orders = {tuple((grain.box, grain.axes) for grain in found) for found in grains.values()}
        spools: dict[Tensor, Spool] = {}
        is_large = False
        if all(are_followed(found, shape, most) for found in grains.values()):
            cuts = boxes(shape, most)
        elif any_order and len(orders) == 1:
            cuts = tiles(grains[tensors[0]], most)
        else:
            # A tensor that is neither spooled nor computed is held once, so its strips are longer.
            is_large, is_computed = True, any(tensor._parts() for tensor in tensors)
            most = evened(shape, max((1 if is_computed else 2) * BLOCK_ACROSS // working, 1))
            if any(_needs_spool(tensor, found, most) for tensor, found in grains.items()):
                most = evened(shape, max(BLOCK_ACROSS // working, 1))
            most = box_size or most
            for tensor, found in grains.items():
                if _needs_spool(tensor, found, most):
                    spools[tensor] = spool = self._spool(tensor, found)
                    in_turn = _is_sequential(tensor)
                    for tile in spool.tiles:
                        job = _job(0, partial(spool.store, tile), None, in_turn)
                        yield job._replace(alone=True, is_large=True)
            cuts, produce = boxes(shape, most), partial(self._across, spools, produce)
        in_turn = any(_is_sequential(tensor) for tensor in grains if tensor not in spools)
        for box in cuts:
            job = _job(prod(map(len, box)) * width, partial(produce, box), consume, in_turn)
            yield job._replace(is_large=True) if is_large else job
        for spool in spools.values():
            yield Job(0, None, partial(self._close, spool), alone=True)

    def _storage_orders(self, tensor: Tensor) -> list[StorageOrder]:
        if tensor._is_remote():  # chunks are opened to be asked, and each waits on the network
            opening = (Job(0, part._storage_orders, alone=True) for part in _leaves(tensor))
            jobs.run(opening, self._threads, ordered=False)
        return tensor._storage_orders()

    def _spool(self, tensor: Tensor, grains: list[StorageOrder]) -> Spool:
        copies = 2 if tensor._parts() else 1  # of a tile that are held at once
        most = max(BLOCK_ACROSS // copies // tensor._cost().item_bytes, 1)
        spool = Spool(tensor, tiles(grains, most), partial(self.bytes, tensor))
        self._spools.add(spool)
        return spool

    def _close(self, spool: Spool, _: None = None) -> None:
        spool.close()
        self._spools.remove(spool)

    def _across(self, spools: dict[Tensor, Spool], produce: Callable[[Box], T], box: Box) -> T:
        self._copies.of = {tensor: spool.copy() for tensor, spool in spools.items()}
        try:
            return produce(box)
        finally:
            self._copies.of = {}

    def values(self, tensor: Tensor, box: Box) -> Array:
        """A native, C-contiguous array, which must not be changed."""
        return blaming(tensor, self._copies.of.get(tensor, tensor)._borrow, box, self.reader)

    def bytes(self, tensor: Tensor, box: Box) -> bytes | memoryview:
        """Little-endian and in C order. Where they are stored so, NumPy is not needed."""
        held = self._copies.of.get(tensor, tensor)
        try:
            if place := held._stored_at(box):
                return self.reader.read(*place, prod(map(len, box)) * tensor.dtype.itemsize)
            from ptfile.kernels.arrays import bytes_of, swap_bytes

            if sys.byteorder == "little" or swap_unit(tensor.dtype) == 1:
                return bytes_of(held._borrow(box, self.reader))
            array = held._read(box, self.reader)
            swap_bytes(array, tensor.dtype)
            return bytes_of(array)
        except Error as error:
            raise tensor._blame(error) from None

    def run(self, work: Iterable[Job], progress: Progress | None = None, total: int = 0) -> None:
        """Run the jobs, and then check the rest of each record of which they read a part."""
        _have_malloc_keep_blocks()
        try:
            jobs.run(work, self._threads, progress, total)
        finally:
            for spool in list(self._spools):
                self._close(spool)
        for record in self.reader.unfinished():
            if record in self._owners:
                blaming(self._owners[record], self.reader.finish, record, self._threads)
            else:
                self.reader.finish(record, self._threads)
        for source in self._sources:
            source.finish_check()


@cache
def _have_malloc_keep_blocks() -> None:
    """Once it has freed this much, glibc keeps freed blocks for the next, and faults in no new."""
    bytes(8 * BLOCK)


def _has_small_chunks(tensors: Iterable[Tensor]) -> bool:
    """Whether opening the chunks, which is Python's work, takes longer than reading them."""
    leaves = (leaf for tensor in tensors for leaf in _leaves(tensor))
    sizes = [leaf.nbytes for leaf in leaves if isinstance(leaf, DeferredTensor)]
    return sum(sizes) < SMALL_RECORD * len(sizes)


def _is_reread(record: Record, tensors: list[Tensor]) -> bool:
    """Whether a record that is slow to get lies under many views, as a matrix under its columns."""
    if record.nbytes <= TINY_RECORD or record.error or record.is_at_hand():
        return False
    views = [view for tensor in dict.fromkeys(tensors) for view in views_in(tensor)]
    spans = [view._span() for view in views if view.storage is record]
    return sum(stop - start for start, stop in spans) > record.nbytes


def _needs_spool(tensor: Tensor, grains: list[StorageOrder], most_elements: int) -> bool:
    """Whether boxes in C order would read its bytes again and again, or a few at a time."""
    return not (
        next(tensor._records(), None) is None
        or are_followed(grains, tensor.shape, most_elements)
        or has_long_strips(grains, tensor.shape, most_elements)
    )


def _is_sequential(tensor: Tensor) -> bool:
    """Whether a read that overtakes another restarts a stream, or evicts what the other needs."""
    records = tensor._records(opened_only=True)  # a chunk that is not open yet answers for itself
    return tensor._wants_boxes_in_order() or any(
        not record.is_stored or record.source.sequential for record in records
    )


def _job(
    size: int, produce: Callable[[], T], consume: Callable[[T], object] | None, in_turn: bool
) -> Job:
    """A job that produces on any thread or, with `in_turn`, only after all the jobs before it."""
    if not in_turn:
        return Job(size, produce, consume)

    def both(_: None) -> None:
        result = produce()
        if consume:
            consume(result)

    return Job(size, None, both)


def _with_parts(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        yield tensor
        yield from _with_parts(tensor._parts())


def _leaves(tensor: Tensor) -> Iterator[Tensor]:
    if not tensor._parts():
        yield tensor
    for part in tensor._parts():
        yield from _leaves(part)


def blaming(tensor: Tensor, read: Callable[..., T], *args: object) -> T:
    try:
        return read(*args)
    except Error as error:
        raise tensor._blame(error) from None


def check_amplification(tensors: Iterable[Tensor], limits: Limits) -> None:
    """Refuse to stream far more bytes than are stored: stride 0 and aliases cost a file nothing."""
    given = list(tensors)
    wanted, stored, pending = sum([tensor.nbytes for tensor in given]), 0, given.copy()

    def count_packed() -> int:
        """What was decompressed may be streamed once, but only the file's own bytes buy more."""
        return min(stored, limits.file_bytes or stored) if isinstance(limits, Budget) else stored

    def is_too_much() -> bool:
        return wanted > limits.view_bytes + stored + (limits.expansion - 1) * count_packed()

    seen: set[Record | Tensor] = set()
    is_unpaid = is_too_much()
    while pending:
        tensor = pending.pop()
        holder: Record | Tensor | None = tensor.storage
        if holder is not None:
            try:
                tensor._check_size(prod(tensor.shape))
            except Error as error:
                raise tensor._blame(error) from None
        elif tensor not in seen:
            pending += (parts := tensor._parts())
            if tensor._outgrows_parts or not parts:
                holder = tensor
            elif len(parts) > 1:  # going through one part again costs less than a note
                seen.add(tensor)
        # Once enough is stored, only a tensor needs a note, which keeps it from a second walk.
        if holder is not None and (is_unpaid or holder is tensor) and holder not in seen:
            seen.add(holder)
            stored += holder.nbytes
            is_unpaid = is_too_much()
    if is_unpaid:
        problem = f"{count_packed():,} stored bytes would become {wanted:,}"
        largest = max(given, key=lambda tensor: tensor.nbytes)
        raise largest._blame(exceeded(limits, "view_bytes", problem))
