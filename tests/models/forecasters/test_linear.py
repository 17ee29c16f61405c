import numpy as np

from stream.models.forecasters.linear import predict_linear


def test_forecast_is_independent_of_batch():
    rng = np.random.default_rng(0)
    windows, coefficients = (
        rng.random((50, 3, 70), np.float32),
        rng.random((64, 8), np.float32),
    )
    batched = predict_linear(windows, coefficients)
    np.testing.assert_allclose(batched, windows[..., -64:] @ coefficients, rtol=1e-5)
    np.testing.assert_array_equal(batched[17:18], predict_linear(windows[17:18], coefficients))
