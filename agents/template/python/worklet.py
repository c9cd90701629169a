from typing import TypedDict

import wvm


class Greeting(TypedDict):
    message: str
    cpus: int


# `within` says where it may ever run, such as "role=web", and `needs` has every adapter call that it makes.
@wvm.junction(within="*", needs=["host.facts"], timeout="10s")
def greet(ctx: wvm.Context, greeting: str) -> Greeting:
    facts = ctx.host().facts()
    return {"message": f"{greeting} from {facts['name']}", "cpus": facts["cpus"]}


# The parameters after the route are what `wvm run -p NAME=VALUE` sets.
@wvm.worklet(name="WORKLET_NAME", expires="10m")
def main(route: wvm.Route, greeting: str = "hello") -> int:
    """Greets from every host, and counts their processors"""
    greetings = route.all("*", greet, greeting=greeting).run()
    return sum(it["cpus"] for it in greetings.values())
