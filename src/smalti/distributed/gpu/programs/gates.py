"""Agreeing within a host."""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-incomplete-defs
# mypy: disable-error-code="valid-type,index,attr-defined,operator"
from typing import Any

import smalti.language as T
from smalti.distributed.gpu.layout import (
    AGAIN,
    ARRIVAL,
    BUFFERS,
    CAUSES,
    CLOSING,
    CULPRITS,
    DIFFERENT,
    DIGEST,
    DONE,
    FURTHER,
    GONE,
    HELPERS,
    INHERITED,
    LAST,
    LATE,
    LOST,
    MASK,
    MOST_RANKS,
    OPTIONAL,
    OUT,
    PATIENCE,
    RANK,
    REPEATED,
    ROUND,
    SKIPPED,
    STATUS,
    TOLERANT,
)
from smalti.distributed.gpu.programs.common import Alarm, Page, Words, bit, buffer_at, has, record, system

_POLLS_BETWEEN_NOTICES = 32  # the page is much farther away than a peer


@T.macro
def _await_arrival(flags, words, page, peer, goal, outcome):
    """A compare-and-swap that loses has seen news, so this ends within the patience."""
    waiting: Any = T.alloc_var("bool", init=True)
    polls: Any = T.alloc_var("int64")
    while waiting:
        seen = system("load", flags[peer, 0])
        polls += 1
        if seen >= goal:
            waiting = False
        elif seen % ARRIVAL != 0:
            outcome[peer], waiting = T.cast(seen % ARRIVAL, "int32"), False
        elif polls % _POLLS_BETWEEN_NOTICES == 0:
            gone = system("load", page[GONE])
            if has(gone, words[RANK]):
                outcome[peer], waiting = OUT, False
            elif has(gone, peer):
                system("cas", flags[peer, 0], seen + LOST, seen)
            elif polls >= words[PATIENCE]:
                system("cas", flags[peer, 0], seen + LATE, seen)


def gate():
    """End a round: arrive, and learn who else has. A rank's flags are an arrival word and a digest per buffer.

    The digest takes in the gate's number and the count of skipped calls, so ranks that are out of step differ. FURTHER
    gates stop short of the round LAST, as a part for an absent rank may be the longest. A CLOSING one leaps to it.
    """
    ranks, pitch = T.dynamic("ranks"), T.dynamic("pitch", "int64")
    Flags = T.StridedTensor((ranks, 1 + BUFFERS), (pitch, 1), "int64")

    @T.prim_func
    def gate(
        flags: Flags,
        words: Words,
        page: Page,
        alarm: Alarm,
        digest: T.int64,
        needs: T.int64,
        kind: T.int32,
        number: T.int32,
        ticket: T.int32,
    ):
        with T.Kernel(1, threads=MOST_RANKS):
            thread = T.get_thread_binding()
            outcome = T.alloc_shared((MOST_RANKS,), "int32")
            status, mask, rank = words[STATUS], words[MASK], T.cast(words[RANK], "int32")
            before, place = words[ROUND], 1 + buffer_at(words, 1)
            after = T.if_then_else(number == CLOSING, words[LAST], before + 1)
            runs = status == 0 and after > before and (number != FURTHER or after < words[LAST])
            own = digest ^ (words[SKIPPED] << 32 | T.cast(number, "int64")) * INHERITED
            outcome[thread] = 0
            if runs and thread == rank:
                if number >= 0:
                    system("store", flags[rank, place], own | system("load", alarm[0]))
                system("cas", flags[rank, 0], after * ARRIVAL, before * ARRIVAL)
            T.sync_threads()
            if runs and has(mask, thread):
                _await_arrival(flags, words, page, thread, after * ARRIVAL, outcome)
                if outcome[thread] == 0 and number >= 0:
                    theirs = system("load", flags[thread, place])
                    differs = T.if_then_else(theirs & ~CAUSES != own, DIFFERENT, 0)
                    outcome[thread] = differs | T.cast(theirs & CAUSES, "int32") * INHERITED
            T.sync_threads()
            if thread == 0:
                if runs:
                    words[ROUND] = after
                    _conclude(words, outcome, ranks, digest, needs, kind)
                elif status > 0 and number == 0:
                    words[SKIPPED] += 1
                record(words, alarm, ticket, words[MASK])

    return gate


@T.macro
def _conclude(words, outcome, ranks, digest, needs, kind):
    faults: Any = T.alloc_var("int32")
    absent: Any = T.alloc_var("int64")
    for peer in T.serial(ranks):
        faults |= outcome[peer]
        if outcome[peer] & (LOST | LATE | OUT) != 0:
            absent |= bit(peer)
    present = words[MASK] & ~absent
    if kind == OPTIONAL:
        words[HELPERS] = present
    else:
        if kind == TOLERANT and has(present, words[RANK]):
            faults, absent = faults & ~LOST, T.if_then_else(faults & LATE != 0, absent, 0)
        if kind == REPEATED and has(present, words[RANK]) and faults == LOST:
            faults, absent = AGAIN, 0
        if needs & ~present != 0 and faults == 0:
            faults, absent = LOST, needs & ~present
        words[MASK], words[STATUS], words[CULPRITS], words[DIGEST] = present, faults, absent, digest


def turn():
    """Go from a call's first pass to its second, which is skipped unless the first has lost a rank; or end that."""

    @T.prim_func
    def turn(words: Words, is_first: T.int32):
        with T.Kernel(1, threads=1):
            status = words[STATUS]
            if status <= 0:
                words[STATUS] = T.if_then_else(status == 0 and is_first != 0, DONE, 0)

    return turn
