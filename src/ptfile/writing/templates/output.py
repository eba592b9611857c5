"""`TemplateOutput`: opens a template, and puts its patched files at the target."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from types import NoneType
from typing import Any
from urllib.parse import unquote

from ptfile.errors import UsageError
from ptfile.formats.opener import Opener
from ptfile.formats.segments import Segment
from ptfile.losses import Loss
from ptfile.models import side_files
from ptfile.models.agreement import Description, describe_folder, describe_model, find_disagreements
from ptfile.models.config import edited
from ptfile.models.folders import folder_of
from ptfile.models.parts import Parts
from ptfile.models.source import ModelSource
from ptfile.sources.base import Source
from ptfile.sources.folders import inside
from ptfile.sources.locations import child, display_name, is_url, local_path
from ptfile.sources.output import resolve_target
from ptfile.sources.reader import Reader
from ptfile.text import quoted
from ptfile.wording import option
from ptfile.writing import commit
from ptfile.writing.commit import File
from ptfile.writing.folder_config import WrittenWeights
from ptfile.writing.model_folder import ModelFolderWriter
from ptfile.writing.old_weights import name_whole
from ptfile.writing.suffixes import names_one_file, promises_format, suffix_of
from ptfile.writing.target import parse_write_options
from ptfile.writing.templates.patches import Patch
from ptfile.writing.templates.splicing import splice_files
from ptfile.writing.templates.table import choose_format


class TemplateOutput:
    """The target of a call with a template: its files, or a model folder with its side files."""

    def __init__(self, options: Mapping[str, Any], held: ExitStack) -> None:
        like, target, self._held = options["like"], options["target"], held
        if not isinstance(like, str | os.PathLike):
            raise UsageError(f"{option('like')} takes the path or URL of a file or a model folder")
        reading = {key: options[key] for key in ("limits", "storage_options", "accept", "target")}
        self.template = ModelSource(like, defaultdict(NoneType, reading), held, for_folder=True)
        self._names = self.template.parts.weights if self.template.parts else {"": ""}
        self.formats = {
            part: choose_format(self.template.open(part)[0]._checked(), options["accept"])
            for part in self._names
        }
        first = next(iter(self.formats.values())).template
        self.format_name, self.shards = first.format, 0
        is_folder = bool(self.template.parts) or not first._is_one_file()
        if is_folder and not names_one_file(target):
            target = (
                os.fsdecode(target) if is_url(target) else os.path.join(os.fsdecode(target), "")
            )
        writing = defaultdict(NoneType, options, target=target, objects="plain")
        self.options = parse_write_options(writing)
        self._check_kind(is_folder)
        self.folder: ModelFolderWriter | None = None
        self._inputs: Collection[str] = ()
        self._files: list[File] = []

    def _check_kind(self, is_folder: bool) -> None:
        """Refuse a target whose name promises something other than the template is."""
        name, template = display_name(self.options.target), self.template.file
        if is_folder != (self.options.folder is not None):
            kind, advice = (
                ("a folder", "end the target with a slash, or give one file as the template")
                if is_folder
                else ("a file", "give the target a file's name, or a folder as the template")
            )
            raise UsageError(f"the template is {kind}, and this is not", advice=advice, file=name)
        suffix = suffix_of(name)
        if (
            not is_folder
            and suffix != suffix_of(template)
            and not promises_format(name, self.format_name)
        ):
            problem = f"the template's format is {self.format_name}, which a reader of {suffix} files refuses"
            raise UsageError(problem, advice="give the target the template's suffix", file=name)

    def start(self, source_files: Collection[str]) -> None:
        """Find the template's side files for a target folder."""
        options, parts, opener = self.options, self.template.parts, self.template.opener
        if options.folder is not None:
            self._refuse_template(options.folder, [self.template.file])
            if parts:
                found = parts.side_files(opener, options.copy)
            else:
                format = self.formats[""]
                copy = [*options.copy, *format.list_side_files()]
                found, self._names[""] = side_files.find_beside(format.template, copy)
        self._inputs = {*source_files, *self.template.list_files()}
        if options.folder is not None:
            self.folder = ModelFolderWriter(options, found, self._inputs, opener.limits, self._held)

    def check_source(self, part: str, source: Description, asked: Mapping[str, Any]) -> None:
        """Refuse a source whose config or tokenizer is not the one that the output is going to have."""
        format = self.formats[part]
        format.check_source(source)
        if self.folder:
            own = describe_model(format.template)
            own = own._replace(config=edited(own.config, asked).config)
            self._require_agreement(part, source, own)

    def check_weightless_parts(self, source: Parts, opener: Opener) -> None:
        """Compare the parts that are only a config or a tokenizer, such as a scheduler."""
        parts = self.template.parts
        for part in source.listed:
            if parts and part in parts.listed and part not in parts.weights:
                own = describe_folder(parts.folder.subfolder(part), self.template.opener)
                theirs = describe_folder(source.folder.subfolder(part), opener)
                self._require_agreement(part, theirs, own)

    def _require_agreement(self, part: str, source: Description, own: Description) -> None:
        advice = "use a template that was made with the source's config and tokenizer"
        for problem in find_disagreements(source, own):
            loss = Loss("mismatch", f"{part}: {problem}" if part else problem, advice)
            self.options.accepted.require(loss)

    def add_part(self, part: str, patches: Sequence[Patch], asked: Mapping[str, Any]) -> list[File]:
        """Plan the files of one part of the template."""
        format = self.formats[part]
        template = format.template
        places = {} if self.folder else format.place_files(self.options.target)
        spliced = splice_files(format.list_files(), [*patches, *format.renew()], template._opener)
        if self.folder:
            files = self._add_to_folder(self.folder, part, spliced, asked)
        else:
            files = self._files = [File(places[file], spliced[file]) for file in places]
        for file in files:
            self._refuse_template(file.target, self.template.list_files())
        return files

    def _add_to_folder(
        self,
        folder: ModelFolderWriter,
        part: str,
        spliced: Mapping[Source, list[Segment]],
        asked: Mapping[str, Any],
    ) -> list[File]:
        """Give each file the name that it has in the template. The index, which is last, stays true."""
        template, name = self.formats[part].template, self._names[part]
        model = folder_of(template)
        assert model is not None
        located = folder.locate_weights(part, name, describe_model(template).config, template)
        capabilities = located.capabilities._replace(file_name=name_whole(name))
        located, place = located._replace(capabilities=capabilities), str(located.folder)
        names = {file: _name_within(model.folder.name, file.name) for file in spliced}
        files = [File(child(place, names[file]), segments) for file, segments in spliced.items()]
        if name not in names.values() and (index := model.folder.record(name)):
            self.shards += len(files)
            files.append(File(child(place, name), [Reader().read_all(index)]))
        weights = WrittenWeights(template, template, {}, {}, (), {}, None, name)
        folder.add_part(part, located, files, weights, asked)
        return files

    def _refuse_template(self, target: object, inputs: Collection[str]) -> None:
        """Refuse a target that is the template, under any name."""
        if not isinstance(target, str | os.PathLike):
            return
        for name in inputs:
            if is_url(target) or is_url(name):
                is_same = display_name(target).rstrip("/") == name.rstrip("/")
            else:
                paths = local_path(target), name
                is_same = all(map(os.path.exists, paths)) and os.path.samefile(*paths)
            if is_same:
                problem = f"it would replace the template's {quoted(name)}"
                raise UsageError(problem, advice="choose another target", file=display_name(target))

    def write(self) -> None:
        """Write all that was planned, unless this is a dry run."""
        if self.folder:
            self.folder.write()
            return
        options = self.options
        for file in () if options.force else self._files:
            commit.refuse_existing(file.target, options.storage_options)
        targets = (file.target for file in self._files)
        paths = [
            local_path(t) for t in targets if isinstance(t, str | os.PathLike) and not is_url(t)
        ]
        real = {path: resolve_target(path, through_link=True) for path in paths}
        commit.protect_inputs(real, (), self._files, self._inputs)
        if not options.dry_run:
            commit.write_files(self._files, options)


def _name_within(folder: str, file: str) -> str:
    if is_url(folder):
        return inside(unquote(file).removeprefix(unquote(folder)).lstrip("/"), folder)
    return inside(os.path.relpath(file, folder).replace(os.sep, "/"), folder)
