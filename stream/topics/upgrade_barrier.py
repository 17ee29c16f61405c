"""Detects running processes of release 0.1, which cannot read what this release writes."""

from kafka import KafkaAdminClient

from stream.config import Config
from stream.kafka import get_topic_name


def has_outdated_members(admin: KafkaAdminClient, config: Config, *, trainers: bool) -> bool:
    """Return whether a worker of release 0.1 is running or, with `trainers`, also such a trainer.

    Only their group members have the client id `name`.
    """
    group_ids = [config.name, get_topic_name(config, "trainer")] if trainers else [config.name]
    return any(
        member["client_id"] == config.name
        for group in admin.describe_groups(group_ids).values()
        for member in group["members"]
    )
