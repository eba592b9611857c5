"""`open`: a checkpoint as a lazy mapping from names to tensors."""

from __future__ import annotations

from contextlib import ExitStack

from ptfile.checkpoint import Checkpoint, read
from ptfile.float_mode import in_default_float_mode
from ptfile.formats.opener import Opener
from ptfile.limits import Limits
from ptfile.sources.locations import AnySource, StorageOptions
from ptfile.trees.selection import Key


@in_default_float_mode
def open(
    source: AnySource,
    *,
    key: Key = None,
    densify: bool = False,
    member: str | int | None = None,
    verify: bool = True,
    all_tensors: bool = False,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """Open a checkpoint without reading its tensors.

    Args:
        source: A path, a URL, bytes, a binary file object, or a list of the parts or ranks of one
            checkpoint.
        key: A dotted path, or a tuple of steps, to the subtree to take.
        densify: Give a quantized model's weights in place of its codes and scales, and make
            sparse tensors dense.
        member: One of several checkpoints in a file or folder, by name or position.
        verify: Check a record's CRC in any read that covers all of it.
        all_tensors: Also name the tensors that are not weights.
        limits: How much a file may ask for.
        storage_options: For fsspec, where there is a URL.

    Returns:
        A mapping from names to lazy tensors, which holds the file until it is closed.

    Raises:
        UsageError: An option is wrong, or names something that the source does not have.
        UnsupportedError: With `densify`, a quantized layer is not understood.
        NotACheckpointError: The source is something else.
        CorruptError: The source is damaged.
        LimitError: It asks for more than `limits` allows.

    Example:
        >>> with ptfile.open("last.ckpt", key="state_dict") as checkpoint:
        ...     checkpoint["embed.weight"][2:4].shape
        (2, 8)
    """
    opener = Opener(member, limits, storage_options, verify=verify is not False)
    checkpoint = read(source, opener, key, all_tensors)._checked()
    if densify:
        from ptfile.models import dense  # which a plain listing does without

        with ExitStack() as on_error:
            dense.densify(on_error.enter_context(checkpoint))
            on_error.pop_all()
    return checkpoint
