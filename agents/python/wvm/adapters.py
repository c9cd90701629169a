"""Adapter calls by name. `adapters.pyi`, which wvm writes beside this file, has their arguments and answers."""

from typing import Any, Callable, Optional

from . import _host


class _Resource:
    def __init__(self, adapter: str, resource: Optional[str]) -> None:
        self._adapter = adapter
        self._suffix = "" if resource is None else ":" + resource.lstrip("/")

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        def call(*unnamed: Any, **args: Any) -> Any:
            if unnamed:
                shape = f"ctx.{self._adapter}(RESOURCE).{operation}(NAME=VALUE)"
                raise TypeError(f"an adapter call takes its arguments by name, as in {shape}")
            # An argument whose name is a keyword of Python is written with `_` after it.
            named = {name.removesuffix("_"): value for name, value in args.items()}
            return _host.call(f"{self._adapter}.{operation}{self._suffix}", named)

        return call


class Adapters:
    """`ctx.ADAPTER(RESOURCE).OPERATION(**ARGS)` calls `ADAPTER.OPERATION:RESOURCE`."""

    def __getattr__(self, adapter: str) -> Callable[..., Any]:
        if adapter.startswith("_"):
            raise AttributeError(adapter)
        return lambda resource=None: _Resource(adapter, resource)
