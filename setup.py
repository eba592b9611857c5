"""Builds the optional kernels. All else about the package is in pyproject.toml."""

import os
import sysconfig
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildKernels(build_ext):
    def build_extension(self, extension):
        # A fused multiply-add would change sums.
        is_msvc = self.compiler.compiler_type == "msvc"
        flags = ["/std:c11", "/fp:strict"] if is_msvc else ["-O3", "-ffp-contract=off"]
        extension.extra_compile_args = flags
        extension.libraries = [] if is_msvc else ["m"]
        super().build_extension(extension)


# One build serves Python 3.11 and later. A free-threaded Python has no such stable ABI.
is_stable_abi = not sysconfig.get_config_var("Py_GIL_DISABLED")
kernels = Extension(
    "ptfile.kernels._native",
    ["src/ptfile/kernels/native.c"],
    depends=glob("src/ptfile/kernels/*.h"),
    # On Windows, Python's headers do not say that it is free-threaded.
    define_macros=[("Py_LIMITED_API", "0x030B0000") if is_stable_abi else ("Py_GIL_DISABLED", "1")],
    py_limited_api=is_stable_abi,
    optional="CIBUILDWHEEL" not in os.environ,  # a wheel for others must have the module
)
setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if is_stable_abi else {},
)
