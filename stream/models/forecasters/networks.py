"""The registry of networks, and the roles that they fill."""

from stream.models.base import Network
from stream.models.forecasters.card.network import Card
from stream.models.forecasters.informer.network import Informer

#: By kind. Each kind is also a value of the `model.kind` setting.
NETWORKS: dict[str, type[Network]] = {network.kind: network for network in (Card, Informer)}
#: Forecasts wherever no other network does.
DEFAULT_NETWORK = Card.kind
#: Forecasts under `model.kind: auto` when the context is long.
LONG_CONTEXT_NETWORK = Informer.kind
