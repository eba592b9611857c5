"""`GuardedFile`: all that libhdf5 sees of a source. Its reads are charged, and its errors become ours.

libhdf5 reads each structure from its first byte. So those that it would walk for ever are checked
here on their way to it. The layouts are in the HDF5 File Format Specification, II.A and III.A to E.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ptfile.budget import HELD_BYTES
from ptfile.errors import CorruptError, Error, NotACheckpointError
from ptfile.formats.contract import ReaderContext
from ptfile.formats.magic import HDF5_MAGIC
from ptfile.sources.base import Source
from ptfile.text import shorten

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

READ_COST, ENTRY_COST = 100, 20
LEAST_USER_BLOCK = 512
END_OF_FREE_LIST = 1
UNKNOWN_END = 1 << 64
# What h5py makes of libhdf5's errors.
_H5PY_ERRORS = (OSError, RuntimeError, LookupError, ValueError, TypeError, ArithmeticError)


def find_superblock(source: Source, reach: int) -> int | None:
    offset = 0
    while offset <= reach:
        if source.peek(offset, len(HDF5_MAGIC)) == HDF5_MAGIC:
            return offset
        offset = 2 * offset or LEAST_USER_BLOCK
    return None


def number_at(data: bytes, at: int, size: int) -> int:
    return int.from_bytes(data[at : at + size], "little")


class GuardedFile:
    """It begins at the superblock, from which addresses count.

    It has the size that the superblock states, so that what is left of a cut file can be read.
    """

    def __init__(self, source: Source, opening: ReaderContext) -> None:
        self.source, self.name, self.work = source, source.name, opening.work
        if (start := find_superblock(source, source.size)) is None:
            raise NotACheckpointError("this is not an HDF5 file", file=source.name)
        if source.size == len(HDF5_MAGIC):
            raise NotACheckpointError("this is an HDF5 signature and no more", file=source.name)
        self.start, self._position = start, 0
        self.chunk_rank = 0  # of the dataset whose index is being read
        self.last_read = 0
        self._failure: BaseException | None = None
        self._parents: dict[int, int | None] = {}  # of B-tree nodes
        self._strings_wanted = self._longest_string = 0
        self.end = UNKNOWN_END
        self._read_superblock()

    def _read_superblock(self) -> None:
        version = self.bytes_at(8, 1)[0]
        self.address_size, self.length_size = self.bytes_at(13 if version < 2 else 9, 2)
        if version > 3 or not {self.address_size, self.length_size} <= {2, 4, 8}:
            problem = "its HDF5 superblock is damaged, or of an unknown version"
            raise CorruptError(problem, file=self.name)
        width = self.address_size
        self.reference_size = 8 + width  # of a string of variable length
        fields = self.bytes_at((24, 28, 12, 12)[version], 6 * width)
        self.end = self.start + number_at(fields, 2 * width, width) - number_at(fields, 0, width)
        self.root_address = number_at(fields, (5 if version < 2 else 3) * width, width)

    def bytes_at(self, address: int, length: int) -> bytes:
        if self.start + address + length > max(self.end, self.source.size):
            raise CorruptError("its HDF5 structure is damaged: it points past the end of the file")
        self.source.require(self.start + address + length)
        self.work.spend(READ_COST + length // HELD_BYTES)
        return self.source.read(self.start + address, length)

    @contextmanager
    def translating(self) -> Iterator[None]:
        """For calls of h5py, which may wrap or replace what a read has raised."""
        try:
            yield
        except Error as error:
            raise error._at(file=self.name) from None
        except (*_H5PY_ERRORS, MemoryError, SystemError) as error:
            if isinstance(self._failure, Error):
                raise self._failure._at(file=self.name) from None
            if self._failure:
                raise self._failure from None
            said = shorten(str(error.args[0] if error.args else type(error).__name__), 200)
            raise CorruptError(f"its HDF5 structure is damaged: {said}", file=self.name) from None
        finally:
            self._failure = None

    @contextmanager
    def reading_strings(self, count: int) -> Iterator[None]:
        """Each string of variable length is a reference, and all may be to the longest there is.

        This also covers the attributes that lie in a heap, where `headers` does not look.
        """
        self._strings_wanted = count
        try:
            self._check_strings()
            yield
        finally:
            self._strings_wanted = 0

    def _check_strings(self) -> None:
        if (most := self._strings_wanted * self._longest_string // HELD_BYTES) > self.work.left:
            self.work.spend(most)

    # What h5py asks of a file object.

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self.end - self.start)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        address = self.last_read = self._position
        try:
            data = self.bytes_at(address, max(min(size, self.end - self.start - address), 0))
            if data.startswith(b"GCOL\1"):
                self._check_global_heap(address)
            elif data.startswith(b"HEAP\0"):
                self._check_local_heap(data)
            elif data.startswith((b"TREE\0", b"TREE\1")):
                self._check_tree_node(address, data)
        except BaseException as error:
            self._failure = error
            raise
        self._position += len(data)
        return data

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer).cast("B")
        view[:] = self.read(len(view)).ljust(len(view), b"\0")
        return len(view)

    # The structures.

    def _check_global_heap(self, address: int) -> None:
        header = 16  # of the heap and of each object, padded
        heap = self.bytes_at(
            address, number_at(self.bytes_at(address, header), 8, self.length_size)
        )
        at = header
        while at + header <= len(heap):
            self.work.spend(ENTRY_COST)
            size, is_free_space = (
                number_at(heap, at + 8, self.length_size),
                not number_at(heap, at, 2),
            )
            step = size if is_free_space else header + (size + 7) // 8 * 8
            if step < header or at + step > len(heap):
                raise damaged("heap of strings", address)
            if not is_free_space:
                self._longest_string = max(self._longest_string, size)
            at += step
        self._check_strings()

    def _check_local_heap(self, header: bytes) -> None:
        width = self.length_size
        size, free = number_at(header, 8, width), number_at(header, 8 + width, width)
        address = number_at(header, 8 + 2 * width, self.address_size)
        if self.start + address + size > self.end:
            raise damaged("heap of names", address)
        seen = set()
        while free != END_OF_FREE_LIST and free < size:
            if free in seen:
                raise damaged("heap of names", address)
            seen.add(free)
            free = number_at(self.bytes_at(address + free, width), 0, width)

    def _check_tree_node(self, address: int, node: bytes) -> None:
        """With one parent each, and none for a root, nodes form neither a cycle nor a web."""
        is_of_chunks, level, count = node[4], number_at(node, 5, 1), number_at(node, 6, 2)
        self._parents.setdefault(address, None)
        if is_of_chunks and not level:
            return
        key = 16 + 8 * self.chunk_rank if is_of_chunks else self.length_size
        first, step = 8 + 2 * self.address_size + key, key + self.address_size
        self.work.spend(ENTRY_COST * count)
        children = {number_at(node, first + i * step, self.address_size) for i in range(count)}
        parents = {self._parents.setdefault(child, address) for child in children}
        if len(children) < count or parents - {address}:
            raise damaged("B-tree", address)


def damaged(what: str, address: int) -> Error:
    return CorruptError(f"its HDF5 structure is damaged: the {what} at address {address}")
