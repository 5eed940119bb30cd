"""The settings of a run, and its results."""

from dataclasses import dataclass, field

from smalti.cli.bench.cases import Case, Variant


@dataclass(frozen=True)
class Settings:
    device: str  # where torch keeps the tensors: "cuda" or "cpu"
    target: str
    dtype: str
    variants: tuple[Variant, ...]
    triton: bool
    rounds: int  # 0 only checks
    patience: float  # seconds that a kernel may run before it counts as hung


@dataclass
class Score:
    """`error` is the distance from float64 as a multiple of torch's. `ratio` is speed over the baseline's."""

    name: str
    problem: str = ""
    error: float | None = None
    seconds: float | None = None
    rate: float | None = None
    ratio: float | None = None

    @property
    def ours(self) -> bool:
        return self.name.startswith("smalti")


@dataclass
class Outcome:
    """The first score is the baseline's. A `problem` here is one that stopped the whole case."""

    case: Case
    unit: str = ""
    scores: list[Score] = field(default_factory=list)
    problem: str = ""

    @property
    def failed(self) -> bool:
        return bool(self.problem) or any(score.ours and score.problem for score in self.scores)
