"""Keeps the caller's floating-point mode out of every result.

A thread can be set to flush subnormal numbers to zero, as by `torch.set_flush_denormal`, or to round
otherwise than to the nearest. That holds for Python, NumPy and the compiled kernels alike, so each
public call sets the default mode while it runs. The threads that it starts then have that mode too.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import TypeVar, cast

_LEAST_NORMAL, _NUDGE = sys.float_info.min, sys.float_info.epsilon / 16
_WINDOWS_FIELDS = 0x03000300  # _MCW_DN and _MCW_RC, whose defaults are 0
_ENVIRONMENT_BYTES = 256  # more than any fenv_t has
Function = TypeVar("Function", bound=Callable[..., object])


def in_default_float_mode(function: Function) -> Function:
    """Make a function run in the default mode, and give the caller's mode back afterwards."""

    @wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        if is_default():
            return function(*args, **kwargs)
        restore = _set_default()
        try:
            return function(*args, **kwargs)
        finally:
            restore()

    return cast(Function, call)


def is_default() -> bool:
    """Whether this thread keeps subnormal numbers, and rounds to the nearest."""
    return _LEAST_NORMAL / 2 > 0 and 1 + _NUDGE == 1 - _NUDGE


def _set_default() -> Callable[[], object]:
    """Set this thread's mode through the C library, and return the function that undoes that."""
    import ctypes

    if sys.platform == "win32":
        control = ctypes.CDLL("ucrtbase")._controlfp
        former = control(0, 0)
        control(0, _WINDOWS_FIELDS)
        return partial(control, former, _WINDOWS_FIELDS)
    library, saved = ctypes.CDLL(None), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    # FE_DFL_ENV is the address of a constant on macOS and BSD, and -1 on Linux.
    constant = getattr(library, "_FE_DFL_ENV", None) or getattr(library, "__fe_dfl_env", None)
    library.fegetenv(saved)
    library.fesetenv(constant or ctypes.c_void_p(-1))
    return partial(library.fesetenv, saved)
