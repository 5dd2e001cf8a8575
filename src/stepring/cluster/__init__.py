"""The files that connect a cluster to Prometheus and Grafana. Private."""
