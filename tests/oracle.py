"""torch as the judge, bit for bit."""

import io

import ml_dtypes
import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn

import ptfile
from ptfile.dtypes import TORCH_DTYPES

DENSE = [name for name, dtype in TORCH_DTYPES.items() if dtype.kind in "biufc"]
DENSE.remove("bcomplex32")  # torch 2.13 lacks it
if not hasattr(ml_dtypes, "complex32"):  # its oldest release that ptfile supports
    DENSE.remove("complex32")
CLASSIC = [name for name in DENSE if TORCH_DTYPES[name]._storage]


def saved(tree, container="zip", **options):
    buffer = io.BytesIO()
    torch.save(tree, buffer, _use_new_zipfile_serialization=container == "zip", **options)
    return buffer.getvalue()


def save_as_holes(tensors, path):
    """A large file that takes no room. Its first byte of data is set, so that it counts as filled."""
    with torch.serialization.skip_data():
        torch.save(tensors, path)
    with ptfile.open(path) as checkpoint, open(path, "r+b") as file:
        file.seek(next(iter(checkpoint.values())).storage.file_offset)
        file.write(b"\1")


def random_tensor(dtype, *shape, seed=0):
    """Every bit pattern may occur, NaNs too."""
    dtype = getattr(torch, dtype)
    count = int(np.prod(shape)) * dtype.itemsize
    data = np.random.default_rng(seed).integers(2 if dtype is torch.bool else 256, size=count)
    return torch.from_numpy(data.astype("u1")).view(dtype).reshape(shape)


def bits(value):
    if not isinstance(value, torch.Tensor):
        array = np.asarray(value)
        return array.dtype.name, array.shape, array.tobytes()
    value = value.detach().resolve_conj().resolve_neg()
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    data = value.view(integers.get(value.element_size(), value.dtype)).numpy().tobytes()
    return str(value.dtype).removeprefix("torch."), tuple(value.shape), data


def assert_same(found, expected):
    """Two flat mappings of tensors or arrays, names and order included."""
    assert list(found) == list(expected)
    for name in expected:
        assert bits(found[name]) == bits(expected[name]), name


@st.composite
def views(draw, base):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    strides = [draw(st.integers(0, 7)) for _ in shape]
    return base.as_strided(shape, strides, draw(st.integers(0, 20)))


@st.composite
def trees(draw, dtypes=DENSE):
    """Containers of values and of views, some of which share a storage."""
    names = draw(st.lists(st.sampled_from(dtypes), min_size=1, max_size=3))
    bases = [random_tensor(name, 128, seed=index) for index, name in enumerate(names)]
    leaves = st.sampled_from(bases).flatmap(views) | st.integers() | st.text(max_size=3) | st.none()
    return draw(
        st.recursive(
            leaves,
            lambda inner: (
                st.lists(inner, max_size=3)
                | st.tuples(inner, inner)
                | st.dictionaries(st.text("abc", min_size=1, max_size=2), inner, max_size=3)
            ),
            max_leaves=8,
        )
    )


def assert_same_tree(found, expected):
    if isinstance(expected, torch.Tensor):
        assert bits(found) == bits(expected)
        return
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_same_tree(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same_tree(*pair)
    else:
        assert found == expected


class Net(nn.Module):
    """Has a tie, a gap in its layer numbers, and tensors that state_dict() leaves out."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.BatchNorm1d(4))
        self.embed, self.head = nn.Linear(4, 4, bias=False), nn.Linear(4, 4)
        self.head.weight = self.embed.weight
        self.register_buffer("scratch", torch.rand(5), persistent=False)
        self.cached = torch.rand(4)

    def forward(self, x):
        return self.head(self.embed(self.body(x))) + self.cached


def training_checkpoint():
    torch.manual_seed(0)
    net = Net()
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    net(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    return {"epoch": 3, "state_dict": net.state_dict(), "optimizer": optimizer.state_dict()}
