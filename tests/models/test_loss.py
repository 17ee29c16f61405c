import torch

from stream.models.loss import compute_forecast_loss, compute_reconstruction_loss


def test_signal_decay_weights_by_inverse_root_of_lead_and_skips_gaps():
    target, mask = torch.tensor([[3.0, 9.0, 9.0, 4.0]]), torch.tensor([[1.0, 0.0, 0.0, 1.0]])
    assert compute_forecast_loss("signal_decay", torch.zeros(1, 4), target, mask) == (3 + 4 / 2) / 2
    assert compute_forecast_loss("mse", torch.zeros(1, 4), target, mask) == (9 + 16) / 2


def test_reconstruction_loss_counts_only_hidden_values():
    target, hidden_mask = torch.tensor([[100.0, 2.0, 3.0]]), torch.tensor([[0.0, 1.0, 1.0]])
    assert compute_reconstruction_loss(torch.zeros(1, 3), target, hidden_mask) == 2 + 3
