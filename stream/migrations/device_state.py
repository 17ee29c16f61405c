"""The format of a device's state record. Each stage contributes one function to a migration."""

from stream.migrations.base import StoredFormat
from stream.migrations.device_state_detection import migrate_detection_v1
from stream.migrations.device_state_document import DeviceStateDocument
from stream.migrations.device_state_forecasting import migrate_forecasting_v1
from stream.migrations.device_state_windowing import migrate_windowing_v1


def _migrate_v1(document: DeviceStateDocument) -> DeviceStateDocument:
    migrate_windowing_v1(document)
    migrate_forecasting_v1(document)
    migrate_detection_v1(document)
    return document


DEVICE_STATE_FORMAT = StoredFormat("device state", [_migrate_v1])
