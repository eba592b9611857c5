"""`Opaque`: what a pickle says about a class, function or instance, kept as data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from ptfile.errors import UsageError
from ptfile.pickling import configs
from ptfile.pickling.spellings import SPELLINGS
from ptfile.text import printable, shorten

# How the object came to be, which is how it must be written back.
GLOBAL, EXTENSION, CALL, NEW, INSTANCE, PERSISTENT, RECONSTRUCTED, FROM_PAIRS = range(8)


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class Opaque:
    """A class, function or instance from a file. Nothing of it was imported or run.

    `class_` is the dotted name; `args_` is None for a bare class or function. `obj.name` reads
    and edits `state_`. Indexing, `len`, `in` and iteration follow `items_`, else `args_`. On an
    OmegaConf node, all of these reach the configuration's own keys.
    """

    # Our own fields end in an underscore, to stay clear of the object's attributes.
    __slots__ = (
        "_appended_",
        "_base_",
        "_maker_",
        "_members_",
        "_origin_",
        "args_",
        "class_",
        "items_",
        "kwargs_",
        "state_",
    )
    class_: str
    args_: tuple[Any, ...] | None
    kwargs_: dict[str, Any]
    state_: Any
    items_: dict[Any, Any] | list[Any] | None
    _origin_: int
    _maker_: Any  # a global's (module, name), or what was called
    _base_: Any  # the built-in class that a reconstructed object derives from
    _appended_: list[Any] | None  # list items, if there are dict items too
    _members_: list[str] | None  # a TorchScript module's parameters and buffers

    def __init__(
        self,
        class_: str,
        args_: tuple[Any, ...] | None = None,
        kwargs_: dict[str, Any] | None = None,
        state_: object = None,
        items_: dict[Any, Any] | list[Any] | None = None,
    ) -> None:
        put = object.__setattr__
        put(self, "class_", class_)
        put(self, "args_", args_)
        put(self, "kwargs_", kwargs_ or {})
        put(self, "state_", state_)
        put(self, "items_", items_)
        put(self, "_origin_", GLOBAL if args_ is None else NEW)
        put(self, "_maker_", None)
        put(self, "_base_", None)
        put(self, "_appended_", None)
        put(self, "_members_", None)

    def __getattr__(self, name: str) -> Any:
        # NumPy would follow an __array_interface__ to an address of the file's choosing.
        if not is_dunder(name) and name not in _FIELDS:
            for holder in reversed(attribute_dicts(self.state_)):
                if name in holder:
                    return holder[name]
            for holder in _module_dicts(self.state_):
                if name in holder:
                    return holder[name]
            if isinstance(self.items_, dict) and name in self.items_:
                return self.items_[name]
            if name in _config_keys(self):
                return _content(self)[name]
            raise AttributeError(printable(f"{shorten(self.class_)} has no attribute {name!r}"))
        raise AttributeError(name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIELDS:
            object.__setattr__(self, name, value)
            return
        if is_dunder(name):
            raise AttributeError(f"cannot set {name} on an Opaque")
        holders = _holders_of(self, name)
        if not holders and configs.node_state(self):
            if not isinstance(self.state_.get("_content"), dict):
                raise UsageError(printable(f"this OmegaConf node has no keys; cannot set {name}"))
            self[name] = value
            return
        if not holders and self.state_ is None:
            self.state_ = {}
        holders = holders or attribute_dicts(self.state_)[:1]
        if not holders:
            raise AttributeError(f"the state of this object has no names; edit .state_, not {name}")
        for holder in holders:
            holder[name] = value

    def __delattr__(self, name: str) -> None:
        holders = [] if is_dunder(name) or name in _FIELDS else _holders_of(self, name)
        if not holders and name in _config_keys(self):
            del self[name]
        elif not holders:
            raise AttributeError(name)
        for holder in holders:
            del holder[name]

    def __dir__(self) -> list[str]:
        holders = [*attribute_dicts(self.state_), *_module_dicts(self.state_), _config_keys(self)]
        names = {key for holder in holders for key in holder if isinstance(key, str)}
        public = ["args_", "class_", "items_", "kwargs_", "state_"]
        return public + [name for name in names if name.isidentifier() and not is_dunder(name)]

    def __getitem__(self, key: object) -> Any:
        content = _content(self)
        if self._appended_ and isinstance(key, int) and key not in content:
            return self._appended_[key]
        return content[key]

    def __setitem__(self, key: object, value: object) -> None:
        _content(self)[key] = value

    def __delitem__(self, key: object) -> None:
        del _content(self)[key]

    def __len__(self) -> int:
        return len(_content(self))

    def __iter__(self) -> Iterator[Any]:
        content: Iterable[Any] = _content(self)
        return iter(content)

    def __contains__(self, key: object) -> bool:
        return key in _content(self)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        name = printable(shorten(self.class_, 100))
        if self.args_ is None:
            return f"<Opaque {name}>"
        simple = len(self.args_) <= 3 and all(map(_is_brief, self.args_))
        call = ", ".join(map(repr, self.args_)) if simple else f"{len(self.args_)} arguments"
        names = [key for holder in attribute_dicts(self.state_) for key in holder]
        shown = [shorten(key, 20) for key in names if isinstance(key, str) and key[:1] != "_"]
        parts = shown[:5]
        if len(shown) > 5:
            parts.append("...")
        if self.items_ is not None:
            parts.append(f"{len(self.items_)} items")
        return printable(f"<Opaque {name}({call}){': ' if parts else ''}{', '.join(parts)}>")

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.class_,), {name: getattr(self, name) for name in _FIELDS}

    def __setstate__(self, fields: dict[str, object]) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)


_FIELDS = dict.fromkeys(Opaque.__slots__)


def _is_brief(value: object) -> bool:
    if isinstance(value, int):
        return value.bit_length() <= 64
    return value is None or type(value) is float or (type(value) is str and len(value) <= 40)


def _config_keys(opaque: Opaque) -> dict[Any, Any]:
    content = configs.node_state(opaque).get("_content")
    return content if isinstance(content, dict) else {}


def _config_part(class_: str, state: dict[str, Any] | None) -> Opaque:
    return Opaque(class_, None if state is None else (), state_=state)


def _content(opaque: Opaque) -> Any:
    if configs.has_entries(opaque):
        return configs.Entries(opaque, _config_part)
    return opaque.items_ if opaque.items_ is not None else opaque.args_ or ()


def _holders_of(opaque: Opaque, name: str) -> list[dict[Any, Any]]:
    holders = attribute_dicts(opaque.state_) + _module_dicts(opaque.state_)
    # An attribute dict, such as EasyDict, keeps each entry as an item and perhaps as state too.
    if isinstance(opaque.items_, dict):
        holders.append(opaque.items_)
    return [holder for holder in holders if name in holder]


def _module_dicts(state: object) -> list[dict[Any, Any]]:
    """Where a module keeps what `model.fc.weight` finds."""
    if not isinstance(state, dict):
        return []
    found = (state.get(name) for name in ("_parameters", "_buffers", "_modules"))
    return [holder for holder in found if isinstance(holder, dict)]


def attribute_dicts(state: Any) -> list[dict[Any, Any]]:
    """The dicts of a state that is a `__dict__`, or a pair of `__dict__` and slots; else none."""
    if isinstance(state, dict):
        return [state]
    is_pair = type(state) is tuple and len(state) == 2 and isinstance(state[1], dict)
    if is_pair and (state[0] is None or isinstance(state[0], dict)):
        return [part for part in state if part is not None]
    return []


def is_attribute_name(key: object) -> bool:
    """Whether `getattr(opaque, key)` would look in the state."""
    return isinstance(key, str) and not is_dunder(key) and key not in _FIELDS


def is_global(value: object) -> bool:
    return type(value) is Opaque and value._origin_ == GLOBAL


def spelling_of_global(value: object) -> str | None:
    if isinstance(value, Opaque) and type(value._maker_) is tuple and value._origin_ == GLOBAL:
        return SPELLINGS.get(value._maker_[0])
    return None


def named_global(module: str, name: str) -> Opaque:
    found = Opaque(f"{module}.{name}")
    found._maker_ = (module, name)
    return found


def made_by(
    maker: object, origin: int, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
) -> Opaque:
    """What calling `maker`, or making an instance of it, would have given."""
    made = Opaque(name_of(maker), args, kwargs)
    object.__setattr__(made, "_origin_", origin)  # quicker than our own `__setattr__`
    object.__setattr__(made, "_maker_", maker)
    return made


def name_of(maker: object) -> str:
    """The dotted name of a class or function; protocol 2 reaches a nested one through getattr."""
    if not isinstance(maker, Opaque):
        return type(maker).__name__
    args = maker.args_ or ()
    is_lookup = maker.class_ == "builtins.getattr" and len(args) == 2 and type(args[1]) is str
    if is_lookup and isinstance(args[0], Opaque):
        return shorten(f"{args[0].class_}.{args[1][:200]}", 500)
    return maker.class_
