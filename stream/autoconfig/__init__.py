"""The `init` command: generates a commented config from a file or from a sample of a topic."""

from stream.autoconfig.builder import generate_file_config, generate_topic_config

__all__ = ["generate_file_config", "generate_topic_config"]
