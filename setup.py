"""Builds the optional kernels. All else about the package is in pyproject.toml."""

import sysconfig
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildKernels(build_ext):
    def build_extension(self, extension):
        # A fused multiply-add would change sums.
        is_msvc = self.compiler.compiler_type == "msvc"
        extension.extra_compile_args = ["/fp:strict"] if is_msvc else ["-O3", "-ffp-contract=off"]
        extension.libraries = [] if is_msvc else ["m"]
        super().build_extension(extension)


# One build serves Python 3.11 and later. A free-threaded Python has no such stable ABI.
is_stable_abi = not sysconfig.get_config_var("Py_GIL_DISABLED")
kernels = Extension(
    "ptfile.kernels._native",
    ["src/ptfile/kernels/native.c"],
    depends=glob("src/ptfile/kernels/*.h"),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if is_stable_abi else [],
    py_limited_api=is_stable_abi,
    optional=True,
)
setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if is_stable_abi else {},
)
