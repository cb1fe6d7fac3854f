"""The state of one OTC scaling group, and the rules by which it moves."""

import itertools
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

REMOVAL, LAUNCH = "INSTANCE_TERMINATING", "INSTANCE_LAUNCHING"


class Refused(Exception):
    """Carries the service's error code and message."""


@dataclass
class Hold:
    end: float  # time.time()
    status: str = "HANGING"
    key: str = field(default_factory=lambda: str(uuid.uuid4()))


@dataclass
class Machine:
    name: str
    configuration: str | None
    state: str = "INSERVICE"
    health: str = "NORMAL"
    protected: bool = False
    lingers: int = 12  # advances while being deleted, so that a slow client still sees it
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    holds: dict[str, Hold] = field(default_factory=dict)
    since: float = field(default_factory=time.time)
    added: float = field(default_factory=time.time)


class Group:
    """Moves only in `advance`. Each stage of a machine's coming and going takes `pace` seconds."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.id, self.status, self.configuration = name, str(uuid.uuid4()), "INSERVICE", "v1"
        self.min, self.desired, self.max = min(1, size), size, size
        self.tags: dict[str, str] = {}
        self.hooks = {"lameduck": (REMOVAL, 3600)}
        self.default_result = "ABANDON"
        self.activities: list[dict[str, Any]] = []
        self.pace, self.extension = 0.1, 3600.0
        # What a test can make go wrong, or play in place of the machines' agents.
        self.new_health, self.sold_out, self.quota = "NORMAL", False, 300
        self.answer: str | None = None
        self._numbers = itertools.count(1)
        self.machines = [self._machine() for _ in range(size)]
        self.gone: list[Machine] = []
        self.fewest_serving, self.most_machines = size, size

    @property
    def is_scaling(self) -> bool:
        return any(machine.state != "INSERVICE" for machine in self.machines)

    def hang(self, machine: Machine, kind: str = REMOVAL) -> None:
        machine.state, machine.since = "REMOVING_WAIT" if kind == REMOVAL else "PENDING_WAIT", time.time()
        machine.holds = {name: Hold(time.time() + limit) for name, (its, limit) in self.hooks.items() if its == kind}

    def resize(self, low: int, desired: int, high: int) -> None:
        if high > self.quota:
            raise Refused("AS.2045", "The min or max number of instances in the AS group exceeds the upper limit.")
        if not low <= desired <= high:
            raise Refused("AS.2005", "The expected number is outside the limits.")
        self.min, self.desired, self.max = low, desired, high

    def remove(self, ids: list[str]) -> None:
        chosen = [machine for machine in self.machines if machine.id in ids]
        if self.is_scaling:
            raise Refused("AS.2047", "The AS group is in active status.")
        if len(chosen) != len(ids):
            raise Refused("AS.4006", "The instance does not exist.")
        if len(ids) > 10:
            raise Refused("AS.4026", "The number of instances deleted exceeds the upper limit.")
        if len(self.machines) - len(ids) < self.min:
            raise Refused("AS.2036", "Fewer instances than the minimum would remain.")
        self.desired -= len(ids)
        for machine in chosen:
            self.hang(machine)

    def call_back(self, instance: str, hook: str, result: str, key: str | None = None) -> None:
        hold = next((machine.holds.get(hook) for machine in self.machines if machine.id == instance), None)
        if not hold or hold.status != "HANGING" or key not in (None, hold.key):
            raise Refused("AS.7042", "The lifecycle hook callback object does not exist.")
        if result == "EXTEND":
            hold.end += self.extension
        elif result in ("CONTINUE", "ABANDON"):
            hold.status = result
        else:
            raise Refused("AS.7034", "Invalid lifecycle hook callback action result.")

    def advance(self) -> None:
        now = time.time()
        for machine in list(self.machines):
            if now - machine.since >= self.pace:
                self._advance(machine, now)
        missing = self.desired - len(self.machines)
        if missing and not self.is_scaling and self.status == "INSERVICE":
            self._scale(missing)
        serving = sum((machine.state, machine.health) == ("INSERVICE", "NORMAL") for machine in self.machines)
        self.fewest_serving = min(self.fewest_serving, serving)
        self.most_machines = max(self.most_machines, len(self.machines))

    def _advance(self, machine: Machine, now: float) -> None:
        before = machine.state, machine.health
        for hold in machine.holds.values():
            if hold.status == "HANGING" and (self.answer or now > hold.end):
                hold.status = self.answer or self.default_result
        if machine.state.endswith("_WAIT"):
            if all(hold.status != "HANGING" for hold in machine.holds.values()):
                machine.state = machine.state.removesuffix("_WAIT")
        elif machine.state == "REMOVING" and machine.lingers:
            machine.lingers -= 1
        elif machine.state == "REMOVING":
            self.machines.remove(machine)
            self.gone.append(machine)
        elif machine.state == "PENDING":
            machine.state = "INSERVICE"
        elif machine.health == "INITIALIZING":
            machine.health = self.new_health
        if (machine.state, machine.health) != before:
            machine.since = now

    def _scale(self, missing: int) -> None:
        if missing < 0:
            # The default removal policy: the old configuration first.
            for machine in sorted(self.machines, key=lambda it: it.configuration == self.configuration)[:-missing]:
                self.hang(machine)
        elif self.sold_out:
            self.activities.insert(0, {"id": str(uuid.uuid4()), "status": "FAIL", "description": "sold out"})
        else:
            self.machines += [self._machine(state="PENDING", health="INITIALIZING") for _ in range(missing)]

    def _machine(self, **fields: Any) -> Machine:
        return Machine(f"{self.name}-{next(self._numbers)}", self.configuration, **fields)
