"""A GGUF file, or the parts of a split one, as a template."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from struct import pack

from ptfile.checkpoint import Checkpoint
from ptfile.errors import UnsupportedError, UsageError
from ptfile.formats.foreign.gguf.bounds import find_bounds
from ptfile.formats.foreign.gguf.header import ALIGNMENT, STRING, USUAL_ALIGNMENT, read_header
from ptfile.formats.foreign.gguf.quantizing import ROUNDED_TYPES, QuantizedBlocks
from ptfile.formats.foreign.gguf.split import PART_NAME
from ptfile.losses import Accepted, Loss
from ptfile.models.agreement import Description
from ptfile.models.gguf.config import find_config_disagreements, find_metadata_disagreements
from ptfile.models.gguf.tokenizer import find_new_chat_templates, find_tokenizer_disagreements
from ptfile.models.quantization.originals import lies_within
from ptfile.reports import Change
from ptfile.sources.base import Source
from ptfile.sources.locations import Location, child, display_name
from ptfile.tensors.base import Tensor
from ptfile.text import quoted
from ptfile.writing.hashes import is_own_hash
from ptfile.writing.templates.base import TemplateFormat, split_target
from ptfile.writing.templates.patches import Patch, patch_record

KEY_COUNT_AT, FIRST_KEY_AT = 16, 24
LEAST_MEAN = 0.2  # an original's is under 0.5, since the outermost codes have far bounds
_CALIBRATION = "quantize.imatrix."


class Format(TemplateFormat):
    def __init__(self, template: Checkpoint, accepted: Accepted) -> None:
        super().__init__(template, accepted)
        self._texts: dict[str, str] = {}  # the metadata that the source brings
        self._has_encoded = False
        self._big_endian = "big-endian" in template._contents.traits

    def check_source(self, source: Description) -> None:
        advice = (
            "make the template with llama.cpp's converter, from the source's config and tokenizer"
        )
        for problem in (
            *find_tokenizer_disagreements(source, self.template.metadata),
            *find_metadata_disagreements(source.metadata, self.template.metadata),
            *find_config_disagreements(source.config, self.template),
        ):
            self.accepted.require(Loss("mismatch", problem, advice))
        self._texts = find_new_chat_templates(source, self.template.metadata)

    def is_original(self, old: Tensor, values: Tensor) -> bool:
        bounds = [] if self._big_endian else find_bounds(old)
        return bool(bounds) and lies_within(values, old, bounds, LEAST_MEAN)

    def encode(self, name: str, old: Tensor, values: Tensor) -> Iterable[Patch]:
        if old.encoding not in ROUNDED_TYPES:
            raise UnsupportedError(
                f"its values are not the template's, and plain rounding does not make {old.encoding}",
                advice="use an F16 template, and then run llama-quantize on the result",
                tensor=name,
            )
        self._has_encoded = True
        (record,) = old._records()
        blocks = QuantizedBlocks(values, old.encoding, big_endian=self._big_endian)
        return [patch_record(record, [blocks], name)]

    def renew(self) -> Iterator[Patch]:
        stale = [key for key in self.template.metadata if self._is_stale(key)]
        detail = "left out: it describes the template's weights"
        self.changes += [Change("metadata", key, detail, "stale") for key in stale]
        self.changes += [Change("metadata", key, "it is now the source's") for key in self._texts]
        for file in self.list_files() if stale or self._texts else ():
            yield from self._edit_header(file, stale)

    def _is_stale(self, key: str) -> bool:
        if key.startswith(_CALIBRATION):
            return self._has_encoded
        words = key.removeprefix("general.").removeprefix("source.")
        return words == "uuid" or is_own_hash(words)

    def _edit_header(self, file: Source, stale: list[str]) -> Iterator[Patch]:
        """Remove and set keys. Tensors count their offsets from the data, which stays aligned."""
        header, order = read_header(file, self.template._opener), ">" if self._big_endian else "<"

        def pack_text(text: str) -> bytes:
            data = text.encode(errors="surrogatepass")
            return pack(f"{order}Q", len(data)) + data

        texts = self._texts if file is self.template._contents.files[""] else {}
        removed = [header.spans[key] for key in (*stale, *texts) if key in header.spans]
        count = pack(f"{order}Q", len(header.spans) - len(removed) + len(texts))
        added = b"".join(
            pack_text(key) + pack(f"{order}I", STRING) + pack_text(text)
            for key, text in texts.items()
        )
        keys_end = max((stop for _, stop in header.spans.values()), default=FIRST_KEY_AT)
        alignment = header.metadata.get(ALIGNMENT, USUAL_ALIGNMENT)
        new_end = header.end + len(added) - sum(stop - start for start, stop in removed)
        padding = min(-header.end % alignment, file.size - header.end)
        yield Patch(file, KEY_COUNT_AT, len(count), [count])
        yield from (Patch(file, start, stop - start, []) for start, stop in removed)
        yield Patch(file, keys_end, 0, [added])
        yield Patch(file, header.end, padding, [bytes(-new_end % alignment)])

    def place_files(self, target: Location) -> dict[Source, Location]:
        """Name the parts as llama.cpp finds them, from the name of the first."""
        files = self.list_files()
        if len(files) == 1:
            return {files[0]: target}
        folder, name = split_target(target)
        ending = f"-of-{len(files):05}.gguf"
        named = PART_NAME.fullmatch(name)
        if named is None or not name.endswith(f"-00001{ending}"):
            stem = named["stem"] if named else f"{name.removesuffix('.gguf')}-"
            raise UsageError(
                f"the template is split into {len(files)} files, which loaders find by their names",
                advice=f"name the target {quoted(f'{stem}00001{ending}')}",
                file=display_name(target),
            )
        return {
            file: child(folder, f"{named['stem']}{len(files) - index:05}{ending}")
            for index, file in enumerate(files)
        }
