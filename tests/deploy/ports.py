"""Converts tensors as firmware would, from nothing but what a deployed file says of a port."""

import numpy as np
import torch


def to_bytes(tensor, dtype, scale, zero_point, nhwc):
    array = (tensor.permute(0, 2, 3, 1) if nhwc else tensor).numpy()
    if scale and array.dtype != dtype:
        levels = np.rint(array.astype(np.float32) / np.float32(scale)) + zero_point
        array = np.clip(levels, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return array.astype(dtype).tobytes()


def assert_holds(array, expected, scale, zero_point, nhwc, tolerance=0):
    if scale and expected.is_floating_point():
        array = (array.astype(np.float32) - np.float32(zero_point)) * np.float32(scale)
    tensor = torch.from_numpy(np.array(array)).to(expected.dtype)
    tensor = tensor.permute(0, 3, 1, 2) if nhwc else tensor
    torch.testing.assert_close(tensor, expected, rtol=tolerance, atol=tolerance)
