"""`verify`: what it claims, and how it sums up many problems."""

import gzip
import lzma

import numpy as np
import pytest

import ptfile
from tests.support import put, run, written


def test_checksums_are_claimed_only_for_bytes_that_had_one():
    bare = written(format="safetensors")
    put("d/a.safetensors.gz", gzip.compress(bare))
    assert ptfile.verify("d").checksums
    put("d/b.safetensors", bare)
    report = ptfile.verify("d")
    assert not report.checksums and "some of its tensors" in report.notes[0]
    assert ptfile.verify(lzma.compress(bare)).checksums
    assert not ptfile.verify(lzma.compress(bare, check=lzma.CHECK_NONE)).checksums
    for tree in ({}, {"w": np.zeros(0)}):
        assert not ptfile.verify(written(tree, "safetensors")).checksums


@pytest.mark.parametrize("format", ["zip", "legacy", "safetensors"])
def test_a_flood_of_problems_is_summed_up_in_text_alone(format):
    data = written({f"w{i}": np.ones(500) for i in range(200)}, format)
    put("cut", data[: len(data) // 4])
    assert run("verify", "cut", status=1)[0].count("\n") < 20
    assert '"w199"' in run("verify", "cut", "--json", status=1)[0]
