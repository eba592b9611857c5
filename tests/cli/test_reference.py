import runpy

from tests.support import ROOT


def test_the_reference_is_what_the_commands_say():
    script = runpy.run_path(str(ROOT / "scripts" / "write-reference"))
    assert script["PAGE"].read_text("utf-8") == script["make_page"](), "run scripts/write-reference"
