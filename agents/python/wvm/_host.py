"""What a script reaches its host through, and how that fails."""

import json
from typing import Any, Optional, Protocol


class Failure(Exception):
    """Fails a junction or a route with this message and no traceback. A failed call or visit raises one too.

    `kind` is `failed`, `denied` or `timeout`. For a visit it may also be `unreachable`, `interrupted`, `lost`,
    `too_slow` or `skipped`, and `host` is where that was. A route that raises one with `undo=False` keeps its changes.
    """

    def __init__(
        self, message: str, *, output: Any = None, undo: bool = True, kind: str = "failed", host: Optional[str] = None
    ) -> None:
        super().__init__(message)
        self.output = output
        self.undo = undo
        self.kind = kind
        self.host = host


class Imports(Protocol):
    def call(self, capability: str, args: str) -> str: ...

    def emit(self, event_type: str, data: str) -> None: ...


_connected: list[Imports] = []


def connect(imports: Imports) -> None:
    _connected.append(imports)


def _imports() -> Imports:
    if not _connected:
        raise RuntimeError("only wvm can run this: use `wvm test` or `wvm run`")
    return _connected[0]


def _check(value: Any) -> None:
    """Refuses what would come back from JSON as another value."""
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} is no str")
            _check(item)
    elif isinstance(value, (list, tuple)):
        for item in value:
            _check(item)
    elif isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ValueError("an int must fit in 64 bits")


def encode(value: Any) -> str:
    text = json.dumps(value, allow_nan=False)
    _check(value)
    return text


def call(capability: str, args: Any) -> Any:
    return json.loads(_imports().call(capability, encode(args)))


def emit(event_type: str, data: Any) -> None:
    _imports().emit(event_type, encode(data))
