"""A whole worklet as one function."""

from typing import Any, Callable, Concatenate, Generic, Iterable, Optional, ParamSpec, Self, TypedDict, TypeVar, Union

from . import _host, declare
from ._host import Failure
from .context import Context
from .declare import Host

P = ParamSpec("P")
T = TypeVar("T")
# Labels or a /name as text, or a list of names.
Hosts = Union[str, Iterable[str]]
# A count, or a percentage such as "25%".
Portion = Union[int, str]


class ChildRun(TypedDict):
    id: str
    state: dict[str, Any]
    output: Any


class Approved(TypedDict):
    approved_by: list[str]
    input: dict[str, Any]


class _Child:
    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *args: Any, **params: Any) -> ChildRun:
        raise TypeError("a child is launched by a route, as in route.on(host, child).run()")


def child(name: str) -> Callable[..., ChildRun]:
    """One of the `children` of @wvm.worklet. A route sends it to hosts as it does a junction."""
    return _Child(name)


def _name_step(step: Callable[..., Any], args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    if isinstance(step, _Child):
        if args:
            raise TypeError(f"child `{step.name}` takes its parameters by name")
        return {"step": step.name, "with": named}
    if step not in declare.junctions:
        raise TypeError(f"`{getattr(step, '__name__', step)}` has no @wvm.junction")
    return {"step": step.__name__, "with": declare.bind(step, args, named)}


def _failure(step: str, visit: dict[str, Any]) -> Failure:
    on = f" on {visit['host']}" if visit["host"] else ""
    message = f"step `{step}`{on}: {visit['error'] or visit['outcome']}"
    return Failure(message, output=visit["output"], kind=visit["outcome"], host=visit["host"])


def _only_visit(step: str, answer: dict[str, Any]) -> dict[str, Any]:
    visit: dict[str, Any] = answer["failure"] or answer["visits"][-1]
    if visit["outcome"] != "ok":
        raise _failure(step, visit)
    return visit


class _Visit:
    """A step while it is put together. Nothing is done until it is run."""

    def __init__(self, visit: str, hosts: Hosts, step: dict[str, Any]) -> None:
        self._step: str = step["step"]
        on = hosts if isinstance(hosts, str) else _in_order(hosts)
        self._instruction: dict[str, Any] = {**step, "visit": visit, "on": on}

    def _set(self, key: str, value: Any) -> Self:
        self._instruction[key] = value
        return self

    def undo(self, junction: Callable[Concatenate[Context, P], Any], /, *args: P.args, **named: P.kwargs) -> Self:
        """Runs this junction on each host that the step has changed, if the run fails."""
        return self._set("undo", _name_step(junction, args, named))

    def _ask(self) -> Any:
        if self._instruction["visit"] != "one" and self._instruction["on"] == []:
            return {"visits": [], "failure": None, "unvisited": []}
        return _host.call("program.step", {"visit": self._instruction})


def _in_order(hosts: Iterable[str]) -> list[str]:
    return sorted(hosts) if isinstance(hosts, (set, frozenset)) else list(hosts)


class On(_Visit, Generic[T]):
    def run(self) -> T:
        output: T = _only_visit(self._step, self._ask())["output"]
        return output


class AnyOf(_Visit, Generic[T]):
    def least_loaded(self) -> Self:
        return self._set("prefer", "least-loaded")

    def near(self, *labels: str) -> Self:
        """Prefers a host that shares these labels with the one that has the run, the first of them above all."""
        return self._set("prefer", {"near": labels})

    def run(self) -> tuple[Host, T]:
        """Gives the host that was chosen, with its output."""
        visit = _only_visit(self._step, self._ask())
        return visit["host"], visit["output"]


class Each(_Visit, Generic[T]):
    """The hosts come in the order in which their visits ended."""

    def max_failures(self, hosts: Portion) -> Self:
        return self._set("max_failures", hosts)

    def run(self) -> dict[Host, T]:
        """Gives the output of each visit that succeeded. It raises at the first failure beyond `max_failures`."""
        answer = self._ask()
        if answer["failure"]:
            raise _failure(self._step, answer["failure"])
        return {visit["host"]: visit["output"] for visit in answer["visits"] if visit["outcome"] == "ok"}

    def answered(self) -> dict[Host, T]:
        """The same, but it goes on whichever visits fail, unless `canary`, `max_failures` or `enough` says not to."""
        return self._tolerant().run()

    def results(self) -> dict[Host, Union[T, Failure]]:
        """Goes on as `answered` does, and gives the result for every host. It raises only if no host matched."""
        answer = self._tolerant()._ask()
        visits = [visit for visit in answer["visits"] if visit["host"]]
        if answer["failure"] and not visits:
            raise _failure(self._step, answer["failure"])
        why = "the step ended before it came to this host"
        visits += [{"host": host, "outcome": "skipped", "output": None, "error": why} for host in answer["unvisited"]]
        return {it["host"]: it["output"] if it["outcome"] == "ok" else _failure(self._step, it) for it in visits}

    def _tolerant(self) -> Self:
        if "need" not in self._instruction.get("join", {}):
            self._instruction.setdefault("max_failures", "100%")
        return self


class All(Each[T]):
    def batch(self, hosts: Portion) -> Self:
        return self._set("batch", hosts)

    def canary(self, hosts: Portion) -> Self:
        """Visits this many hosts first, and fails the step if any of them fails."""
        return self._set("canary", hosts)

    def enough(self, hosts: Portion) -> Self:
        """Goes on once this many visits have succeeded, or "quorum", and fails the step if too few can."""
        return self._set("join", {**self._instruction.get("join", {}), "need": hosts})

    def wait_at_most(self, duration: str) -> Self:
        """Gives up the visits of a batch that are not back after this long, such as "30s"."""
        return self._set("join", {**self._instruction.get("join", {}), "within": duration})


class Route:
    """What a route function sends its junctions to hosts with. A junction's arguments follow the junction.

    Each host runs the function from its beginning to check the step that it is handed. So the function must come to
    the same steps from the same parameters and outputs. It has no adapters, and its clock stands at the launch.
    """

    def __init__(self, about: dict[str, Any]) -> None:
        self.run_id: str = about["run"]
        self.origin: Host = about["origin"]
        # The event for which a rule dispatched the run, or None.
        self.event: Any = about["event"]
        self.is_dry_run: bool = about["dry_run"]

    def on(self, host: str, step: Callable[Concatenate[Context, P], T], /, *args: P.args, **named: P.kwargs) -> On[T]:
        """Runs a junction on the host of this name."""
        return On("one", [host], _name_step(step, args, named))

    def any(
        self, hosts: Hosts, step: Callable[Concatenate[Context, P], T], /, *args: P.args, **named: P.kwargs
    ) -> AnyOf[T]:
        """Runs a junction on one of these hosts, and one that is up if there is any."""
        return AnyOf("one", hosts, _name_step(step, args, named))

    def each(
        self, hosts: Hosts, step: Callable[Concatenate[Context, P], T], /, *args: P.args, **named: P.kwargs
    ) -> Each[T]:
        """Runs a junction on each of these hosts in turn."""
        return Each("each", hosts, _name_step(step, args, named))

    def all(
        self, hosts: Hosts, step: Callable[Concatenate[Context, P], T], /, *args: P.args, **named: P.kwargs
    ) -> All[T]:
        """Runs a junction on all of these hosts at once."""
        return All("all", hosts, _name_step(step, args, named))

    def approval(self, name: str, role: str, **keys: Any) -> Approved:
        """Waits for someone with this role to decide. The other keys are those of a step's `approval`."""
        answer = _host.call("program.step", {"approve": {"step": name, "approval": {"role": role, **keys}}})
        approved: Optional[Approved] = _only_visit(name, answer)["output"]
        # A dry run asks nobody.
        return approved or {"approved_by": [], "input": {}}
