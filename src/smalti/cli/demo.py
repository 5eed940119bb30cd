"""`smalti demo`."""

import typer


def demo() -> None:
    """Compile a matmul, run it, check it, and say where it ran."""
    from smalti.cli.bench.demo import demonstrate

    if not demonstrate(typer.echo):
        raise typer.Exit(1)
