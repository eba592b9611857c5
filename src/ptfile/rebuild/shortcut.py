"""Reads the opcodes of a whole tensor at once, where they are the run that `torch.save` writes.

What the run means is worked out by the general constructors the first time it is seen with a
given dtype and view, and cached. The result is the tree that the general loop would give.
"""

from __future__ import annotations

import re
from functools import cache
from struct import Struct
from typing import Any

from ptfile.errors import Error
from ptfile.pickling.machine import MALFORMED, SKIPPED, Machine
from ptfile.pickling.opaque import is_global
from ptfile.rebuild.host import Host
from ptfile.rebuild.tensors import REBUILD_V2, storage_dtype
from ptfile.tensors.base import checked_index, checked_indexes, checked_shape
from ptfile.tensors.strided import StridedTensor, check_view

_GET, _PUT, _INT = rb"(?:h.|j....)", rb"r(....)", rb"(?:K.|M..|J....)"
_TUPLE = rb"(?:%b\x85|%b{2}\x86|%b{3}\x87|\(%b{4,8}t)" % (_INT, _INT, _INT, _INT)
_KEY = b"|".join(rb"\x%02x\0\0\0\d{%d}" % (n, n) for n in (*range(1, 8), 14, 15))
_EIGHT_INDEXES, _INDEX = Struct("<8I"), Struct("<I")


@cache
def _run_pattern() -> re.Pattern[bytes]:
    run = [
        rb"(%b\(\(%b%b)" % (_GET, _GET, _GET),  # the function, "storage" and the storage class
        rb"X(%b)%b" % (_KEY, _PUT),
        rb"(%b%bN?t)%b" % (_GET, _INT, _PUT),  # location and count end the storage id
        rb"(Q%b%b)%b" % (_INT, _TUPLE, _PUT),  # offset and shape
        rb"(%b)%b" % (_TUPLE, _PUT),  # strides
        rb"([\x88\x89]%b\)R)%b" % (_GET, _PUT),  # requires_grad and empty hooks
        rb"t%bR%b" % (_PUT, _PUT),
    ]
    return re.compile(b"".join(run), re.DOTALL)


def read_tensors(host: Host, machine: Machine, data: bytes, start: int, pos: int) -> int:
    """Read the tensor whose function was just pushed, and any `name: tensor` pairs after it."""
    stack, memo, meanings = machine.stack, machine.memo, machine.shortcut_cache
    match, indexes, record_of = _run_pattern().match, _EIGHT_INDEXES.pack, host.record
    pending, limits, end = host.pending, host.limits, machine.stream.end
    name: str | None = None
    while found := match(data, start, end):
        head, key, p1, place, p2, shape, p3, strides, p4, tail, p5, p6, p7 = found.groups()
        # Each object of the run must go to the next free memo slot, or one could be overwritten.
        n = len(memo)
        if name is None:
            slots = _INDEX.pack(n - 1) + p1
            n -= 1
        else:
            slots = data[start - 4 : start] + p1
        expected = indexes(n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6, n + 7)
        if b"".join((slots, p2, p3, p4, p5, p6, p7)) != expected:
            break
        signature = (head, place, shape, strides, tail)
        meaning = meanings.get(signature)
        if meaning is None:
            meaning = meanings[signature] = _meaning(machine, b"".join(signature))
        if not meaning:
            break
        nbytes, dtype, shape, strides, offset, device, requires_grad = meaning
        key = key[4:].decode()
        record = record_of(key, nbytes, dtype.itemsize)
        tensor = StridedTensor(
            record, dtype, shape, strides, offset, pending, device, requires_grad, limits
        )
        if name is None:
            stack[-1] = tensor
            memo += (key, SKIPPED, shape, strides, SKIPPED, SKIPPED, tensor)
        else:
            stack += (name, tensor)
            memo += (name, key, SKIPPED, shape, strides, SKIPPED, SKIPPED, tensor)
        pos = found.end()
        # BINUNICODE of under 256 bytes, then LONG_BINPUT, then another run?
        if pos + 300 > end or data[pos] != 0x58 or data[pos + 2 : pos + 5] != b"\0\0\0":
            break
        start = pos + 10 + data[pos + 1]
        if data[start - 5] != 0x72:
            break
        try:
            name = data[pos + 5 : start - 5].decode()
        except UnicodeDecodeError:
            break
    return pos


def _meaning(machine: Machine, opcodes: bytes) -> Any:
    """What a run says apart from its key; nothing, if the general loop must judge it."""
    try:
        values: list[Any] = []
        for token in re.findall(rb"h.|j....|K.|M..|J....|.", opcodes, re.DOTALL):
            number = int.from_bytes(token[1:], "little", signed=token[0] == 0x4A)
            if len(token) > 1:
                values.append(machine._get(number) if token[0] in b"hj" else number)
            elif token in b"Q\x85\x86\x87t\x88\x89":
                values.append(token)
        return _interpret(*values)
    except (Error, *MALFORMED):
        return ()


def _interpret(function: Any, tag: Any, class_: Any, device: Any, count: Any, *rest: Any) -> Any:
    _, _, offset, *numbers, flag, hooks = rest
    split = next(index for index, value in enumerate(numbers) if type(value) is bytes)
    shape = checked_shape(numbers[:split])
    strides = checked_indexes(numbers[split + 1 : -1], "strides")
    dtype, count = storage_dtype(class_), checked_index(count, "storage size")
    check_view(shape, strides, checked_index(offset, "offset"), count)
    is_usual = (
        is_global(function)
        and function.class_ == REBUILD_V2
        and is_global(hooks)
        and hooks.class_ == "collections.OrderedDict"
        and type(tag) is type(device) is str
        and tag == "storage"
        and dtype._bits >= 8
    )
    meaning = (count * dtype.itemsize, dtype, shape, strides, offset, device, flag == b"\x88")
    return meaning if is_usual else ()
