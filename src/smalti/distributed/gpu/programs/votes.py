"""Agreeing across hosts. `votes` has a word from each rank, of which this rank's is number RANK."""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-incomplete-defs
# mypy: disable-error-code="valid-type,index,attr-defined,operator"
from typing import Any

import smalti.language as T
from smalti.distributed.gpu.layout import (
    CAUSES,
    INHERITED,
    Cause,
    Host,
    Phase,
    Word,
)
from smalti.distributed.gpu.programs.common import Alarm, Page, Words, needed, record, system
from smalti.language.peers import elapsed, new_stopwatch


def _votes() -> Any:
    return T.Tensor((T.dynamic("ranks"),), "int64")


@T.macro
def _await_end(words, page):
    """Wait until the host has ended the transport, or the timeout has passed."""
    waiting: Any = T.alloc_var("bool", init=True)
    stopwatch = new_stopwatch()
    while waiting:
        waiting = (system("load", page[Host.PHASE]) != Phase.ENDED) & (elapsed(stopwatch) < words[Word.TIMEOUT])


def begin():
    Votes = _votes()

    @T.prim_func
    def begin(votes: Votes, words: Words, page: Page, alarm: Alarm, digest: T.int64):
        with T.Kernel(1, threads=1):
            words[Word.ROUND] += 1
            votes[words[Word.RANK]] = digest | system("load", alarm[0])
            if words[Word.STATUS] == 0:
                words[Word.DIGEST] = digest
            system("store", page[Host.BEGUN], words[Word.ROUND])

    return begin


def compare():
    """If the ranks made different calls, tell the host, and hold back the transfers until it has stopped them."""
    Votes = _votes()

    @T.prim_func
    def compare(votes: Votes, words: Words, page: Page):
        with T.Kernel(1, threads=1):
            words[Word.ALARMS] = 0
            for peer in T.serial(votes.shape[0]):
                words[Word.ALARMS] |= votes[peer] & CAUSES
                if (votes[peer] ^ votes[words[Word.RANK]]) & ~CAUSES != 0:
                    system("store", page[Host.DIFFERS], 1)
            if system("load", page[Host.DIFFERS]) != 0:
                _await_end(words, page)

    return compare


def hold():
    """Tell the host that the result is here. Vote for the round only if the host will report that to the next view."""
    Votes = _votes()

    @T.prim_func
    def hold(votes: Votes, words: Words, page: Page, was_queued: T.int32):
        with T.Kernel(1, threads=1):
            votes[words[Word.RANK]] = 0
            waiting: Any = T.alloc_var("bool", init=was_queued != 0)
            stopwatch = new_stopwatch()
            while waiting:
                phase = system("load", page[Host.PHASE])
                waiting = elapsed(stopwatch) < words[Word.TIMEOUT]
                if phase == Phase.ENDED or system("load", page[Host.DIFFERS]) != 0:
                    waiting = False
                elif phase == Phase.OPEN:
                    system("store", page[Host.HELD], words[Word.ROUND])
                    if system("load", page[Host.PHASE], fenced=True) == Phase.OPEN:
                        votes[words[Word.RANK]], waiting = words[Word.ROUND], False

    return hold


def decide():
    """A round stands if all have voted for it, or if the next view says that all survivors hold it."""
    Votes = _votes()

    @T.prim_func
    def decide(
        votes: Votes,
        words: Words,
        page: Page,
        alarm: Alarm,
        notice: Alarm,
        members: T.int64,
        needs: T.int64,
        adapts: T.int32,
        ticket: T.int32,
    ):
        with T.Kernel(1, threads=1):
            agreed: Any = T.alloc_var("bool", init=system("load", page[Host.PHASE]) != Phase.ENDED)
            for peer in T.serial(votes.shape[0]):
                agreed = agreed and votes[peer] == words[Word.ROUND]
            fault: Any = T.alloc_var("int64", init=T.if_then_else(agreed, 0, Cause.OUT))
            if not agreed:
                _await_end(words, page)
                if system("load", page[Host.PHASE]) == Phase.ENDED:
                    cut, cause = system("load", page[Host.CUT]), system("load", page[Host.CAUSE])
                    fault = T.if_then_else(cut >= words[Word.ROUND], 0, cause)
            missing = needed(words, needs, adapts) & ~members
            if words[Word.STATUS] != 0:
                words[Word.SKIPPED] = 1
            elif fault != 0:
                words[Word.STATUS] = fault
            elif words[Word.ALARMS] != 0:
                words[Word.STATUS] = words[Word.ALARMS] * INHERITED
            elif missing != 0:
                words[Word.STATUS], words[Word.CULPRITS] = Cause.LOST, missing
            record(words, page, alarm, notice, ticket, members)
            system("store", page[Host.FINISHED], words[Word.ROUND])

    return decide
