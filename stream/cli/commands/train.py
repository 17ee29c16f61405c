"""`sensorcast train`"""

from stream.cli import options
from stream.cli.commands import sensorcast
from stream.config import Config


@sensorcast.command()
@options.config_argument
@options.pass_config
def train(config: Config) -> None:
    """Run only the trainer, for workers that were started with --no-trainer."""
    options.require_step_and_channels(config)

    from stream.process.log_setup import configure_logging
    from stream.process.signals import stop_on_signals
    from stream.trainer.leader_election import run_trainer

    configure_logging("trainer")
    run_trainer(config, stop_on_signals())
