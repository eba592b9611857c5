"""What an editor shows of ptfile, and whether an error speaks its caller's language."""

import doctest
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ptfile
from tests.support import FIXTURES, ROOT, STATE, flipped, put, run, written, zipped

TINY = ROOT / "examples" / "tiny.ckpt"
PACKAGE_HOME = str(Path(ptfile.__file__).resolve().parents[1])
PINS = json.loads(Path(__file__).with_name("interface.json").read_text())
FUNCTIONS = [name for name in ptfile.__all__ if inspect.isfunction(getattr(ptfile, name))]
WRONG_LINES = [
    'ptfile.save({}, "a", format="zipp")',
    'ptfile.save({}, "a", objects="kept")',
    'ptfile.save({}, "a", tied="dropped")',
    'ptfile.convert("a", "b", format="zipp")',
    'ptfile.convert("a", "b", objects="error")',
    'ptfile.convert("a", "b", tied="dropped")',
    'ptfile.load("a", framework="tensorflow")',
    'ptfile.open("a")["w"].shap',
    'ptfile.verify("a").problem',
]


def checker_output(folder, *words):
    environment = os.environ | {"PYTHONPATH": PACKAGE_HOME, "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    command = [sys.executable, "-m", *words, "program.py", "wrong.py"]
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode in (0, 1) and result.stdout, result.stdout + result.stderr
    return result.stdout


def mypy_errors(folder):
    output = checker_output(folder, "mypy", "--strict", "--follow-imports=silent")
    found = re.findall(r"^(.+?):(\d+): error: (.*)", output, re.MULTILINE)
    return [(file, int(line), message) for file, line, message in found]


def pyright_errors(folder):
    (folder / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [PACKAGE_HOME]}))
    output = checker_output(folder, "pyright", "--outputjson", "--pythonpath", sys.executable)
    return [
        (Path(found["file"]).name, found["range"]["start"]["line"] + 1, found["message"])
        for found in json.loads(output)["generalDiagnostics"]
        if found["severity"] == "error"
    ]


@pytest.fixture(scope="module", params=["mypy", "pyright"])
def type_errors(request, tmp_path_factory):
    pytest.importorskip(request.param)
    folder = tmp_path_factory.mktemp(request.param)
    shutil.copy(Path(__file__).with_name("typed_program.py"), folder / "program.py")
    (folder / "wrong.py").write_text("\n".join(["import ptfile", *WRONG_LINES, ""]))
    return {"mypy": mypy_errors, "pyright": pyright_errors}[request.param](folder)


def test_a_program_that_uses_every_documented_member_type_checks(type_errors):
    assert [error for error in type_errors if error[0] != "wrong.py"] == []


def test_a_wrong_choice_or_member_is_a_type_error(type_errors):
    lines = {line for file, line, _ in type_errors if file == "wrong.py"}
    assert 1 not in lines
    assert [text for line, text in enumerate(WRONG_LINES, 2) if line not in lines] == []


def test_the_typed_program_runs():
    pytest.importorskip("scipy")
    from tests.package import typed_program as program

    for name in "checkpoint trees verify scan info show stats diff convert batch".split():  # noqa: SIM905
        assert getattr(program, name)(TINY)
    compressed = ptfile.load(FIXTURES / "torch-2.13" / "sparse_compressed.pt")
    coo = ptfile.load(FIXTURES / "torch-1.4" / "sparse_coo.pt")["coalesced"]
    assert program.sparse(coo, compressed["csr"], compressed["csc"])
    assert program.quantized(ptfile.load(FIXTURES / "torch-1.10" / "quantized.pt")["qint8"])
    with ptfile.open(FIXTURES / "torch-2.13" / "dtensor.pt") as checkpoint:
        assert program.chunked(checkpoint["sharded"])


@pytest.fixture(scope="module")
def completions(tmp_path_factory):
    jedi = pytest.importorskip("jedi")
    folder = tmp_path_factory.mktemp("jedi")
    project = jedi.Project(folder, sys_path=[PACKAGE_HOME, *sys.path])

    def complete(expression):
        code = f"import ptfile\n{expression}."
        script = jedi.Script(code, project=project, environment=jedi.InterpreterEnvironment())
        return {completion.name for completion in script.complete()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jedi.settings, "cache_directory", str(folder))
        yield complete


def pinned(pattern):
    return {name for key in PINS if re.fullmatch(pattern, key) for name in PINS[key]}


COMPLETED = {
    "ptfile": set(ptfile.__all__),
    'ptfile.open("a")': pinned("a checkpoint"),
    'with ptfile.open("a") as checkpoint:\n    checkpoint': pinned("a checkpoint"),
    'ptfile.open("a")["w"]': pinned(r"a \w+ tensor"),
    'ptfile.open("a")["w"].dtype': pinned("a dtype"),
    'ptfile.open("a")["w"].storage': pinned("a storage"),
    'ptfile.Opaque("a")': pinned("an opaque"),
    'ptfile.convert("a", "b")': pinned("a report of convert"),
    'ptfile.diff("a", "b")': pinned("a report of diff"),
    **{
        f'ptfile.{name}("a")': pinned(f"a report of {name}")
        for name in ("info", "scan", "show", "stats", "verify")
    },
    # jedi does not follow an index into an attribute that is a tuple, so rows are annotated.
    "def f(row: ptfile.TensorStats):\n    row": {"name", "mean", "histogram"},
    "def f(row: ptfile.Problem):\n    row": {"kind", "message", "tensors"},
}


@pytest.mark.parametrize("expression", COMPLETED)
def test_jedi_completes_the_documented_members(completions, expression):
    assert COMPLETED[expression]
    assert COMPLETED[expression] - completions(expression) == set()


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int64", "float16", "float32", "complex64", ml_dtypes.bfloat16]
)
def test_numpy_takes_a_tensors_dtype(dtype):
    tensor = ptfile.open(written({"w": np.zeros(2, dtype)}))["w"]
    assert np.dtype(tensor.dtype) == np.dtype(dtype)
    assert np.empty(1, tensor.dtype).dtype == tensor.numpy().dtype


def test_numpy_refuses_a_dtype_that_it_does_not_have():
    tensor = ptfile.load(FIXTURES / "torch-1.10" / "quantized.pt")["qint8"]
    with pytest.raises(TypeError):
        np.dtype(tensor.dtype)


def sections(function):
    parts = re.split(r"^([A-Z][a-z]+):\n", inspect.getdoc(function), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_gives_every_argument_the_result_and_the_errors(name):
    function = getattr(ptfile, name)
    signature, found = inspect.signature(function), sections(function)
    needed = {"Args", "Raises", "Example"}
    if signature.return_annotation not in (None, "None"):
        needed.add("Returns")
    assert needed - {title for title, text in found.items() if text.strip()} == set()
    entries = re.findall(r"^ {4}([*\w]+(?:, [*\w]+)*):", found["Args"], re.MULTILINE)
    assert sorted(re.findall(r"\w+", " ".join(entries))) == sorted(signature.parameters)
    assert ">>> " in found["Example"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstrings_example_runs(name):
    shutil.copy(TINY, "last.ckpt")
    text, output = inspect.getdoc(getattr(ptfile, name)), []
    test = doctest.DocTestParser().get_doctest(text, {"ptfile": ptfile, "np": np}, name, None, 0)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    failed, attempted = runner.run(test, out=output.append)
    assert attempted and not failed, "".join(output)


def several():
    return zipped({"first.pt": written(), "second.pt": written()})


def sparse():
    return (FIXTURES / "torch-1.4" / "sparse_coo.pt").read_bytes()


def meta():
    return (FIXTURES / "torch-2.13" / "meta.pt").read_bytes()


def bfloat16():
    return written({"w": np.ones(2, ml_dtypes.bfloat16)})


def truncated():
    return written()[:700]


def damaged():
    return flipped(written(), STATE["stem.weight"])


# The source, the keywords and the same as flags, and the keyword and flag that the error names.
MISTAKES = {
    "include": (written, {"include": "typo"}, "--include typo", "include", "--include"),
    "exclude": (written, {"exclude": "typo"}, "--exclude typo", "exclude", "--exclude"),
    "transpose": (written, {"transpose": "x"}, "--transpose x", "transpose", "--transpose"),
    "axes": (written, {"transpose": "*:0,0"}, "--transpose *:0,0", "transpose", "--transpose"),
    "prefix": (
        written,
        {"strip_prefix": "x"},
        "--strip-prefix x",
        "strip_prefix",
        "--strip-prefix",
    ),
    "rename form": (written, {"rename": "x"}, "--rename x", "rename", "--rename"),
    "rename regex": (written, {"rename": "(=x"}, "--rename (=x", "rename", "--rename"),
    "dtype": (written, {"dtype": "int8"}, "--dtype int8", "dtype", "--dtype"),
    "concat": (written, {"concat": "*:0"}, "--concat *:0", "concat", "--concat"),
    "concat axis": (written, {"concat": "*:x"}, "--concat *:x", "concat", "--concat"),
    "keep": (written, {"objects": "keep"}, "--objects keep", "objects", "--objects"),
    "limit": (written, {"limits": ptfile.Limits(names=1)}, "--limit names=1", "limits", "--limit"),
    "members": (several, {}, "", "member", "--member"),
    "sparse": (sparse, {}, "", "densify", "--densify"),
    "meta": (meta, {}, "", "exclude", "--exclude"),
    "npz": (bfloat16, {"format": "npz"}, "--format npz", "dtype", "--dtype"),
    "truncated": (truncated, {}, "", "salvage", "--salvage"),
    "damaged": (damaged, {}, "", "salvage", "--salvage"),
}


def check_speaks_python(message, keyword):
    assert re.search(rf"\b{keyword}\b", message), message
    assert not re.search(r"--[a-z]", message), message


def check_speaks_shell(message, keyword, flag):
    assert flag in message, message
    assert f"{keyword}=" not in message and "ptfile.Limits" not in message, message


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_calls_error_names_the_keyword(mistake):
    make, options, _, keyword, _ = MISTAKES[mistake]
    with pytest.raises(ptfile.Error) as caught:
        ptfile.convert(put("a.pt", make()), "out.safetensors", **options)
    check_speaks_python(str(caught.value), keyword)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_commands_error_names_the_flag(mistake):
    make, _, words, keyword, flag = MISTAKES[mistake]
    _, message = run("convert", put("a.pt", make()), "out.safetensors", *words.split(), status=2)
    check_speaks_shell(message, keyword, flag)


@pytest.mark.parametrize("mistake", ["include", "dtype", "limit", "members", "sparse", "truncated"])
def test_an_error_from_a_worker_process_names_the_flag(mistake):
    make, _, words, keyword, flag = MISTAKES[mistake]
    files = [put(name, make()) for name in ("a.pt", "b.pt")]
    output = run("convert", *files, "--out-dir", "out", "--jobs", 2, *words.split(), status=2)
    check_speaks_shell("".join(output), keyword, flag)


def test_an_existing_target_is_explained_to_each_caller_in_turn():
    source, target = put("a.pt", written()), put("b.pt", b"precious")
    check_speaks_shell(run("convert", source, target, status=2)[1], "force", "--force")
    with pytest.raises(ptfile.UsageError) as caught:
        ptfile.convert(source, target)
    check_speaks_python(str(caught.value), "force")


def test_ranks_that_do_not_join_are_explained_to_each_caller():
    files = [put(f"r{n}.pt", written({"w": np.full(2, n)})) for n in range(2)]
    _, message = run("convert", "--join", "r*.pt", "out.pt", status=2)
    check_speaks_shell(message, "concat", "--concat")
    with pytest.raises(ptfile.UsageError) as caught:
        ptfile.convert(files, "out.pt")
    check_speaks_python(str(caught.value), "concat")


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_finding_in_a_report_is_explained_to_each_caller(jobs):
    files = [put(name, damaged()) for name in ("a.pt", "b.pt")]
    output, _ = run("verify", *files, "--json", "--jobs", jobs, status=1)
    check_speaks_shell(output, "salvage", "--salvage")
    check_speaks_python(ptfile.verify(files[0]).problems[0].message, "salvage")
