"""What torch 2.13 accepts under `weights_only=True`, and which names load code."""

from __future__ import annotations

from collections.abc import Sequence

from ptfile.dtypes import BY_STORAGE_CLASS, TORCH_DTYPES
from ptfile.formats.contract import Contents
from ptfile.pickling import opcodes as op
from ptfile.pickling.machine import Census
from ptfile.rebuild.values import GET_LAYOUT, QSCHEMES
from ptfile.text import listing

_REBUILDERS = (
    "device_tensor_from_cpu_tensor device_tensor_from_numpy meta_tensor_no_storage nested_tensor "
    "parameter parameter_with_state qtensor sparse_tensor tensor tensor_v2 tensor_v3 "
    "wrapper_subclass"
)
_TENSOR_TYPES = ("BFloat16", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
ALLOWED = frozenset(
    {
        "_codecs.encode",
        "builtins.bytearray",
        "builtins.complex",
        "builtins.set",
        "collections.Counter",
        "collections.OrderedDict",
        "torch.BoolTensor",
        "torch.Size",
        "torch.Tensor",
        "torch._tensor._rebuild_from_type_v2",
        "torch.cuda.BoolTensor",
        "torch.device",
        "torch.nn.parameter.Parameter",
        "torch.storage.TypedStorage",
        "torch.storage.UntypedStorage",
        GET_LAYOUT,
        *QSCHEMES,
        *(f"torch._utils._rebuild_{name}" for name in _REBUILDERS.split()),
        *(f"torch.{name}" for name in (*TORCH_DTYPES, *BY_STORAGE_CLASS)),
        *(f"torch.cuda.{name}" for name in BY_STORAGE_CLASS if not name.startswith("Q")),
        *(f"torch.{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)),
        *(
            f"torch.{place}{name}Tensor"
            for place in ("", "cuda.", "sparse.", "cuda.sparse.")
            for name in _TENSOR_TYPES
        ),
    }
)
ALLOWED_OPCODES = frozenset(
    (
        op.PROTO, op.STOP, op.MARK, op.GLOBAL, op.REDUCE, op.NEWOBJ, op.BUILD, op.BINPERSID,
        op.NONE, op.NEWTRUE, op.NEWFALSE, op.BININT, op.BININT1, op.BININT2, op.LONG1,
        op.BINFLOAT, op.BINUNICODE, op.SHORT_BINSTRING, op.EMPTY_TUPLE, op.EMPTY_LIST,
        op.EMPTY_DICT, op.EMPTY_SET, op.TUPLE, op.TUPLE1, op.TUPLE2, op.TUPLE3, op.APPEND,
        op.APPENDS, op.SETITEM, op.SETITEMS, op.BINPUT, op.BINGET, op.LONG_BINPUT, op.LONG_BINGET,
    )
)  # fmt: skip

# By their last part, since these libraries are often carried inside others.
_CODE_LOADERS = frozenset(
    (
        "reduce_graph_module", "reduce_package_graph_module", "reduce_deploy_graph_module",  # fx
        "_reconstruct_persistent_obj",  # StyleGAN
        "_make_function", "_make_skel_func", "_fill_function",  # cloudpickle
        "_create_function", "_create_code",  # dill
        "CodeType", "FunctionType",
    )
)  # fmt: skip
DAMAGED = "a storage is missing or short, or a view lies outside it"


def loads_code(name: str) -> bool:
    """Whether this global makes running code of source text or bytecode that the file holds."""
    return name.rpartition(".")[2] in _CODE_LOADERS


def is_torchscript(name: str) -> bool:
    """Whether a global is a class that a TorchScript file defines, or a helper of its loader."""
    return name.startswith(("__torch__.", "torch.jit._pickle."))


def refusals(contents: Contents, census: Census, file: str, unjoined: Sequence[str]) -> list[str]:
    """List the reasons why torch would refuse a file that was read as `contents`.

    `unjoined` are the tensors in which the file's ranks differ.
    """
    format, reasons = contents.format, []
    if contents.torch_objection:
        reasons.append(contents.torch_objection)
    elif format == "safetensors":
        if not file.endswith(".safetensors"):
            reasons.append("torch.load takes safetensors only under that suffix")
        return reasons
    elif format not in ("zip", "legacy"):
        reasons.append(f"weights_only=True does not accept the {format} container")
    elif format == "legacy" and "torch.storage.UntypedStorage" in census.globals:
        reasons.append("torch cannot read an untyped storage from the legacy container")
    if unjoined:
        reasons.append(f"the ranks differ in {listing(unjoined)}, and do not say how to join them")
    if (contents.has_faults and not unjoined) or any(r.error for r in contents.storages):
        reasons.append(DAMAGED)
    if foreign := [name for name in census.globals if name not in ALLOWED]:
        reasons.append(f"it names globals that torch does not allow: {listing(foreign)}")
    if opcodes := sorted(op.NAMES.get(code, "?") for code in census.opcodes - ALLOWED_OPCODES):
        reasons.append(f"it uses pickle opcodes that torch does not allow: {', '.join(opcodes)}")
    if not foreign:
        reasons += [f"it has {irregularity}" for irregularity in census.irregularities]
    return reasons
