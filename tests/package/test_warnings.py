"""Lists the warnings that exist, so that a new one is a decision.

A warning is only for what leaves the result right. Where a result would be wrong, mend it or refuse
it through `ptfile.losses`; do not add a row here.
"""

import ast
from collections import Counter

from tests.support import ROOT

PACKAGE = ROOT / "src" / "ptfile"

# For each function, one reason for each `warn(` call or caution in it.
RIGHT = {
    "checkpoint:_warn_of_surprises": [
        "passes on a reader's cautions, which are listed here",
        "the model that a loader takes is read, and an export beside it is not needed",
        "the model that a loader takes is read, and other weights beside it are not needed",
        "it shows what the file holds; convert, hash and diff refuse the placeholders",
        "the bytes are given as the file has them",
    ],
    "cli/runs:finished": ["only info and scan skip, and only an export that can hold no code"],
    "editing/set_values:_set": ["every value that the glob matches is set; weights never are"],
    "errors:warn": ["issues all the others"],
    "formats/containers/tar:_follow": ["such a link to weights or to a loader's file is refused"],
    "formats/containers/tar:_list": ["the later member is the one that tar extracts"],
    "formats/containers/zip:_with_lost_signature": ["no value lies in those four bytes"],
    "formats/foreign/burnpack:read": ["it takes the only reading under which the file is whole"],
    "formats/foreign/gguf/split:with_other_parts": [
        "the part's own tensors are right, and it is refused as a model"
    ],
    "formats/foreign/hdf5/__init__:contents": ["no data lies behind such a link"],
    "formats/foreign/onnx/__init__:read": ["every tensor is there, under a name of its own"],
    "formats/foreign/t7/__init__:read": ["the graph is spelled otherwise, and no tensor is lost"],
    "formats/foreign/zt/__init__:read": [
        "the stored parts are given as they are, under names of their own",
        "it is read like a format without checksums, and verify says so",
    ],
    "formats/foreign/zt/__init__:_manifest_2": ["it is only listed; to read or verify it fails"],
    "formats/opener:_scan_beside_torch": ["scan skips only an export that can hold no code"],
    "formats/sharded/hub:_reconcile": ["loaders too read all that the shards hold"],
    "formats/sharded/offsets:judged": ["the rank's own values are right; it is refused as a model"],
    "formats/sharded/ranks:finish": [
        "they are each rank's own plain values; tensors or steps that differ are refused"
    ],
    "models/side_files:find_side_files": ["each name that loaders ask a server for is tried"],
    "models/side_files:warn_of_unread": ["every listed part is read, and these are not needed"],
    "operations/batch/out_dir:_keep": ["the output is whole, and the next run is only slower"],
    "operations/batch/out_dir:_skipped": ["the damaged output is mended"],
    "operations/batch/worker_warnings:reissue": ["passes on a worker's"] * 2,
    "operations/load/frameworks:as_copies": ["no value changed; one that would is an error"],
    "operations/save:_warn_of_losses": [
        "objects='plain' asked to leave out unnamed tensors",
        "objects='plain' asked to leave out other values",
        "dtype asked for new values, which cannot lie on the old storage",
        "tied='drop' asked to leave out the names",
        "the chosen format has no metadata, and every tensor is written",
    ],
    "sources/leftovers:_remove_marked": ["they are another run's, and no loader reads them"],
    "sources/locks:lock_folder": ["a wait"],
    "sources/remote/routing:_share_of": ["the option is for another store; the bytes are the same"],
    "sources/remote/stores:_whole_reply": ["a slow path"],
    "sources/remote/upload:vacate": ["once the call returns, the store holds the new model alone"],
    "sources/remote/upload:retract": ["the call is failing, and this says what it leaves behind"],
    "sources/remote/upload:_abort": ["the call is failing, and this says what it leaves behind"],
    "sources/remote/waits:begin_pause": ["a wait"],
    "sources/remote/web:_reply": ["a slow path"],
    "trees/names:warn_of_clashes": ["every tensor is there, under a name of its own"],
    "writing/commit:check_file_target": ["objects='keep' asked for the source's objects"],
    "writing/container:plan_in_container": ["torch.load reads the zip as it read the source"],
    "writing/provenance:current_tensors": ["all the tensors are saved, as for any Checkpoint"],
}


def is_warning(node):
    """Tell whether a node issues a warning, or makes an entry of `Contents.cautions`."""
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        return name.rpartition(".")[2] == "warn" or name.endswith(
            ("cautions.append", "cautions.extend")
        )
    if isinstance(node, ast.keyword) and node.arg == "cautions":
        return any(isinstance(each, ast.List | ast.Tuple) and each.elts for each in ast.walk(node))
    return isinstance(node, ast.AugAssign) and "cautions" in ast.unparse(node.target)


def find_warnings(node, function=""):
    """Yield the name of the function around each warning."""
    if is_warning(node):
        yield function
    for child in ast.iter_child_nodes(node):
        yield from find_warnings(
            child, node.name if isinstance(node, ast.FunctionDef) else function
        )


def test_every_warning_is_listed_with_its_reason():
    found = Counter(
        f"{path.relative_to(PACKAGE).with_suffix('').as_posix()}:{function}"
        for path in PACKAGE.rglob("*.py")
        if "warn" in (text := path.read_text(encoding="utf-8")) or "cautions" in text
        for function in find_warnings(ast.parse(text))
    )
    assert dict(found) == {place: len(reasons) for place, reasons in RIGHT.items()}
