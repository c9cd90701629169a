"""A probe that watches nginx, and a program that brings it back."""

import re
from typing import Annotated

import wvm


@wvm.probe
def health(ctx: wvm.Context) -> dict[str, object]:
    answer = ctx.http("local").get(path="/")
    return {"ok": answer["ok"], "error": answer.get("error")}


@wvm.junction(within="role=web", needs=["files.tail:logs/error.log"])
def last_words(ctx: wvm.Context) -> list[str]:
    """The gravest lines at the end of the error log."""
    lines = ctx.files("logs/error.log").tail(lines=50)["lines"]
    return [line for line in lines if re.search(r"\[(emerg|alert|crit)\]", line)][-3:]


@wvm.junction(within="role=web", needs=["service.restart:nginx"], idempotent=True)
def restart(ctx: wvm.Context) -> None:
    ctx.service("nginx").restart()


@wvm.junction(within="role=web", needs=["http.get:local"], retry={"attempts": 6, "backoff": "500ms"})
def confirm(ctx: wvm.Context) -> None:
    answer = ctx.http("local").get(path="/")
    if not answer["ok"]:
        raise wvm.Failure(f"nginx does not answer: {answer.get('error') or answer.get('status')}")


@wvm.worklet(expires="5m")
def revive_nginx(route: wvm.Route, host: Annotated[wvm.Host, wvm.param(within="role=web")]) -> list[str]:
    """Restarts nginx on one host, unless its log shows that a restart cannot help"""
    lines = route.on(host, last_words).run()
    if lines and "No space left on device" in lines[-1]:
        raise wvm.Failure(f"the disk of {host} is full: {lines[-1]}")
    route.on(host, restart).run()
    route.on(host, confirm).run()
    return lines
