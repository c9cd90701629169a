"""The decorators, and what they say of a script. wvm makes a program's manifest of that."""

import inspect
import typing
from typing import Any, Callable, NewType, Optional, TypeVar, overload

from ._host import Failure

Host = NewType("Host", str)
Selector = NewType("Selector", str)

Function = TypeVar("Function", bound=Callable[..., Any])
Keys = dict[str, Any]

_TYPES: dict[Any, str] = {str: "string", int: "int", float: "float", bool: "bool", Host: "host", Selector: "selector"}

# Every junction and probe by its name, the keys of each junction, and those of the route function.
functions: dict[str, Callable[..., Any]] = {}
junctions: dict[Callable[..., Any], Keys] = {}
routes: dict[Callable[..., Any], Keys] = {}


def _place(function: Callable[..., Any]) -> str:
    code = inspect.unwrap(function).__code__
    return f"{code.co_filename}:{code.co_firstlineno}"


def _check_plain(function: Callable[..., Any]) -> None:
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"`{function.__name__}` must be a plain function, with no `async` or `yield`")


def probe(function: Function) -> Function:
    """Makes a function a junction that is no step of the script's program, such as a gauge's probe."""
    _check_plain(function)
    if functions.setdefault(function.__name__, function) is not function:
        raise NameError(f"two junctions are called `{function.__name__}`: rename one")
    return function


@overload
def junction(function: Function, /) -> Function: ...


@overload
def junction(**keys: Any) -> Callable[[Function], Function]: ...


def junction(function: Optional[Function] = None, /, **keys: Any) -> Any:
    """Makes a function a junction. It takes a Context and then its arguments by name, and returns what JSON can hold.

    In a program, the decorator has the junction's `within` and `needs`, and the keys of its jacket.
    """

    def declare(function: Function) -> Function:
        junctions[probe(function)] = keys
        return function

    return declare if function is None else declare(function)


@overload
def worklet(function: Function, /) -> Function: ...


@overload
def worklet(**keys: Any) -> Callable[[Function], Function]: ...


def worklet(function: Optional[Function] = None, /, **keys: Any) -> Any:
    """Makes a function the route of a program. It takes a Route, and then the worklet's parameters with their types.

    The decorator has the keys from the top of a manifest, such as `expires`, `lock` and `witnesses`, and `children`.
    """

    def declare(function: Function) -> Function:
        _check_plain(function)
        if routes:
            raise NameError("a script has only one function with @wvm.worklet")
        routes[function] = keys
        return function

    return declare if function is None else declare(function)


def bind(function: Callable[..., Any], args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a junction or a route, all by name. It raises a TypeError unless they fit."""
    signature = inspect.signature(function)
    try:
        # An unknown name says more than the missing one that it was meant for.
        signature.bind_partial(None, *args, **named)
        signature.bind(None, *args, **named)
    except TypeError as why:
        raise TypeError(f"the arguments do not fit `{function.__name__}`: {why}") from None
    return {**dict(zip(list(signature.parameters)[1:], args)), **named}


class _Bounds(dict[str, Any]):
    pass


def param(**keys: Any) -> object:
    """The description and the bounds of a parameter, as in `Annotated[wvm.Host, wvm.param(within="role=web")]`."""
    return _Bounds(keys)


def _describe_param(parameter: inspect.Parameter, hint: Any, place: str) -> Keys:
    keys: Keys = {}
    if typing.get_origin(hint) is typing.Annotated:
        hint, *notes = typing.get_args(hint)
        keys = {key: value for note in notes if isinstance(note, _Bounds) for key, value in note.items()}
    if typing.get_origin(hint) is typing.Literal:
        keys["one_of"] = typing.get_args(hint)
        hint = type(keys["one_of"][0])
    if hint not in _TYPES or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        types = "str, int, float, bool, a Literal, wvm.Host or wvm.Selector"
        raise Failure(f"{place}: give the parameter `{parameter.name}` a type: {types}")
    if parameter.default is not parameter.empty:
        keys["default"] = parameter.default
    return {"name": parameter.name, "place": place, "keys": {**keys, "type": _TYPES[hint]}}


def describe() -> Optional[Keys]:
    """The script's program, if it has one."""
    declared = [{"name": it.__name__, "place": _place(it), "keys": keys} for it, keys in junctions.items()]
    if not routes:
        for function in (function for function, keys in junctions.items() if keys):
            why = "these keys count only in a program: add a function with @wvm.worklet, or move them to worklet.toml"
            raise Failure(f"{_place(function)}: {why}")
        return None
    [(route, keys)] = routes.items()
    if route.__doc__:
        keys = {"description": " ".join(inspect.cleandoc(route.__doc__).split("\n\n")[0].split()), **keys}
    hints = typing.get_type_hints(route, include_extras=True)
    parameters = list(inspect.signature(route).parameters.values())
    if not parameters:
        raise Failure(f"{_place(route)}: the first parameter of `{route.__name__}` must be the route")
    return {
        "worklet": {"name": route.__name__, "place": _place(route), "keys": keys},
        "params": [_describe_param(it, hints.get(it.name), _place(route)) for it in parameters[1:]],
        "junctions": declared,
    }
