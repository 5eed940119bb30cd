"""`smalti cache info` and `smalti cache clear`."""

import json
from typing import Annotated, Any

import typer

app = typer.Typer(no_args_is_help=True, help="Look at or empty the disk cache of compiled kernels.")


def size_text(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"


def cache_facts() -> dict[str, Any]:
    from dataclasses import asdict

    from smalti.toolchain.cache import DiskCache

    facts = DiskCache().info()
    return asdict(facts) | {"folder": str(facts.folder)}


def cache_summary(facts: dict[str, Any]) -> str:
    usage = f"{facts['entries']} entries, {size_text(facts['size'])} of {size_text(facts['limit'])}"
    return f"{facts['folder']}: {usage}" + (f"; {facts['problem']}" if facts["problem"] else "")


@app.command()
def info(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show where the cache is, how much it holds, and its limit."""
    facts = cache_facts()
    print(json.dumps(facts) if as_json else cache_summary(facts))


@app.command()
def clear() -> None:
    """Remove every entry. Other files in the folder stay."""
    from smalti.toolchain.cache import DiskCache

    cache = DiskCache()
    print(f"Removed {cache.clear()} entries from {cache.folder}.")
    if left := cache.info().entries:
        typer.echo(
            f"{left} entries remain: they cannot be removed, or a running program has just added them.", err=True
        )
        raise typer.Exit(1)
