import numpy as np
import pytest

from stream.models.imputation import fill_gaps


def test_gaps_are_forward_filled_and_leading_gap_gets_mean():
    windows = np.float32([[[np.nan, 4, np.nan, 2, 0]]])
    first_observed, deviation = fill_gaps(windows)
    assert windows.tolist() == [[[2, 4, 4, 2, 0]]]
    assert (first_observed.item(), deviation.item()) == (1, pytest.approx(np.std([4, 2, 0])))
