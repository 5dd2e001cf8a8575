"""PromQL that keeps a panel to a few lines, however many ranks, GPUs or hosts there are."""

# Grafana escapes a variable with many values for a regular expression, and one with a single
# value for a plain string. So `$host` goes with `=~`, and `$job` with `=`.
JOB = 'job_name="$job"'
HOST = 'instance=~"$host"'
WINDOW = "[$__rate_interval]"
SHOWN = 5


def rate(series: str) -> str:
    return f"rate({series}{WINDOW})"


def mean(series: str) -> str:
    return f"avg_over_time({series}{WINDOW})"


def peak(series: str) -> str:
    return f"max_over_time({series}{WINDOW})"


def spread(query: str) -> dict[str, str]:
    return {
        "highest": f"max({query})",
        "median": f"quantile(0.5, {query})",
        "lowest": f"min({query})",
    }


def extremes(query: str, on: str, pick: str = "topk") -> str:
    """The few series that stand out over the whole time range. `query` must use WINDOW.

    A plain `topk` chooses again at each point, and so can draw a piece of every series.
    """
    overall = query.replace(WINDOW, "[$__range] @ end()")
    return f"({query}) and on ({on}) {pick}({SHOWN}, {overall})"
