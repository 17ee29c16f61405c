"""Monitoring of devices and the model: drift detection, incidents and Prometheus metrics."""

from stream.monitor.group_monitor import GroupMonitor
from stream.monitor.monitor import Monitor

__all__ = ["GroupMonitor", "Monitor"]
