"""Logging configuration for long-running processes."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any


class _JsonLinesFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "pid": record.process,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logging(role: str) -> None:
    """Log to standard error, tagged with `role`: plain text on a terminal, else JSON lines."""
    handler = logging.StreamHandler()
    text_formatter = logging.Formatter(f"%(asctime)s {role} %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(text_formatter if sys.stderr.isatty() else _JsonLinesFormatter(role))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("stream").setLevel(logging.INFO)


class _GroupLogger(logging.LoggerAdapter[logging.Logger]):
    def __init__(self, logger: logging.Logger, group_name: str | None) -> None:
        super().__init__(logger)
        self._prefix = f"Group {group_name}: " if group_name else ""

    def process(self, msg: object, kwargs: Any) -> tuple[str, Any]:
        return f"{self._prefix}{msg}", kwargs


def get_group_logger(
    logger: logging.Logger, group_name: str | None
) -> logging.LoggerAdapter[logging.Logger]:
    """Return a view of `logger` whose messages begin with the group's name, if there is one."""
    return _GroupLogger(logger, group_name)
