"""A junction's view of its run and its host."""

from typing import Any, Optional

from . import _host
from .adapters import Adapters


class Context(Adapters):
    """Each adapter is a method, as in `ctx.http("web").get(path="/health")`. A call takes a need and a grant."""

    def __init__(self, about: dict[str, Any], state: dict[str, Any]) -> None:
        self.run_id: str = about["run"]
        self.step: str = about["step"]
        self.attempt: int = about["attempt"]
        self.host_name: str = about["host"]
        self.labels: dict[str, str] = about["labels"]
        self.is_dry_run: bool = about["dry_run"]
        self.resident_id: Optional[str] = about.get("resident")
        self.arrival: Optional[str] = about.get("arrival")
        # In an undo of a program, this is the output of the visit that it undoes.
        self.undone_output: Any = about.get("undone_output")
        # The worklet carries this from host to host. Changes are kept only if the junction succeeds.
        self.state = state

    def call(self, capability: str, /, **args: Any) -> Any:
        """Calls any adapter by its capability."""
        return _host.call(capability, args)

    def emit(self, event_type: str, data: Any = None) -> None:
        """Raises an event on this host, for its gauges' rules. A dry run raises none."""
        _host.emit(event_type, data)
