"""Cutting a batch into tiles of `WIDTH` vectors. The last vector is repeated to fill the last tile."""

import numpy as np

from trialwise.compiled.jit import step
from trialwise.compiled.lanes import SINGLE_WIDTH, WIDTH
from trialwise.util.arrays import Array


def tiles(batch: Array) -> Array:
    """From an array of shape (..., vectors) to a C-ordered one of shape (tiles, ..., WIDTH).

    Args:
        batch: An array whose last axis runs over the vectors.

    Returns:
        The tiles, which hold `SINGLE_WIDTH` values of `float32` if that is the dtype of `batch`.
    """
    width = SINGLE_WIDTH if batch.dtype == np.float32 else WIDTH
    if padding := -batch.shape[-1] % width:
        batch = np.concatenate([batch, batch[..., -1:].repeat(padding, axis=-1)], axis=-1)
    tiled = batch.reshape(*batch.shape[:-1], batch.shape[-1] // width, width)
    return np.array(np.moveaxis(tiled, -2, 0), dtype=np.float32 if batch.dtype == np.float32 else float, order="C")


@step
def gather(batch: Array, columns: Array, tile: Array) -> None:
    """Within a kernel: fill one tile from the first of these columns of a parameter-by-vector batch.

    Args:
        batch: The batch.
        columns: The vectors to take.
        tile: The array to fill, by parameter and lane.
    """
    for lane in range(tile.shape[1]):
        column = columns[min(lane, len(columns) - 1)]
        for row in range(batch.shape[0]):
            tile[row, lane] = batch[row, column]
