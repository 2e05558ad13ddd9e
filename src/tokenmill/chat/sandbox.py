"""A chat template in Jinja's sandbox, with the settings, filters and globals that transformers gives it."""

import json
from datetime import datetime
from functools import lru_cache
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenmill.chat.limits import METER, Meter, add_meters, check_format, install_limits
from tokenmill.chat.records import BadRecordError, Conversation

_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS = {
    str: frozenset({"startswith", "endswith", "split", "rsplit", "strip", "lstrip", "rstrip"}),
    dict: frozenset({"get", "items", "keys", "values"}),
    LoopContext: frozenset({"first", "last", "index", "index0", "length"}),
}


class RefusedError(BadRecordError):
    """The template raised an error on a conversation."""

    def __init__(self, detail: str) -> None:
        super().__init__(
            f"the chat template refuses it ({detail}). Change the record, or choose another --chat-template"
        )
        self.detail = detail


class _GenerationTag(Extension):
    """Accepts `{% generation %}`. Masks do not depend on it: authors disagree on what it should cover."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Answers the common, plainly safe look-ups at once: the general checks are most of a render's time."""

    intercepted_binops = frozenset({"*", "**", "%"})

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_":
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def wrap_str_format(self, value: Any) -> Any:
        wrapped = super().wrap_str_format(value)
        if wrapped is not None:
            check_format(value.__self__)
        return wrapped

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        meter = context.parent[METER]
        if type(function) is BuiltinMethodType:
            owner, name = function.__self__, function.__name__
            if name in _HARMLESS.get(type(owner), ()) and kwargs.keys() <= {"_loop_vars"}:
                return function(*args)
            meter.check_method(owner, name, args)
        meter.step(1)
        for argument in (*args, *kwargs.values()):
            meter.check(argument)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        context.parent[METER].check_operation(operator, left, right)
        return super().call_binop(context, operator, left, right)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    sandbox.filters["tojson"] = _to_json
    del sandbox.filters["random"]  # a build must be reproducible
    install_limits(sandbox)
    tree = sandbox.parse(source)
    add_meters(tree)
    return sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]


class Template:
    """Thread-safe. Making one raises Jinja's TemplateError where the source does not compile."""

    def __init__(
        self, source: str, variables: dict[str, Any], date: str, *, needs_tools: bool = False
    ) -> None:
        self.needs_tools = needs_tools  # it is only ever used for conversations that have them
        self._compiled = _compile(source)
        today = datetime.fromisoformat(date)
        self._variables = {
            "documents": None,
            **variables,
            **self._compiled.globals,
            "raise_exception": _raise_exception,
            "strftime_now": lambda format: today.strftime(format),
        }

    def render(self, conversation: Conversation, size: int = 0, *, prompt: bool = False) -> str:
        """`size` is the length of the conversation's text; `prompt` asks for the generation prompt."""
        variables = self._variables.copy()
        variables["messages"], variables["tools"] = conversation
        variables["add_generation_prompt"] = prompt
        variables[METER] = Meter(len(conversation.messages), size)
        try:
            context = self._compiled.new_context(variables, shared=True)
            return "".join(self._compiled.root_render_func(context))
        except Exception as error:  # a template is a program, and can fail in any way
            detail = str(error) if type(error) is TemplateError else f"{type(error).__name__}: {error}"
            raise RefusedError(detail[:300]) from None
