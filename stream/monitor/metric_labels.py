"""Converts the names of device labels to Prometheus label names."""

import re
from collections.abc import Iterable
from itertools import chain, count

#: Names that other labels of the same series or alerts have.
RESERVED_LABEL_NAMES = frozenset(
    (
        *("pipeline", "group", "device", "channel", "kind", "reason"),  # The exporter.
        *("severity", "scope", "grafana_url"),  # deploy/prometheus.
        *("alertname", "alertstate", "le", "quantile"),  # Prometheus.
        # Labels of a scrape target, which the rules drop.
        *("job", "instance", "namespace", "service", "endpoint", "node", "pod", "container"),
    )
)
_PREFIX = "label_"


def map_label_names(names: Iterable[str]) -> dict[str, str]:
    """Return a distinct, valid and unreserved Prometheus name for each of `names`.

    A name that already qualifies is never changed.
    """
    converted = {name: _convert_name(name) for name in sorted(names)}
    result = {name: name for name, new_name in converted.items() if name == new_name}
    for name, new_name in converted.items():
        if name not in result:
            candidates = chain([new_name], (f"{new_name}_{number}" for number in count(2)))
            result[name] = next(item for item in candidates if item not in result.values())
    return result


def _convert_name(name: str) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    # Prometheus reserves `__*`, and renames a label that collides with a target's to `exported_*`.
    is_usable = name[:1].isalpha() and not name.startswith("exported_")
    return name if is_usable and name not in RESERVED_LABEL_NAMES else _PREFIX + name
