"""`stepring cluster-config`."""

from pathlib import Path
from typing import Annotated

import typer

from stepring._words import plain


def cluster_config(
    remote_write_url: Annotated[
        str, typer.Option(metavar="URL", help="Where the nodes write their metrics.")
    ],
    sigv4_region: Annotated[
        str | None, typer.Option(metavar="REGION", help="Sign for Amazon Managed Prometheus.")
    ] = None,
    role: Annotated[str, typer.Option(help="controller, compute or login.")] = "compute",
    advanced: Annotated[
        bool, typer.Option("--advanced", help="More node collectors and DCGM fields.")
    ] = False,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="DIR", help="Where to write the files.")
    ] = Path("stepring-cluster"),
    query_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Where Grafana reads.", show_default="by the write URL"),
    ] = None,
    forward: Annotated[
        str | None,
        typer.Option(metavar="URL", help="An OTLP/HTTP endpoint for jobs' logs and traces."),
    ] = None,
    forward_token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Holds that endpoint's bearer token.")
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Leave out dcgm, efa or slurm. Can be repeated."),
    ] = None,
    port: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=PORT",
            help="Move node, dcgm, efa, slurm, stepring (a job's metrics), otlp-grpc, otlp-http"
            " or agent. Can be repeated.",
        ),
    ] = None,
    interval: Annotated[
        int, typer.Option(min=1, max=120, metavar="SECONDS", help="Between samples.")
    ] = 15,
    image: Annotated[
        str | None, typer.Option(metavar="NAME", help="The container image that runs serve.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace edited files too.")] = False,
) -> None:
    """Write the files that connect a cluster to Prometheus and Grafana."""
    from stepring.cluster import make_plan, write_cluster_config

    plan = make_plan(
        remote_write_url,
        sigv4_region=sigv4_region,
        role=role,
        advanced=advanced,
        query_url=query_url,
        forward=forward,
        forward_token_file=forward_token_file,
        without=without or (),
        ports=port or (),
        interval_s=interval,
        image=image,
    )
    for line in write_cluster_config(plan, output, force):
        print(plain(line))
