"""A tree as the pickle of a torch container, and the storages that the pickle refers to."""

from __future__ import annotations

from functools import partial
from typing import Any

from ptfile.dtypes import TORCH_DTYPES, DType, swap_unit
from ptfile.errors import Error
from ptfile.formats.layout import USUAL, Layout
from ptfile.formats.segments import cannot_hold
from ptfile.limits import DEFAULT_LIMITS
from ptfile.pickling.opaque import Opaque, name_of, spelling_of_global
from ptfile.pickling.protocols import pickled_as
from ptfile.pickling.spellings import spelling_of
from ptfile.pickling.writer import (
    LONGEST_PLAIN_TUPLE,
    Call,
    Global,
    Likenesses,
    Persistent,
    Same,
    Unwritable,
    WrongChoice,
    pickled,
    rehearse,
)
from ptfile.rebuild import reduce
from ptfile.sources.reader import Reader
from ptfile.tensors.adapters import as_tensor, plain_array_tensor
from ptfile.tensors.base import NUMPY, PARAMETER, STORAGE, TENSOR, Tensor, c_strides
from ptfile.tensors.nested import NestedTensor
from ptfile.tensors.quantized import QuantizedTensor
from ptfile.tensors.sharing import Sharing, View
from ptfile.tensors.source_info import SavedForm, origin_of
from ptfile.tensors.sparse import SparseTensor
from ptfile.tensors.strided import ArrayTensor
from ptfile.tensors.whole_storages import WholeStorages, unkept
from ptfile.trees.children import LEAF, kind_of, label_of
from ptfile.trees.names import ROOT_NAME
from ptfile.trees.plain import Simplifier
from ptfile.wording import option

_NO_HOOKS = Call(reduce.ORDERED_DICT)
_PATTERNED = ("zip", "legacy")  # where a tensor's call names its storage by a key
_UNTYPED = Global("torch.storage", "UntypedStorage")


def plain_pickle(value: Any, protocol: int = USUAL.protocol) -> bytearray:
    return pickled_as(protocol, value, reduce.restricted).data


def torch_class(dtype: DType, kind: str) -> Global:
    return Global("torch", dtype._storage + kind)


def is_fortran(tensor: Tensor) -> bool:
    strides = getattr(tensor, "array", tensor).strides or (0,)
    return len(strides) > 1 and bool(strides[0] < strides[-1])


def _rebuild(name: str) -> Global:
    return Global("torch._utils", f"_rebuild_{name}")


def _is_plain(tensor: Tensor) -> bool:
    role, subclass, state, original = tensor._form
    if role not in (TENSOR, PARAMETER) or not (subclass is state is original is None):
        return False
    if tensor._is_meta or tensor._is_compound or tensor.layout != "strided":
        return False
    if tensor.dtype.name not in TORCH_DTYPES or tensor.dtype.kind == "q":
        return False
    return type(tensor) is ArrayTensor or not tensor._fault()


class _WrongContainer(Unwritable):
    """The zip could hold this; no choice of `objects` helps."""


class _Advised(Unwritable):
    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(problem)
        self.advice = advice


def _advice(*, plain: bool, keep: bool) -> str:
    """Names only the choices of `objects` that would help."""
    ways = []
    if plain:
        ways.append(f"{option('objects', 'plain')} turns it into plain data")
    if keep:
        ways.append(f"{option('objects', 'keep')} writes back what was read")
    return ", and ".join(ways) or "remove it, or replace it with arrays and plain values"


def _advice_on(value: object, *, kept: bool) -> str:
    try:
        keep = not kept and reduce.faithful(value) is not None
    except Unwritable:
        keep = False
    plain = Simplifier(value, DEFAULT_LIMITS, for_torch=True).result is not value
    if not plain and hasattr(type(value), "__array__"):
        return "make it an array first, with numpy.asarray"
    return _advice(plain=plain, keep=keep)


class _Faulty(Unwritable):
    """Carries a tensor's own error out, past the keys that give it its name."""

    def __init__(self, error: Error) -> None:
        super().__init__("")
        self.error = error


class TorchPickle:
    """A rehearsal meets the tree's dense tensors. It is pickled once their places are known."""

    def __init__(self, tree: Any, container: str, *, keep: bool, layout: Layout = USUAL) -> None:
        self._container, self._keep, self._layout = container, keep, layout
        self._whole = WholeStorages() if layout.views == "keep" else None
        self._tensors: dict[int, Tensor] = {}  # by the id of what the tree holds
        self._held: list[object] = []  # so that those ids are not reused
        self._plain: dict[int, Tensor] = {}  # those of them whose calls follow a pattern
        self._dense: dict[int, Tensor] = {}
        self._sharing: Sharing | WholeStorages | None = None
        self.views: list[View] = []  # the tar's table of tensors
        self._spellings: set[str | None] = set()
        try:
            self._survey(tree)
            self._sharing = self._whole or Sharing(self._dense.values())
            self.storages = self._sharing.storages
            spellings = [name for name in self._spellings if name]
            if layout.protocol == USUAL.protocol:
                write = partial(pickled, likenesses=self._likenesses(self._sharing))
            else:
                write = partial(pickled_as, layout.protocol)
            self.data, self._gaps = write(
                tree, self._reduce, restricted=not keep, spellings=spellings
            )
        except Unwritable as refusal:
            path = ".".join(map(label_of, refusal.reversed_steps[:64][::-1]))
            if isinstance(refusal, _Faulty):
                raise refusal.error._at(tensor=path or ROOT_NAME) from None
            if isinstance(refusal, _WrongContainer):
                raise cannot_hold(f"the {container} format", path, refusal.problem) from None
            if isinstance(refusal, WrongChoice):
                target = f"the {container} format with {refusal.choice}"
                raise cannot_hold(target, path, refusal.problem, refusal.advice) from None
            target = "a checkpoint" if keep else "a checkpoint that loads with weights_only=True"
            advice = _advice(plain=True, keep=not keep)
            if isinstance(refusal, _Advised):
                advice = refusal.advice
            raise cannot_hold(target, path, refusal.problem, advice) from None

    def _survey(self, tree: Any) -> None:
        may_refuse = self._whole is not None or self._layout.byteorder == "big"
        is_patterned = self._container in _PATTERNED and not may_refuse
        takes = self._take_if_plain if is_patterned else lambda _: False
        rehearse(tree, self._reduce, takes, restricted=not self._keep)

    def _take_if_plain(self, value: Any) -> bool:
        """Note a dense tensor or parameter that has nothing else to it, and cannot be refused."""
        number = id(value)
        origin = origin_of(value) if self._keep else None
        is_new = origin is None and number not in self._tensors
        tensor: Tensor | None = plain_array_tensor(value) if is_new else None
        if tensor is not None:
            self._tensors[number] = tensor
            self._held.append(value)
        elif (origin and origin.twin) or kind_of(value) != LEAF:
            return False
        else:
            try:
                tensor = self._tensor_of(value, origin)
            except Unwritable:
                return False
            if not _is_plain(tensor):
                return False
        if len(tensor.shape) > LONGEST_PLAIN_TUPLE:
            return False
        if not tensor.dtype._storage and self._container != "zip":
            return False
        self._plain[number] = self._dense[id(tensor)] = tensor
        return True

    def _likenesses(self, sharing: Sharing | WholeStorages) -> Likenesses:
        likenesses = {}
        patterns: dict[object, int] = {}
        views, storages = sharing.views, sharing.storages
        for number, tensor in self._plain.items():
            key, offset, shape, strides = views[id(tensor)]
            name, role, extent = tensor.dtype.name, tensor._form.role, storages[key].shape
            pattern = (name, role, tensor.requires_grad, extent, offset, shape, strides)
            likenesses[number] = (patterns.setdefault(pattern, len(patterns)), str(key))
        return likenesses

    def _reduce_value(self, value: Any) -> Any:
        if self._keep:
            self._spellings.add(spelling_of_global(value) or spelling_of(value))
        try:
            return reduce.faithful(value) if self._keep else reduce.restricted(value)
        except Unwritable as refusal:
            raise _Advised(refusal.problem, _advice_on(value, kept=self._keep)) from None

    def _reduce(self, value: Any) -> Any:
        if not isinstance(value, Tensor) and kind_of(value) != LEAF:
            return self._reduce_value(value)
        origin = origin_of(value) if self._keep else None
        if origin and origin.twin and (twin := origin.twin()):
            return Same(twin)
        return self._in_its_form(self._tensor_of(value, origin))

    def _tensor_of(self, value: Any, origin: SavedForm | None) -> Tensor:
        if id(value) not in self._tensors:
            try:
                tensor = as_tensor(value, origin)
            except Error as error:
                raise _Advised("this array", str(error)) from None
            self._tensors[id(value)] = tensor
            self._held.append(value)
        return self._tensors[id(value)]

    def _in_its_form(self, tensor: Tensor) -> Any:
        role, subclass, state, original = tensor._form
        if self._sharing is None and tensor._is_compound:
            try:
                tensor._validate(Reader())  # torch would load bad indices unchecked
            except Error as error:
                raise _Faulty(tensor._blame(error)) from None
        # Another library's rebuilding call is written around today's values.
        is_foreign = self._keep and type(original) is Opaque and tensor.layout == "strided"
        if self._keep and original is not None and not is_foreign:
            return Same(original)
        if self._keep and role == NUMPY:
            return self._numpy_array(tensor)
        if self._keep and role == STORAGE:
            return self._storage(tensor, untyped="Untyped" in name_of(subclass))
        subclass = None if role in (NUMPY, STORAGE) else subclass
        may_have_grad = tensor.requires_grad and tensor.dtype.kind in "fc"
        call = self._bare(tensor, may_have_grad and role != PARAMETER)
        if is_foreign and type(call) is Call:
            first, *rest = original.args_
            if isinstance(first, Tensor):
                call = Call(original._maker_, (*call.args[:6], *rest[5:]))
            else:
                call = Call(original._maker_, (call.maker, rest[0], call.args, state))
                subclass = state = None
        if subclass is not None or (state is not None and role != PARAMETER):
            if type(call) is Persistent:
                raise _WrongContainer("a tensor subclass, or a tensor with attributes")
            class_ = subclass or Global("torch", "Tensor")
            call, state = Call(reduce.FROM_TYPE, (call.maker, class_, call.args, state)), None
        if role != PARAMETER:
            return call
        if state is None:
            return Call(_rebuild("parameter"), (call, may_have_grad, _NO_HOOKS))
        return Call(_rebuild("parameter_with_state"), (call, may_have_grad, _NO_HOOKS, state))

    def _numpy_array(self, tensor: Tensor) -> Any:
        if self._sharing is None:
            self._spellings.update(spelling_of(each._form) for each in (tensor, *tensor._parts()))
            return Same(None)
        array = tensor.numpy()
        array = array.copy("F") if is_fortran(tensor) else array
        return reduce.numpy_array(array, tensor._form.subclass)

    def _bare(self, tensor: Tensor, requires_grad: bool) -> Any:
        dtype = tensor.dtype
        if dtype.name not in TORCH_DTYPES:
            raise _Advised(f"the dtype {dtype}", "use safetensors, the only format that has it")
        if tensor._is_meta:
            layout = (tensor.shape, tensor.strides or c_strides(tensor.shape))
            return Call(_rebuild("meta_tensor_no_storage"), (dtype, *layout, requires_grad))
        if isinstance(tensor, SparseTensor):
            parts = [self._bare(part, False) for part in tensor._parts()]
            flag = () if tensor._coalesced is None else (tensor._coalesced,)
            layout_call = reduce.layout_call(f"torch.{tensor.layout}")
            return Call(_rebuild("sparse_tensor"), (layout_call, (*parts, tensor.shape, *flag)))
        if isinstance(tensor, NestedTensor):
            if tensor.layout == "jagged":
                raise Unwritable("a jagged nested tensor")
            return Call(
                _rebuild("nested_tensor"), tuple(self._bare(p, False) for p in tensor._parts())
            )
        if (self._container == "tar" and dtype.kind == "q") or (
            self._container in ("tar", "legacy") and not dtype._storage
        ):
            raise _WrongContainer(f"the dtype {dtype}")
        if self._layout.byteorder == "big" and not dtype._storage and swap_unit(dtype) > 1:
            advice = "torch would read it back with its bytes reversed"
            raise WrongChoice('byteorder="big"', f"the dtype {dtype}", advice)
        if isinstance(tensor, QuantizedTensor):
            args = (*self._view(tensor._stored), self._quantizer(tensor), False, _NO_HOOKS)
            return Call(_rebuild("qtensor"), args)
        if self._container == "tar":
            return self._tar_tensor(tensor)
        args = (*self._view(tensor), requires_grad, _NO_HOOKS)
        if dtype._storage:
            return Call(_rebuild("tensor_v2"), (*args, *self._signs(tensor)))
        return Call(_rebuild("tensor_v3"), (*args, dtype, *self._signs(tensor)))

    def _signs(self, tensor: Tensor) -> tuple[object, ...]:
        signs = self._whole and self._whole.signs.get(id(tensor))
        return (signs,) if signs else ()

    def _quantizer(self, tensor: QuantizedTensor) -> tuple[Any, ...]:
        if tensor.axis is None:
            return Global("torch", "per_tensor_affine"), tensor.scale, tensor.zero_point
        scale, zero = (self._bare(part, False) for part in tensor._parts()[1:])
        return Global("torch", "per_channel_affine"), scale, zero, tensor.axis

    def _place(self, tensor: Tensor) -> View | None:
        if self._sharing is not None:
            return self._sharing.views[id(tensor)]
        if fault := tensor._fault():
            raise _Faulty(tensor._blame(fault))
        if self._whole and id(tensor) not in self._dense:
            self._whole.add(tensor)
        self._dense[id(tensor)] = tensor
        return None

    def _view(self, tensor: Tensor) -> tuple[Any, ...]:
        view = self._place(tensor)
        return () if view is None else (self._storage(tensor), *view[1:])

    def _storage(self, tensor: Tensor, *, untyped: bool = False) -> Any:
        view, dtype = self._place(tensor), tensor.dtype
        if view is None:
            return Same(None)
        if self._container == "tar":
            return Persistent(str(view.storage))
        nbytes, device = self.storages[view.storage].nbytes, self._layout.device
        if not dtype._storage or (untyped and self._container == "zip"):
            key: tuple[Any, ...] = ("storage", _UNTYPED, str(view.storage), device, nbytes)
        else:
            class_ = torch_class(dtype, "Storage")
            key = ("storage", class_, str(view.storage), device, nbytes // dtype.itemsize)
        return Persistent(key if self._container == "zip" else (*key, None))

    def _tar_tensor(self, tensor: Tensor) -> Persistent:
        view = self._place(tensor)
        if self._signs(tensor):
            raise unkept("a lazy conjugate or negation")
        if view is None:
            return Persistent("")
        self.views.append(view)
        return Persistent(str(len(self.storages) + len(self.views) - 1))
