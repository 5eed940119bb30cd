"""Compare targets on random programs. From the tests folder: python -m fuzz --count 5000 --jobs 16"""

import argparse
import gc
import itertools
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from conformance.targets import BY_NAME
from fuzz import reach, shrinking, trials
from fuzz.choices import Seeded

PATIENCE = 120  # seconds for one program


def _options():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    add = parser.add_argument
    add("--count", type=int, default=200, help="how many programs")
    add("--first", type=int, default=0, help="the number of the first")
    add("--target", action="append", choices=BY_NAME, help="several take turns; by default the simulators")
    add("--flips", type=float, default=trials.FLIPS, help="the chance to run again without a rewrite; 1 tries each")
    add("--longest", type=float, default=trials.LONGEST, help="simulate no program of more statements than this")
    add(
        "--crowded", type=int, default=0, metavar="N", help="give every Nth program more blocks than a GPU has room for"
    )
    add("--jobs", type=int, default=1)
    add("--seconds", type=float, default=float("inf"), help="start no program after this time")
    add("--patience", type=int, default=PATIENCE, help="seconds after which a program counts as hanging")
    add("--shrink", type=int, default=150, metavar="RUNS", help="to spend on one failure of each cause")
    add("--out", type=Path, default=Path("failures"), help="the folder for failing programs")
    add("--show", action="store_true", help="print the programs and run nothing")
    add("--replay", type=Path, nargs="+", help="run failing programs again, and with --shrink shorten them")
    options = parser.parse_args()
    options.target = options.target or ["simulate/sm_90a", "simulate/sm_80", "simulate/sm_90a"]
    return options


def _case(options, seed):
    crowded = bool(options.crowded) and seed % options.crowded == 0
    return BY_NAME[options.target[seed % len(options.target)]], crowded


def _work(options, pipe):
    gc.set_threshold(50_000)  # by default, collecting takes a tenth of the time
    while (seed := pipe.recv()) is not None:
        target, crowded = _case(options, seed)
        signal.alarm(options.patience)
        outcome = trials.examine(seed, target, options.flips, crowded, options.longest)
        signal.alarm(0)
        pipe.send(outcome)


def _outcomes(options):
    """Each program's outcome. One that crashes, hangs or spoils the GPU's context costs only its process."""
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + options.seconds
    seeds = itertools.takewhile(
        lambda _: time.monotonic() < deadline, range(options.first, options.first + options.count)
    )
    busy = {}

    def assign(pipe=None):
        if pipe is None:
            pipe, theirs = context.Pipe()
            context.Process(target=_work, args=(options, theirs), daemon=True).start()
            theirs.close()
        pipe.send(seed := next(seeds, None))
        if seed is not None:
            busy[pipe] = seed

    for _ in range(options.jobs):
        assign()
    while busy:
        for pipe in multiprocessing.connection.wait(busy):
            target, crowded = _case(options, seed := busy.pop(pipe))
            try:
                outcome = pipe.recv()
                if outcome.failure and target.device != "cpu" and "CUDA" in outcome.failure.details:
                    pipe = pipe.send(None)
            except EOFError:
                source, pipe = trials.source_of(Seeded(seed), target, crowded), None
                outcome = trials.Outcome(failure=trials.Failure(source, target, {}, "crash or hang", ""))
            assign(pipe)
            yield seed, outcome


def _shrunk(failure, tries, seed=None, crowded=False):
    """The failure with as short a program and as few switches as so many runs find."""
    best = failure

    def fails(source, switches=None):
        nonlocal best
        found = trials.attempt(source, failure.target, best.switches if switches is None else switches)
        is_same = bool(found) and (found.cause, found.target) == (failure.cause, failure.target)
        best = found if is_same and len(source) <= len(best.source) else best
        return is_same

    if seed is not None:
        shrinking.simplify_choices(seed, lambda made: trials.source_of(made, failure.target, crowded), fails, 3 * tries)
    shrinking.drop_statements(best.source, fails, tries)
    if best.switches and not fails(best.source, {}):
        for name in list(best.switches):
            fails(best.source, {other: value for other, value in best.switches.items() if other != name})
    return best


def _replay(options):
    failed = False
    for path in options.replay:
        if failure := trials.attempt(*trials.load(path.read_text())):
            failed, failure = True, _shrunk(failure, options.shrink) if options.shrink else failure
            path.write_text(failure.script())
        print(f"{path}: {failure.cause if failure else 'agrees'}", flush=True)
    return failed


def _campaign(options):
    if any(BY_NAME[name].device != "cpu" for name in options.target):
        import torch  # noqa: F401  (once, rather than in each process)
    reached, causes, start = Counter(), {}, time.monotonic()
    for seed, outcome in _outcomes(options):
        reached += outcome.reached + Counter({"programs: run": 1})
        if failure := outcome.failure:
            options.out.mkdir(parents=True, exist_ok=True)
            (options.out / f"{seed}.py").write_text(failure.script())
            print(f"program {seed} on {failure.target}: {failure.cause}", flush=True)
            causes.setdefault(failure.cause, []).append((len(failure.source), seed, failure))
    print(f"{reach.report(reached)}\n{time.monotonic() - start:.0f} s")
    for cause, found in causes.items():
        _, seed, failure = min(found)
        if options.shrink and cause != "crash or hang":
            failure = _shrunk(failure, options.shrink, seed, _case(options, seed)[1])
            (options.out / f"{seed}.py").write_text(failure.script())
        print(f"{len(found)} x {cause}, such as {options.out / f'{seed}.py'}", flush=True)
    return bool(causes)


def main():
    options = _options()
    if options.show:
        for seed in range(options.first, options.first + options.count):
            print(trials.source_of(Seeded(seed), *_case(options, seed)))
        return 0
    with tempfile.TemporaryDirectory() as os.environ["SMALTI_CACHE_DIR"]:
        return _replay(options) if options.replay else _campaign(options)


if __name__ == "__main__":
    sys.exit(main())
