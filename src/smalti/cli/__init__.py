"""The `smalti` command. Each subcommand has a module, which imports what it needs only when it runs."""

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _describe() -> None:
    """A compiler and runtime for GPU tile programs."""


def main() -> None:
    app()
