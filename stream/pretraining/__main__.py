"""Pretrain CARD on simulated sensor series, and write the weights that the package ships."""

import logging
from pathlib import Path

import click
import torch

from stream.errors import UserError
from stream.models.forecasters.card.pretrained import WEIGHTS_FILE
from stream.pretraining.trainer import Pretrainer, PretrainingSettings

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--steps", type=click.IntRange(1), default=PretrainingSettings.steps)
@click.option("--batch-size", type=click.IntRange(2), default=PretrainingSettings.batch_size)
@click.option("--seed", type=click.IntRange(0, 2**32), default=PretrainingSettings.seed)
@click.option("--checkpoint", type=_FILE, default="build/pretraining.safetensors")
@click.option("--out", type=_FILE, default=str(WEIGHTS_FILE), show_default="the package's weights")
def run_pretraining(steps: int, batch_size: int, seed: int, checkpoint: Path, out: Path) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    torch.set_flush_denormal(True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pretrainer = Pretrainer(PretrainingSettings(steps, batch_size, seed), device)
    try:
        pretrainer.train(checkpoint)
    except UserError as error:
        raise click.ClickException(str(error)) from None
    pretrainer.save_weights(out)


if __name__ == "__main__":
    run_pretraining()
