"""What the doctor finds. The fields are those of its JSON."""

from dataclasses import dataclass, field

from fabric_pg._network.interfaces import Interface


@dataclass
class Problem:
    """Something that would break a job, and what to do about it."""

    what: str
    cure: str
    # Empty without a launcher, or if no rank can be blamed.
    ranks: list[int] = field(default_factory=list)


@dataclass
class Host:
    """The software, interfaces and settings of one host."""

    name: str
    versions: dict[str, str]
    backends: dict[str, bool]
    transports: dict[str, bool]
    interfaces: list[Interface]
    variables: dict[str, str]
    main_address: str | None
    # Where Gloo would bind, and why. None if it could not.
    choice: str | None = None
    chosen_interfaces: list[str] = field(default_factory=list)


@dataclass
class Link:
    """The measured connection between two ranks."""

    ranks: tuple[int, int]
    is_local: bool
    latency_us: float | None = None
    megabytes_per_second: float | None = None
    error: str | None = None


@dataclass
class Rank:
    """The figures are those of its best link to another host, or in a job on one host of its best link."""

    rank: int
    host: str
    choice: str
    latency_us: float | None = None
    megabytes_per_second: float | None = None


@dataclass
class Findings:
    """All that the doctor reports."""

    host: Host
    ranks: list[Rank] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    # Worth knowing, and no reason for a job to fail.
    notes: list[str] = field(default_factory=list)
