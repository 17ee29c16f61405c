"""Seeded random arguments for a `ProgramRunner`."""

import torch


def make_random_inputs(runner):
    torch.manual_seed(0)
    weights, *rest = runner.program.make_example_inputs()
    if runner.signature.task == "predict":
        values, mask, calendar = rest
        return weights, torch.randn_like(values), torch.rand_like(mask).gt(0.1).float(), calendar
    dropout_mask_buffer, values, observed, visible, calendar = rest
    dropout_mask_buffer = torch.rand(len(dropout_mask_buffer)).gt(0.3).to(torch.uint8)
    visible = torch.rand_like(visible).gt(0.1).float()
    return weights, dropout_mask_buffer, torch.randn_like(values), observed, visible, calendar
