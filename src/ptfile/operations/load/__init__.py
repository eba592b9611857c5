"""`load`: the whole tree, with arrays for tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, get_args

from ptfile import budget, collector
from ptfile.checkpoint import Checkpoint, read
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Pipeline, has_edits
from ptfile.errors import Error, check_choice, require
from ptfile.float_mode import in_default_float_mode
from ptfile.formats.opener import Opener
from ptfile.limits import Limits
from ptfile.sources import jobs
from ptfile.sources.jobs import Progress
from ptfile.sources.locations import AnySource, Location, StorageOptions
from ptfile.sources.reader import Reader
from ptfile.tensors.base import SWAP, Unread
from ptfile.tensors.strided import StridedTensor
from ptfile.trees.graph import Graph
from ptfile.trees.loading import Loading
from ptfile.trees.names import Names
from ptfile.trees.patterns import Globs, Rules
from ptfile.trees.selection import Key
from ptfile.writing.provenance import describe_unusual_source

Framework = Literal["numpy", "torch", "jax", "mlx"]


@in_default_float_mode
def load(
    source: AnySource,
    *,
    key: Key = None,
    set: Rules = None,
    include: Globs = None,
    exclude: Globs = None,
    lora: Location | Sequence[Location] | None = None,
    strength: float | Iterable[float] | None = None,
    drop_layers: Rules = None,
    map: Location | Mapping[str, Any] | None = None,
    strip_prefix: Globs = None,
    rename: Rules = None,
    reindex: bool = False,
    densify: bool = False,
    transpose: Rules = None,
    dtype: object = None,
    keep_dtype: Globs = None,
    member: str | int | None = None,
    verify: bool | None = None,
    all_tensors: bool = False,
    accept: str | Iterable[str] | None = None,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
    mmap: bool = False,
    framework: Framework = "numpy",
    device: object = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Any:
    """Read what `torch.load` would give, with arrays for tensors and `Opaque`s for unknown objects.

    The options from `key` to `keep_dtype` are `convert`'s, and apply in the order below.

    Args:
        source: A path, a URL, bytes, a binary file object, or a list of the parts or ranks of one
            checkpoint.
        key: A dotted path, or a tuple of steps, to the subtree to take.
        set: Rules, each "PATH=VALUE" or a pair, for values that are no tensors.
        include: Globs on dotted paths; only what they match is read, with all below it.
        exclude: Globs for what is left out.
        lora: An adapter to fold into the weights, or a list of them: a PEFT folder, or a single file.
        strength: One number for each adapter, by which its change is multiplied.
        drop_layers: Rules, each such as "model.layers:8-11". The rest of that list is renumbered.
        map: A JSON file, or its content as a dict, that says how each tensor is made. The result
            is then one flat dict of tensors.
        strip_prefix: Text to take off the front of each dict's keys, such as "module.".
        rename: Rules, each "REGEX=REPLACEMENT" or a pair, applied to those one after another.
        reindex: Close the gaps in layer numbers.
        densify: Decode a quantized model, and make sparse tensors dense. The other options, even
            the filters, then take the dense model's names.
        transpose: Rules, each "GLOB" to reverse the axes, or "GLOB:2,3,1,0" to permute them.
        dtype: A floating type, or its name, to which floating tensors are cast. An overflow is
            refused, and what the cast would break, such as a quantizer's scales, is spared.
        keep_dtype: Globs on the new names, for further tensors or subtrees to spare.
        member: One of several checkpoints in a file or folder, by name or position.
        verify: Check the CRC of each storage that is used, though only a view of it may be wanted.
            By default they are checked, except with `mmap`.
        all_tensors: Also name the tensors that are not weights.
        accept: The kinds of loss to let through, such as "overflow". A refusal names its kind.
        limits: How much a file may ask for.
        storage_options: For fsspec, where there is a URL.
        mmap: Map the file copy-on-write instead of reading it.
        framework: Whose arrays to give.
        device: For torch, where each storage goes as it is read, such as "cuda:0".
        threads: By default one a core up to 8, or 12 for a URL.
        progress: Called with the bytes done and the total.

    Returns:
        The tree. Tensors that share a storage share memory. Except for torch, sparse, quantized,
        nested, packed and meta tensors stay `Tensor`s.

    Raises:
        UsageError: An option is wrong, or names something that the source does not have.
        UnsupportedError: A tensor is not all there, or the framework cannot hold it.
        NotACheckpointError: The source is something else.
        CorruptError: The source is damaged.
        LimitError: It asks for more than `limits` allows.

    Example:
        >>> tree = ptfile.load("last.ckpt")
        >>> tree["epoch"], tree["state_dict"]["embed.weight"].shape
        (3, (20, 8))
    """
    options = Options(locals())
    pipeline = Pipeline(options) if has_edits(options) else None
    check_choice("framework", framework, get_args(Framework))
    jobs.thread_count(threads)
    if framework == "mlx":
        require("mlx.core", 'framework="mlx"', "'mlx[cpu]'")
    elif framework != "numpy":
        require(framework, f'framework="{framework}"')
    if device is not None:
        from ptfile.operations.load.devices import checked_device, on_device

        device = checked_device(device, framework)
    opener = Opener(member, limits, storage_options, verify=verify is not False)
    reader = Reader(check=not mmap if verify is None else verify)
    with ExitStack() as cleanup:
        with collector.Paused():
            checkpoint = cleanup.enter_context(
                read(source, opener, key, all_tensors, enter_bytes=bool(pipeline))
            )
            cleanup.enter_context(_naming_errors(checkpoint))
            tree, buffers = checkpoint.tree, None
            if pipeline:
                from ptfile.operations.load.edits import edit_tree, hold_computed

                tree = edit_tree(checkpoint, pipeline, options, cleanup)
            graph = Graph(tree, checkpoint._limits)
            _check_growth(graph, checkpoint._limits, framework, is_edited=bool(pipeline))
            if pipeline and device is None:
                graph, buffers = hold_computed(graph, checkpoint._limits)
            if checkpoint._contents.is_foreign:
                graph.tensors = {n: t for n, t in graph.tensors.items() if type(t) is not Unread}
            if device is None:
                loading = Loading(graph, reader, buffers, mmap=mmap, arrays=framework != "torch")
        if device is None:
            loading.run(threads, progress)
            return _hand_over(loading, framework, checkpoint)
        return on_device(graph, device, describe_unusual_source(checkpoint), threads, progress)


def _check_growth(graph: Graph, limits: Limits, framework: str, *, is_edited: bool) -> None:
    """Refuse to fill in far more memory than the file holds, as a view of stride 0 could."""
    tensors = graph.tensors.values()
    all_are_copied = framework in ("jax", "mlx")
    copied = [
        tensor
        for tensor in tensors
        if (type(tensor) is not StridedTensor or all_are_copied or tensor._pending & ~SWAP)
        and not (tensor._is_compound or tensor._is_meta)
    ]
    if is_edited:  # a cast or a map may grow as much as in `convert`
        from ptfile.tensors.computed_buffers import is_computed
        from ptfile.tensors.streaming import check_amplification

        check_amplification(filter(is_computed, tensors), limits)
        copied = [tensor for tensor in copied if not is_computed(tensor)]
    stored = {r: r.nbytes for tensor in copied for r in tensor._records(opened_only=True)}
    excess = sum(tensor.nbytes for tensor in copied) - sum(stored.values())
    budget.walk_allowance(limits).spend(max(excess, 0) // (2 * budget.HELD_BYTES))


@contextmanager
def _naming_errors(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise _name_error(error, checkpoint) from None


def _hand_over(loading: Loading, framework: str, checkpoint: Checkpoint) -> Any:
    if framework in ("jax", "mlx"):
        from ptfile.operations.load.frameworks import as_copies

        return as_copies(loading.graph, loading.arrays, framework, checkpoint._file)
    with collector.Paused():
        origin = describe_unusual_source(checkpoint)
        if framework == "numpy":
            return loading.as_numpy(origin)
        from ptfile.operations.load.frameworks import LoadedTensors, as_torch

        return as_torch(loading.graph, LoadedTensors(loading.arrays), origin)


def _name_error(error: Error, checkpoint: Checkpoint) -> Error:
    """Add the tensor's name to an error. Names cost time, so they are worked out only now."""
    mark = error._tensor
    if mark and not mark.startswith("\0"):
        return error._at(file=checkpoint._file)
    error._tensor = ""
    try:
        named = Names(checkpoint.tree, checkpoint._limits, all_tensors=True).tensors
    except Error:
        named = {}
    for name, tensor in named.items():
        places = ((r.source.name, r.name) for r in tensor._records(opened_only=True))
        if mark == f"\0{id(tensor)}" or (not mark and (error._file, error._record) in places):
            return error._at(tensor=name, file=checkpoint._file)
    return error._at(file=checkpoint._file)
