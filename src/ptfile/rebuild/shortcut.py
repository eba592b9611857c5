"""Reads the opcodes of a whole tensor at once, where they are the run that `torch.save` writes.

What the run means is worked out by the general constructors the first time it is seen with a
given dtype and view, and cached. The result is the tree that the general loop would give.
"""

from __future__ import annotations

import re
from functools import cache
from struct import Struct
from typing import Any

from ptfile.dtypes import DType
from ptfile.errors import Error
from ptfile.pickling.machine import MALFORMED, SKIPPED, Machine
from ptfile.pickling.opaque import is_global
from ptfile.rebuild.container import ContainerDialect
from ptfile.rebuild.tensors import REBUILD_V2, storage_dtype
from ptfile.tensors.base import Shape, check_view, checked_index, checked_indexes, checked_shape
from ptfile.tensors.strided import StridedTensor

_GET, _PUT, _INT = rb"(?:h.|j....)", rb"r....", rb"(?:K.|M..|J....)"
_TUPLE = rb"(?:%b\x85|%b{2}\x86|%b{3}\x87|\(%b{4,8}t)" % (_INT, _INT, _INT, _INT)
_KEY = b"|".join(rb"\x%02x\0\0\0\d{%d}" % (n, n) for n in (*range(1, 8), 14, 15))
_INDEX = Struct("<I")
MARGIN = 600  # a name and a run are shorter, so neither can cross the end of the data

# nbytes, dtype, itemsize, shape, strides, offset, device, requires_grad
_Meaning = tuple[int, DType, int, Shape, Shape, int, str, bool]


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


class _OpcodeRun:
    """One form of run: its fixed bytes, between which the key and the memo slots go.

    What follows the key is compared as one number, `tail + n * ones`, where n is the name's slot.
    """

    __slots__ = ("form", "successor")

    def __init__(self, key_length: int, parts: tuple[bytes, ...], meaning: _Meaning) -> None:
        head = parts[0] + b"X" + _INDEX.pack(key_length)
        tail, ones = b"", 0
        for slot, part in enumerate((b"", *parts[1:], b"t", b"R"), start=1):
            tail += part + b"r"
            ones += 1 << 8 * len(tail)
            tail += _INDEX.pack(slot)
        # From the name's slot to the opcode after the run, and the length if that is a text's.
        layout = Struct(f"<I{len(head)}s{key_length}s{len(tail)}sBI")
        size = len(head) + key_length + len(tail)
        spelling = (layout.unpack_from, size, head, int.from_bytes(tail, "little"), ones)
        self.form: tuple[Any, ...] = (*spelling, *meaning)
        self.successor = self  # layers repeat, so the form that came next last time is tried first


def _recognise(machine: Machine, data: bytes, start: int) -> _OpcodeRun | None:
    if (found := _run_pattern().match(data, start)) is None:
        return None
    head, key, *rest = found.groups()
    form, known = (len(key) - 4, head, *rest), machine.shortcut_cache
    if form not in known:
        meaning = _meaning(machine, b"".join((head, *rest)))
        known[form] = _OpcodeRun(len(key) - 4, (head, *rest), meaning) if meaning else None
    run: _OpcodeRun | None = known[form]
    return run


def read_tensors(
    container: ContainerDialect, machine: Machine, data: bytes, start: int, pos: int
) -> int:
    """Read the tensor whose function was just pushed, and any `name: tensor` pairs after it."""
    stack, memo, last_name = machine.stack, machine.memo, machine.stream.end - MARGIN
    record_of, pending, limits = container.record, container.pending, container.limits
    run = last = _recognise(machine, data, start) if 4 <= start < last_name else None
    name: str | None = None
    n, is_guess, unpacked = len(memo) - 1, False, None
    # Calling the class would enter the interpreter anew, which takes as long as the rest of it.
    allocate, initialise, as_number = object.__new__, StridedTensor.__init__, int.from_bytes
    while run and last:
        if run is not unpacked:
            unpacked = run
            (
                unpack, size, head, tail, ones,
                nbytes, dtype, itemsize, shape, strides, offset, device, requires_grad,
            ) = run.form  # fmt: skip
        slot, before, key, after, opcode, length = unpack(data, start - 4)
        # Slot n is the name's. The rest must follow it, or an entry could be overwritten.
        if not (
            (slot == n or name is None)
            and before == head
            and as_number(after, "little") == tail + n * ones
            and key.isdigit()
        ):
            run = _recognise(machine, data, start) if is_guess else None
            is_guess = False
            continue
        text = key.decode()
        record = record_of(text, nbytes, itemsize)
        tensor = allocate(StridedTensor)
        initialise(
            tensor, record, dtype, shape, strides, offset, pending, device, requires_grad, limits
        )
        if name is None:
            stack[-1] = tensor
            memo += (text, SKIPPED, shape, strides, SKIPPED, SKIPPED, tensor)
        else:
            stack.append(name)
            stack.append(tensor)
            memo += (name, text, SKIPPED, shape, strides, SKIPPED, SKIPPED, tensor)
            last.successor = run
        last = run
        pos, run, is_guess = start + size, run.successor, True
        # Does a short BINUNICODE follow, and then LONG_BINPUT?
        if pos > last_name or opcode != 0x58 or length > 255:
            break
        start, n = pos + 10 + length, n + 8
        if data[start - 5] != 0x72:
            break
        try:
            name = data[pos + 5 : start - 5].decode()
        except UnicodeDecodeError:
            break
    return pos


def _meaning(machine: Machine, opcodes: bytes) -> _Meaning | None:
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
        return None


def _interpret(
    function: Any, tag: Any, class_: Any, device: Any, count: Any, *rest: Any
) -> _Meaning | None:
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
    sizes = (count * dtype.itemsize, dtype, dtype.itemsize)
    return (*sizes, shape, strides, offset, device, flag == b"\x88") if is_usual else None
