"""Slicing a `SparseTensor` along its first dimension."""

import numpy as np

import raydata_stats as rs
from raydata_stats.operators.unbatch import slices


def test_values_in_any_order_reach_their_rows():
    tensor = rs.SparseTensor([[3, 1], [0, 2], [3, 0], [1, 1]], [1, 2, 3, 4], [5, 3])
    rows = slices(tensor).rows()
    assert [row.values.tolist() for row in rows] == [[2], [4], [], [1, 3], []]
    np.testing.assert_array_equal([row.to_dense() for row in rows], tensor.to_dense())
