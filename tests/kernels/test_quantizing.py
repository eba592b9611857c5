"""The encoder of Q8_0, against the gguf package."""

import gguf
import numpy as np
import pytest
import torch

import ptfile
from ptfile.formats.foreign.gguf.quantizing import QuantizedBlocks
from ptfile.tensors.adapters import as_tensor


def make_hard_rows():
    """Blocks of every magnitude, of zeros, and of values halfway between two codes or nearly so."""
    random = np.random.default_rng(0)
    sized = random.standard_normal((340, 96)) * 2.0 ** np.linspace(-152, 13, 340)[:, None]
    halves = np.tile(np.arange(-127, 127, dtype="f4") + 0.5, 3)[: 24 * 31].reshape(24, 31)
    near = [halves, np.nextafter(halves, 0), np.nextafter(halves, 2 * halves)]
    peaked = np.pad(np.concatenate(near), ((0, 0), (0, 1)), constant_values=127).reshape(-1, 96)
    return np.concatenate([sized, peaked, np.zeros((1, 96)), -np.zeros((1, 96))], dtype="f4")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_q8_0_has_the_bytes_of_the_gguf_package(dtype):
    values = torch.from_numpy(make_hard_rows()).to(dtype)
    with np.errstate(all="ignore"):
        expected = gguf.quantize(values.float().numpy(), gguf.GGMLQuantizationType.Q8_0)
    assert np.array_equal(QuantizedBlocks(as_tensor(values), "Q8_0").numpy(), expected)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e7])
def test_a_value_that_no_block_can_hold_is_refused(value):
    values = np.ones((70, 64), "f4")
    values[69, 3] = value
    with pytest.raises(ptfile.Error, match="which Q8_0 cannot hold"):
        QuantizedBlocks(as_tensor(values), "Q8_0").numpy()


def test_a_value_beyond_float16_fits_if_its_scale_does():
    values = np.full((1, 32), 1e6, "f4")
    expected = gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)
    assert np.array_equal(QuantizedBlocks(as_tensor(values), "Q8_0").numpy(), expected)
