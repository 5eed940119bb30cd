"""Agreeing across hosts. `votes` has a word from each rank, of which this rank's is number RANK."""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-incomplete-defs
# mypy: disable-error-code="valid-type,index,attr-defined,operator"
from typing import Any

import smalti.language as T
from smalti.distributed.gpu.layout import (
    ALARMS,
    BEGUN,
    CAUSE,
    CAUSES,
    CULPRITS,
    CUT,
    DIFFERS,
    DIGEST,
    ENDED,
    FINISHED,
    HELD,
    INHERITED,
    LOST,
    OPEN,
    OUT,
    PATIENCE,
    RANK,
    ROUND,
    SKIPPED,
    STATE,
    STATUS,
)
from smalti.distributed.gpu.programs.common import Alarm, Page, Words, record, system


def _votes() -> Any:
    return T.Tensor((T.dynamic("ranks"),), "int64")


def begin():
    Votes = _votes()

    @T.prim_func
    def begin(votes: Votes, words: Words, page: Page, alarm: Alarm, digest: T.int64):
        with T.Kernel(1, threads=1):
            words[ROUND] += 1
            votes[words[RANK]] = digest | system("load", alarm[0])
            if words[STATUS] == 0:
                words[DIGEST] = digest
            system("store", page[BEGUN], words[ROUND])

    return begin


def compare():
    """If the ranks made different calls, tell the host, and hold back the transfers until it has stopped them."""
    Votes = _votes()

    @T.prim_func
    def compare(votes: Votes, words: Words, page: Page):
        with T.Kernel(1, threads=1):
            words[ALARMS] = 0
            for peer in T.serial(votes.shape[0]):
                words[ALARMS] |= votes[peer] & CAUSES
                if (votes[peer] ^ votes[words[RANK]]) & ~CAUSES != 0:
                    system("store", page[DIFFERS], 1)
            differs = system("load", page[DIFFERS]) != 0
            polls: Any = T.alloc_var("int64", init=T.if_then_else(differs, words[PATIENCE], 0))
            while polls > 0:
                polls = T.if_then_else(system("load", page[STATE]) == ENDED, 0, polls - 1)

    return compare


def hold():
    """Tell the host that the result is here. Vote for the round only if the host will report that to the next view."""
    Votes = _votes()

    @T.prim_func
    def hold(votes: Votes, words: Words, page: Page, was_queued: T.int32):
        with T.Kernel(1, threads=1):
            votes[words[RANK]] = 0
            polls: Any = T.alloc_var("int64", init=T.if_then_else(was_queued != 0, words[PATIENCE], 0))
            while polls > 0:
                state = system("load", page[STATE])
                polls -= 1
                if state == ENDED or system("load", page[DIFFERS]) != 0:
                    polls = 0
                elif state == OPEN:
                    system("store", page[HELD], words[ROUND])
                    if system("load", page[STATE], fenced=True) == OPEN:
                        votes[words[RANK]], polls = words[ROUND], 0

    return hold


def decide():
    """A round stands if all have voted for it, or if the view that ends the wire says that all survivors hold it."""
    Votes = _votes()

    @T.prim_func
    def decide(votes: Votes, words: Words, page: Page, alarm: Alarm, members: T.int64, needs: T.int64, ticket: T.int32):
        with T.Kernel(1, threads=1):
            agreed: Any = T.alloc_var("bool", init=system("load", page[STATE]) != ENDED)
            for peer in T.serial(votes.shape[0]):
                agreed = agreed and votes[peer] == words[ROUND]
            polls: Any = T.alloc_var("int64", init=T.if_then_else(agreed, 0, words[PATIENCE]))
            fault: Any = T.alloc_var("int64", init=T.if_then_else(agreed, 0, OUT))
            while polls > 0:
                polls -= 1
                if system("load", page[STATE]) == ENDED:
                    cut, cause = system("load", page[CUT]), system("load", page[CAUSE])
                    fault, polls = T.if_then_else(cut >= words[ROUND], 0, cause), 0
            if words[STATUS] != 0:
                words[SKIPPED] = 1
            elif fault != 0:
                words[STATUS] = fault
            elif words[ALARMS] != 0:
                words[STATUS] = words[ALARMS] * INHERITED
            elif needs & ~members != 0:
                words[STATUS], words[CULPRITS] = LOST, needs & ~members
            record(words, alarm, ticket, members)
            system("store", page[FINISHED], words[ROUND])

    return decide
