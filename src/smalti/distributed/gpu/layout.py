"""The words through which the collectives' kernels talk to each other and to the host."""

MOST_RANKS = 64
TILE_BYTES = 8 << 10
ALIGNMENT = 16  # of the kernels' vector accesses
BUFFERS = 3
TICKETS = 4096
SIZES_A_LAUNCH = 8

# A transport's own words. SKIPPED counts the calls that found a STATUS. LAST is the round that closes an exchange
# of uneven sizes. UNFIT has four: a sender, a receiver, and the sizes on which they differ.
# HISTORY has the contributors of recent calls, or 0 for one that failed.
ROUND, LAST, RANK, MASK, SPAN, HELPERS, ALARMS, STATUS, CULPRITS, DIGEST, SKIPPED, PATIENCE, UNFIT = range(13)
HISTORY = UNFIT + 4
WORDS = HISTORY + TICKETS

# The causes of a failure, as bits of STATUS. The first two are also why a rank's arrival word was closed.
LOST, LATE, DIFFERENT, OUT, HALTED = 1, 2, 4, 8, 16
ARRIVAL = 4
# A rank's alarm holds the causes of its first failure in a group, on any transport. It travels in the low bits of the
# rank's digests, so a call that could pass on what a failed one left fails for all, with those bits times INHERITED.
INHERITED = 32
CAUSES = INHERITED - 1
# Two values of STATUS that only skip one of a call's two passes.
AGAIN, DONE = -1, -2

# The words of the page that the host and the device share.
GONE, STATE, CUT, CAUSE, HELD, BEGUN, FINISHED, DIFFERS, PAGE_WORDS = range(9)
OPEN, FROZEN, ENDED = range(3)

# What the loss of a rank does to a round: it is left out, the call fails, nothing, or the call starts again.
TOLERANT, STRICT, OPTIONAL, REPEATED = range(4)
# In place of a gate's number within its call: the rounds of an uneven exchange after its first, and its closing one.
FURTHER, CLOSING = -1, -2
