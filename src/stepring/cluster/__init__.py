"""The files that connect a cluster to Prometheus and Grafana. Private."""

from stepring.cluster._config import write_cluster_config
from stepring.cluster._plan import make_plan

__all__ = ["make_plan", "write_cluster_config"]
