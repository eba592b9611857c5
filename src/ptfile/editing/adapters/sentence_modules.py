"""sentence-transformers trains modules such as Dense whole, and saves them beside the adapter."""

from __future__ import annotations

from ptfile.checkpoint import Checkpoint
from ptfile.editing.adapters.combining import Folded
from ptfile.editing.draft import Draft, EditContext
from ptfile.errors import UsageError
from ptfile.models.folders import MODULES
from ptfile.models.parts import Parts, list_parts
from ptfile.reports import Change
from ptfile.text import listing, quoted


class TrainedModule:
    """The new weights for the module that a draft is. It has none if the adapter brings none."""

    def __init__(self, adapter: Checkpoint, draft: Draft) -> None:
        part, modules, self._tensors = draft.context.part, _find_modules(adapter), {}
        if modules and part in modules.weights:
            saved = modules.open(part, adapter._opener, modules.folder.name, None, False)
            self._tensors = {name: saved[name] for name in saved if name not in draft.excluded}
            if self._tensors.keys() != draft.entries.keys():
                raise _describe_other_modules(f"its {quoted(part)} has other tensors in the base")

    def list_adapted(self) -> list[str]:
        return list(self._tensors)

    def fold(self) -> Folded:
        changes = {n: Change("replaced", n, "taken from the adapter") for n in self._tensors}
        return Folded(self._tensors, changes)


def require_modules(adapter: Checkpoint, context: EditContext) -> None:
    """Refuse a base that has no place for a module's weights."""
    modules, own = _find_modules(adapter), context.model and context.model.parts
    trained = modules.weights if modules else ()
    if absent := [part for part in trained if part and not (own and part in own.weights)]:
        raise _describe_other_modules(f"the base has no {listing(absent)}, which it has trained")


def _find_modules(adapter: Checkpoint) -> Parts | None:
    folder = adapter._folder()
    return list_parts(folder, adapter._opener) if folder and folder.has(MODULES) else None


def _describe_other_modules(problem: str) -> UsageError:
    advice = f"first copy its {MODULES} and the folders of its modules into the base's folder"
    return UsageError(problem, advice=advice)
