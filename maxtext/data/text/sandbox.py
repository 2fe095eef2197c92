"""Runs Jinja that came with a model: in Jinja's sandbox, and within limits of steps and size."""

import functools
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NoReturn

import jinja2
from jinja2 import compiler, nodes, runtime, sandbox

MAX_CHARACTERS = 2**26
MAX_STEPS = 2_000_000  # Turns of loops, and calls, in one rendering.
# Filters and methods of text whose one call can make a result far larger than its arguments.
_PADDING = "center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice"
_GROWING = (*_PADDING, "replace", "join", "format")
_rendering = threading.local()  # Its `steps` are those of this thread's current rendering.


def refuse(message: str) -> NoReturn:
    """Ends the rendering with this message."""
    raise jinja2.TemplateError(message)


def _step() -> None:
    _rendering.steps += 1
    if _rendering.steps > MAX_STEPS:
        refuse(f"it takes over {MAX_STEPS:,} steps")


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step()
        yield item


def _require_room(size: float) -> None:
    if size > MAX_CHARACTERS:
        refuse(f"it makes too large a value: over {MAX_CHARACTERS:,} characters or items")


def _size(value: Any) -> float:
    if isinstance(value, int | float):
        return abs(value)
    return len(value) if isinstance(value, Sized) else 0


def _joined(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        _require_room(size := size + len(piece))
        kept.append(piece)
    return "".join(kept)


def _growth(name: str, subject: Any, arguments: Sequence[Any]) -> float:
    """Returns about how large a result one of _GROWING can make of its subject and arguments."""
    largest = max(map(_size, arguments), default=0)
    if name == "replace" and len(arguments) >= 2:
        return str(subject).count(str(arguments[0])) * len(str(arguments[1]))
    if name == "join":  # The filter's subject is the items, and the method's is the separator.
        groups = [group for group in (subject, *arguments) if isinstance(group, list | tuple)]
        lengths = sum(len(item) for group in groups for item in group if isinstance(item, str))
        return _size(subject) * largest + lengths
    if name == "format":
        widths = re.findall(r"[%:][^\s\d%{}]{0,3}(\d+)", str(subject))
        return sum(map(float, widths))
    if name in ("indent", "expandtabs"):
        return largest * (1 + str(subject).count("\n" if name == "indent" else "\t"))
    return largest


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja then passes its context first.

    @functools.wraps(function)
    def bounded(*arguments: Any, **options: Any) -> Any:
        context, (subject, *others) = arguments[:skipped], arguments[skipped:]
        subject = list(subject) if isinstance(subject, Iterator) else subject
        _require_room(_growth(name, subject, [*others, *options.values()]))
        return function(*context, subject, *others, **options)

    return bounded


class _CodeGenerator(compiler.CodeGenerator):
    def visit_Concat(self, node: nodes.Concat, frame: compiler.Frame) -> None:
        """Compiles `a ~ b` to the sandbox's `concat`, as it cannot be intercepted otherwise."""
        self.write("environment.concat(map(str, (")
        for part in node.nodes:
            self.visit(part, frame)
            self.write(", ")
        self.write(")))")

    def visit_For(self, node: nodes.For, frame: compiler.Frame) -> None:
        """Compiles a loop that counts its turns."""
        node.iter = nodes.Call(nodes.EnvironmentAttribute("counted"), [node.iter], [], None, None)
        node.iter.set_lineno(node.lineno).set_environment(self.environment)
        super().visit_For(node, frame)


class Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """A sandbox that also refuses an operation whose result would fill the memory."""

    intercepted_binops = frozenset(["+", "*", "**", "%"])
    code_generator_class = _CodeGenerator
    concat = staticmethod(_joined)
    counted = staticmethod(_counted)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name in self.filters.keys() & _GROWING:
            self.filters[name] = _bounded_filter(name, self.filters[name])

    def call_binop(self, context: runtime.Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            if isinstance(left, str | list | tuple):
                _require_room(len(left) + _size(right))
        elif operator == "%":
            _require_room(_growth("format", left, []) if isinstance(left, str) else 0)
        else:
            _require_room(_size(left) * _size(right))
            if operator == "**" and _size(right) > 64:
                refuse("it makes too large a value")
        return super().call_binop(context, operator, left, right)

    def call(
        self, context: runtime.Context, function: Any, /, *arguments: Any, **options: Any
    ) -> Any:
        _step()
        if isinstance(function, runtime.LoopContext):  # A recursive loop.
            arguments = tuple(map(_counted, arguments))
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `str.format`.
        name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        if isinstance(subject, str) and name in _GROWING:
            _require_room(_growth(name, subject, [*arguments, *options.values()]))
        result = super().call(context, function, *arguments, **options)
        _require_room(len(result) if isinstance(result, str) else 0)
        return result


def render(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    """Returns what a template of a `Sandbox` writes. Raises whatever the template raises."""
    _rendering.steps = 0
    return template.render(variables)
