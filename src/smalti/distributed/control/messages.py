"""All that ranks say to each other over control links. A change to one needs a new `frames.VERSION`."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, order=True)
class Member:
    """One process. Its replacement has the same rank and another incarnation."""

    rank: int
    incarnation: str
    host: str = field(compare=False)
    address: str = field(compare=False)


@dataclass(frozen=True, slots=True)
class View:
    """The processes of the job, in order of rank.

    `cuts` settles the calls in flight: for each lease of the view before, how many results all survivors hold.
    """

    number: int
    members: tuple[Member, ...]
    cuts: dict[str, int]


@dataclass(frozen=True, slots=True)
class Rules:
    """What holds for a whole job. A joiner takes them over."""

    job: str
    max_ranks: int
    min_ranks: int | None
    on_failure: str
    heartbeat_timeout: float


@dataclass(frozen=True, slots=True, order=True)
class Ballot:
    leader: int
    attempt: int


@dataclass(frozen=True, slots=True)
class Vote:
    """Where a member stands on the successor of a view."""

    view: int
    promised: Ballot | None = None
    accepted: Ballot | None = None
    proposal: View | None = None


@dataclass(frozen=True, slots=True)
class Roster:
    """Who takes part in a group's calls. Only a call that all of them finish changes it, so all hold the same one."""

    members: tuple[Member, ...]
    size: int  # the highest rank that was ever active, plus one
    epoch: int = 0  # counts changes of `members`
    generation: int = 0  # counts activations and deactivations; -1 for a joiner that is still alone


class Message:
    __slots__ = ()


# Opening a link.


@dataclass(frozen=True, slots=True)
class Hello(Message):
    """The first frame each way. A visitor, who only asks for the status, has no member."""

    job: str
    member: Member | None


@dataclass(frozen=True, slots=True)
class Failure:
    rank: int
    reason: str
    time: float


@dataclass(frozen=True, slots=True)
class Status(Message):
    """The answer to a visitor."""

    rules: Rules
    member: Member
    view: View | None
    groups: dict[str, Roster]
    failures: tuple[Failure, ...]


# Agreeing on views: see membership.py.


class Agreement(Message):
    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Join(Agreement):
    """The sender wants to be in the next view."""


@dataclass(frozen=True, slots=True)
class Report(Agreement):
    """To the leader: the sender's reasons for a new view."""

    view: int
    suspects: tuple[Member, ...] = ()
    candidates: tuple[Member, ...] = ()
    refresh: bool = False


@dataclass(frozen=True, slots=True)
class Prepare(Agreement):
    view: int
    ballot: Ballot
    suspects: tuple[Member, ...]


@dataclass(frozen=True, slots=True)
class Promise(Agreement):
    vote: Vote
    held: dict[str, int]


@dataclass(frozen=True, slots=True)
class Accept(Agreement):
    view: int
    ballot: Ballot
    proposal: View


@dataclass(frozen=True, slots=True)
class Accepted(Agreement):
    view: int
    ballot: Ballot


@dataclass(frozen=True, slots=True)
class Install(Agreement):
    view: View


@dataclass(frozen=True, slots=True)
class Shun(Agreement):
    """To a would-be leader: the sender has given up on it."""


@dataclass(frozen=True, slots=True)
class Record(Agreement):
    """To the other ranks of the host: the sender's vote, which they will testify to if it dies."""

    vote: Vote


@dataclass(frozen=True, slots=True)
class Gone(Agreement):
    """`member` will never act again, and this was its last vote. `how` is "died", "stopped" or "left"."""

    member: Member
    vote: Vote
    how: str


# Setting up the data transport.


@dataclass(frozen=True, slots=True)
class Post(Message):
    """A value, and perhaps a file descriptor, that is of use only within one view."""

    view: int
    key: str
    data: bytes


# Changing a group's roster.


@dataclass(frozen=True, slots=True)
class Waiting(Message):
    """The sender waits in `join_group`, or with ticket 0, no longer does."""

    group: str
    ticket: int


@dataclass(frozen=True, slots=True)
class Welcome(Message):
    group: str
    ticket: int
    roster: Roster
    newcomers: tuple[Member, ...]
    sequence: int


@dataclass(frozen=True, slots=True)
class Dismissed(Message):
    group: str
    generation: int


# Groups in which any one rank may change the roster, and newcomers bring their own numbers.


@dataclass(frozen=True, slots=True)
class Seating(Message):
    """The job's rank for each of a group's, as far as the sender knows them, and otherwise a negative number."""

    group: str
    ranks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Summons(Message):
    """The sender's next call, after the one with this number, changes the roster. All are to take part."""

    group: str
    sequence: int


# Matching sends with receives.


@dataclass(frozen=True, slots=True)
class Offer(Message):
    """A send. A small one brings its data along."""

    group: str
    number: int
    tag: int
    dtype: str
    count: int
    data: bytes | None


@dataclass(frozen=True, slots=True)
class Matched(Message):
    """A receive has taken the offer, or has refused it because of `problem`."""

    number: int
    problem: str | None


@dataclass(frozen=True, slots=True)
class Withdrawn(Message):
    """The sender would like its offer back."""

    number: int


KINDS: tuple[type[Message], ...] = (
    *(Hello, Status, Join, Report, Prepare, Promise, Accept, Accepted, Install, Shun, Record, Gone),
    *(Post, Waiting, Welcome, Dismissed, Offer, Matched, Withdrawn, Seating, Summons),
)
