import pytest
import torch

from stream.models.base import Architecture, Dropout
from stream.models.compiler.functional import build_network
from stream.models.forecasters.card.blocks import compute_ema
from testkit.plain_card import PlainCard, build_ema_matrix


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "hyperparameters",
    [
        {"channels": 7, "context": 96},
        {"channels": 1, "context": 37},
        {"channels": 40, "context": 32, "blend": 1},
        {"channels": 3, "context": 300, "width": 32, "heads": 4},
    ],
)
def test_card_matches_reference_implementation(hyperparameters, training):
    architecture = Architecture(**hyperparameters, horizon=24, dropout=0)
    card = build_network(architecture).train(training)
    torch.manual_seed(1)
    for name, tensor in card.state_dict().items():
        if "norm" in name:
            tensor.uniform_(0.5, 1.5)
    plain, values = (
        PlainCard.from_card(card),
        5 + 3 * torch.randn(6, architecture.channels, architecture.context),
    )
    forecast = card(values, torch.ones_like(values), torch.empty(6, 0, 5), Dropout()).forecast
    torch.testing.assert_close(forecast, plain(values), atol=1e-4, rtol=1e-4)


def test_ema_matches_matrix_form_on_long_axis():
    x = torch.randn(200, 3)
    torch.testing.assert_close(compute_ema(x), build_ema_matrix(200) @ x)
