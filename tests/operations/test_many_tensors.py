"""What the fast paths for thousands of tensors must leave as it is."""

import collections
import pickle

import numpy as np
import pytest
import torch

import ptfile
from tests.oracle import saved
from tests.support import flipped, members, zipped


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_a_large_dict_has_its_own_keys_in_order(kind):
    tree = kind({f"k{i}": i for i in range(1500)} | {None: "late"})
    loaded = ptfile.load(pickle.dumps(tree, 2))
    assert (type(loaded), list(loaded.items())) == (kind, list(tree.items()))


def test_tensors_of_one_shape_keep_their_own_dtype_strides_and_memory():
    torch.manual_seed(0)
    tree = {}
    for i in range(8):
        shared = torch.randn(3, 3)
        tree |= {
            f"{i}.plain": torch.randn(3, 3),
            f"{i}.transposed": torch.randn(3, 3).t(),
            f"{i}.integers": torch.randint(99, (3, 3), dtype=torch.int32),
            f"{i}.part": torch.randn(4, 3)[1:],
            f"{i}.negated": torch.randn(3, 3)._neg_view(),
            f"{i}.before": torch.randn(3, 3),
            f"{i}.shared": shared,
            f"{i}.row": shared[1],
        }
    loaded = ptfile.load(saved(tree))
    for name, tensor in tree.items():
        np.testing.assert_array_equal(loaded[name], tensor.resolve_neg().numpy(), strict=True)
    assert np.shares_memory(loaded["7.shared"], loaded["7.row"])
    assert loaded["7.plain"].flags.owndata


@pytest.mark.parametrize("place", ["before", "after"])
def test_a_record_next_to_the_storages_is_still_verified(place):
    records = list(members(saved([torch.ones(2) * i for i in range(5)])).items())
    numbered = [at for at, (name, _) in enumerate(records) if "/data/" in name]
    note = b"a note that no tensor uses"
    records.insert(numbered[0] if place == "before" else numbered[-1] + 1, ("archive/data/9", note))
    data = zipped(records)
    assert ptfile.verify(data).ok
    assert not ptfile.verify(flipped(data, data.index(note))).ok


def test_two_tensors_with_one_fingerprint_are_told_apart_without_their_names(monkeypatch):
    values = np.random.default_rng(0).standard_normal(64).astype("f4")
    shuffled = np.random.default_rng(1).permutation(values)
    monkeypatch.delattr("ptfile.operations.match.by_values.NameSimilarity")
    report = ptfile.match({"a": values, "b": shuffled}, {"x": shuffled, "y": values})
    assert [(t.status, t.sources) for t in report.tensors] == [("exact", ("b",)), ("exact", ("a",))]
