"""`smalti group status`."""

import json
import os
import time
from typing import Annotated, Any

import typer

app = typer.Typer(no_args_is_help=True, help="Look at a running job of the process group.")


def _facts(address: str, secret: str, seconds: float) -> dict[str, Any]:
    from dataclasses import asdict

    from smalti.distributed.control.links import ask_status

    found = ask_status(address, secret, seconds)
    world = found.groups.get("world")
    active = world.members if world else ()
    return {
        "asked": found.member.rank,
        "epoch": world.epoch if world else None,
        "rules": asdict(found.rules),
        "members": [asdict(each) | {"active": each in active} for each in (found.view.members if found.view else ())],
        "failures": list(map(asdict, found.failures)),
    }


def _summary(facts: dict[str, Any]) -> str:
    rules, members = facts["rules"], facts["members"]
    epoch = f"rank {facts['asked']} is not active" if facts["epoch"] is None else f"epoch {facts['epoch']}"
    rows = [f"{epoch}, {len(members)} of {rules['max_ranks']} ranks alive, on_failure={rules['on_failure']}"]
    for member in members:
        state = "active" if member["active"] else "inactive"
        rows.append(f"  rank {member['rank']:<3} {state:<8} {member['address']:<21} {member['host']}")
    rows.append("recent failures:" if facts["failures"] else "no recent failures")
    for failure in facts["failures"]:
        moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(failure["time"]))
        rows.append(f"  {moment}  rank {failure['rank']} {failure['reason']}")
    return "\n".join(rows)


@app.command()
def status(
    address: Annotated[str, typer.Argument(help="HOST:PORT of any live rank.")],
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the answer.", min=0.01, max=3600)] = 5.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the members, the epoch and recent failures. The job's secret must be in SMALTI_SECRET."""
    from smalti.errors import SmaltiError

    try:
        if not (secret := os.environ.get("SMALTI_SECRET", "").strip()):
            raise SmaltiError("set SMALTI_SECRET to the secret that the job was started with")
        facts = _facts(address, secret, timeout)
    except (SmaltiError, ModuleNotFoundError) as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(1) from None
    print(json.dumps(facts) if as_json else _summary(facts))
