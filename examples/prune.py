"""Sets the smallest values of each matrix to zero, with one tensor in memory at a time.

python prune.py SOURCE TARGET FRACTION

A TARGET with a final slash is a model folder, with the source's config and tokenizer.
"""

import sys
from functools import partial

import numpy as np

import ptfile
from ptfile import lazy


def prune(fraction, matrix):
    magnitudes = np.abs(matrix.astype("float32"))
    return np.where(magnitudes < np.quantile(magnitudes, fraction), np.zeros_like(matrix), matrix)


def main(source, target, fraction):
    thin = partial(prune, float(fraction))
    with ptfile.open(source) as model:
        result = dict(model)
        for name, tensor in model.items():
            if tensor.ndim == 2 and "float" in tensor.dtype.name:
                result[name] = lazy.call(thin, tensor, shape=tensor.shape, dtype=tensor.dtype)
        model.tree = result  # converting it, unlike saving, brings the files beside it
        ptfile.convert(model, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
