"""`smalti explain`: what the compiler makes of a kernel."""

from pathlib import Path
from typing import Annotated

import typer

from smalti.cli.loading import file_of, load_kernel
from smalti.errors import SmaltiError

SETTINGS = {"ignore_unknown_options": True}  # so that an argument may be a negative number


def explain(
    kernel: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", help="A kernel, or a function that gives one.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Such as 4096 or dtype=float16.")] = None,
    target: Annotated[str | None, typer.Option("--target", "-t", help="Such as sm_80 or cuda/sm_90a.")] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page with pictures and each pass's IR, instead.")
    ] = None,
) -> None:
    """Show each line's instructions, layouts and rewrites, and the kernel's registers and memory. Needs no GPU.

    smalti explain matmul.py:matmul 4096 4096 k=4096 --html matmul.html
    """
    from smalti.bundles import read_target
    from smalti.cli.outputs import check_output, write_text

    try:
        if html:
            check_output(html, (".html", ".htm"), b"<!DOCTYPE html>", [file_of(kernel)])
        explanation = load_kernel(kernel, arguments or ()).explain(target and read_target(target))
        if html is None:
            print(explanation)
            return
        write_text(html, explanation.html())
    except SmaltiError as error:
        typer.echo(f"{type(error).__name__}: {error}", err=True)
        raise typer.Exit(1) from None
    print(f"Wrote {html}.")
