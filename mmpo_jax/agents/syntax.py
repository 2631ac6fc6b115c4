"""The formats of a tool call in a reply: how each is parsed and written.

`agent.calls` chooses one:

- `auto`: the chat template's own, if it lists tools and writes calls as JSON, and otherwise `brackets`.
- `json`: `<tool_call>{"name": "search", "arguments": {"query": "Oslo"}}</tool_call>`. The keys may come in any order,
  with `parameters` for `arguments`.
- `brackets`: `search[Oslo]`, `prune_context[what I know|1,2]`.
- `plain`: a fenced block, or else the first line, for small models and tasks with one main tool. That tool's
  `find_argument` may take further lines, as the SQL tool's does.
- `letters`: `sOslo`, a last line with the tool's first letter, for models that write a byte a token.
"""

import abc
import dataclasses
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mmpo_jax.errors import UserError
from mmpo_jax.rollout import Template
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.prompts import Content, plain_text
from mmpo_jax.rollout.reasoning import without_reasoning
from mmpo_jax.tasks import Action, Tool

# The JSON in `codec.tool_call_example`: a call of the tool T with the argument A="V", as the chat template writes it.
_EXAMPLE = re.compile(r'\{\s*"name":\s*"T",\s*"(\w+)":\s*\{\s*"A":\s*"V"\s*\}\s*\}')
_OBJECT_START = re.compile(r'(?=\{\s*")')
_ARGUMENT_KEYS = ("arguments", "parameters")  # Qwen's and Llama's
_CALL_START = re.compile(r"\b(\w+)\[")
_BRACKET = re.compile(r"[\[\]]")


class BadCall(Exception):
    """A call that cannot be made. The message is for the model."""


class Parsed(NamedTuple):
    before: str  # the reply up to the call
    action: Action


class Syntax(abc.ABC):
    native = False  # whether the chat template lists the tools, and has a role for their results

    @abc.abstractmethod
    def read(self, text: str, tools: Sequence[Tool]) -> Parsed | None:
        """The reply's first call outside its reasoning, or None if it attempts none. Raises `BadCall`."""

    @abc.abstractmethod
    def spell(self, action: Action) -> Content:
        """The action, formatted as a tool call."""

    def write(self, before: str, action: Action) -> Content:
        """A whole reply: the text `before`, then the tool call."""
        return (before, "\n", self.spell(action)) if before else self.spell(action)

    def manual(self, tools: Sequence[Tool]) -> str:
        """A line for each tool, with the form of its call."""
        lines = []
        for tool in tools:
            example = {name: [name, "..."] if kind is list else name for name, kind in tool.parameters.items()}
            lines.append(f"{plain_text(self.spell(Action(tool.name, example)))}: {tool.description}")
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class Json(Syntax):
    """`{"name": ..., "arguments": {...}}` between an opening and a closing tag. Parsing does without the tags."""

    opening: str = "<tool_call>\n"
    key: str = "arguments"
    closing: str = "\n</tool_call>"
    native: bool = False

    def read(self, text: str, tools: Sequence[Tool]) -> Parsed | None:
        text = without_reasoning(text)
        mark = self.opening.strip()
        found = re.search(re.escape(mark), text) if mark else None
        if not found:
            found = next((start for start in _OBJECT_START.finditer(text) if _starts_a_call(text, start.end())), None)
        if not found:
            return None
        call = _json_at(text[found.end() :].lstrip(), 0)
        if call is None:
            raise BadCall("the call is not valid JSON")
        arguments: Any = None
        if isinstance(call, dict):
            arguments = next((call[key] for key in (self.key, *_ARGUMENT_KEYS) if key in call), {})
        if not isinstance(arguments, dict):
            raise BadCall(f'a call is an object with "name" and "{self.key}"')
        return Parsed(text[: found.start()].strip(), checked(call.get("name"), arguments, tools))

    def spell(self, action: Action) -> Content:
        call = json.dumps({"name": action.tool, self.key: dict(action.arguments)}, ensure_ascii=False)
        return Template(self.opening), call, Template(self.closing)


class Brackets(Syntax):
    """`name[first|second]`, with commas in a list."""

    def read(self, text: str, tools: Sequence[Tool]) -> Parsed | None:
        text = without_reasoning(text)
        names = {tool.name for tool in tools}

        def rank(call: tuple[re.Match[str], int | None]) -> tuple[bool, bool]:
            """Known tools come first. Then a call that starts its line wins over one that the notes only mention."""
            found, _ = call
            line_before = text[: found.start()].rpartition("\n")[2]
            return found[1] not in names, bool(line_before.strip())

        calls = list(_outermost(text, names))
        if not calls:
            return None
        found, end = min(calls, key=rank)
        if end is None:
            raise BadCall("the call lacks its closing bracket")
        action = _positional(_named(found[1], tools), text[found.end() : end])
        return Parsed(text[: found.start()].strip(), action)

    def spell(self, action: Action) -> Content:
        joined = _joined(action)
        if joined.count("[") != joined.count("]"):  # the parser would not find the call's end
            joined = joined.replace("[", "(").replace("]", ")")
        return f"{action.tool}[{joined}]"


class Letters(Syntax):
    """For models that write a byte a token: the last line is a tool's first letter, then its arguments."""

    def read(self, text: str, tools: Sequence[Tool]) -> Parsed | None:
        by_letter = {tool.name[0]: tool for tool in tools}
        if len(by_letter) < len(tools):
            raise UserError("agent.calls=letters needs tools whose names start differently. Choose another syntax.")
        before, _, line = without_reasoning(text).rpartition("\n")
        return Parsed(before, _positional(by_letter[line[0]], line[1:])) if line[:1] in by_letter else None

    def spell(self, action: Action) -> Content:
        return action.tool[0] + _joined(action).replace("\n", " ")


class Plain(Syntax):
    """For small models, and tasks with one main tool: a fenced block, or else the reply's start, is its argument."""

    def read(self, text: str, tools: Sequence[Tool]) -> Parsed | None:
        main, *others = tools
        if list(main.parameters.values()) != [str] or any(tool.parameters for tool in others):
            raise UserError("agent.calls=plain needs one tool that takes one text. Choose another syntax.")
        text = without_reasoning(text)
        fenced = re.search(r"```(?:\w*\n)?(.*?)(?:```|\Z)", text, re.DOTALL)
        if fenced:
            before = text[: fenced.start()]
            said = fenced[1]
        else:
            before = ""
            said = text.strip().partition("\n")[0]
        for tool in others:
            if said.strip(" \n.").lower() == tool.name:
                return Parsed(before.strip(), Action(tool.name, {}))
        if main.find_argument and not fenced:
            said = main.find_argument(text.strip())
        return Parsed(before.strip(), _positional(main, said)) if said.strip() else None

    def spell(self, action: Action) -> Content:
        return f"```\n{_joined(action)}\n```" if action.arguments else action.tool


def choose_syntax(name: str, codec: Codec) -> Syntax:
    """`auto` is the chat template's own format if it writes calls as JSON, and otherwise brackets."""
    if name == "auto":
        example = codec.tool_call_example or ""
        found = _EXAMPLE.search(example)
        if found:
            return Json(example[: found.start()], found[1], example[found.end() :], native=True)
    return {"json": Json(), "letters": Letters(), "plain": Plain()}.get(name, Brackets())


def checked(name: Any, arguments: Mapping[str, Any], tools: Sequence[Tool]) -> Action:
    """The action, with numbers turned into text. Raises `BadCall` for an unknown tool or wrong arguments."""
    tool = _named(name, tools)
    if arguments.keys() != tool.parameters.keys():
        raise _wrong_arguments(tool)

    def text(value: Any) -> str:
        if type(value) not in (str, int, float):
            raise _wrong_arguments(tool)
        return str(value)

    if any(kind is list and not isinstance(arguments[key], list) for key, kind in tool.parameters.items()):
        raise _wrong_arguments(tool)
    values = {
        key: list(map(text, arguments[key])) if kind is list else text(arguments[key])
        for key, kind in tool.parameters.items()
    }
    return Action(tool.name, values)


def _starts_a_call(text: str, start: int) -> bool:
    """Whether the JSON object at `start` is meant as a call, whatever the order of its keys."""
    if re.compile(r'\{\s*"name"').match(text, start):
        return True
    value = _json_at(text, start)
    if value is None:  # a call that was cut off
        return bool(re.compile(r'\{\s*"(?:type":\s*"function|arguments|parameters)"').match(text, start))
    return "name" in value and (value.get("type") == "function" or bool(value.keys() & _ARGUMENT_KEYS))


def _json_at(text: str, start: int) -> Any:
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, start)[0]
    except (ValueError, RecursionError):
        return None


def _outermost(text: str, names: Collection[str]) -> Iterator[tuple[re.Match[str], int | None]]:
    """Each `word[` that is not inside a call of one of `names`, and where its bracket closes."""
    position = 0
    for found in _CALL_START.finditer(text):
        if found.start() < position:
            continue
        end = _closing_bracket(text, found.end())
        yield found, end
        if found[1] in names:  # skip the call's arguments
            position = len(text) if end is None else end


def _closing_bracket(text: str, start: int) -> int | None:
    """The index of the `]` that closes a bracket opened just before `start`, if there is one."""
    depth = 1
    for bracket in _BRACKET.finditer(text, start):
        depth += 1 if bracket[0] == "[" else -1
        if depth == 0:
            return bracket.start()
    return None


def _named(name: Any, tools: Sequence[Tool]) -> Tool:
    for tool in tools:
        if tool.name == name:
            return tool
    raise BadCall(f"there is no such tool. Use {', '.join(tool.name for tool in tools)}")


def _wrong_arguments(tool: Tool) -> BadCall:
    wanted = [f"{name} ({'a list' if kind is list else 'text'})" for name, kind in tool.parameters.items()]
    return BadCall(f"{tool.name} takes {', '.join(wanted) or 'no arguments'}")


def _positional(tool: Tool, text: str) -> Action:
    """Parses the arguments `first|second`. Only the first may itself hold a `|`."""
    pieces = text.rsplit("|", len(tool.parameters) - 1) if tool.parameters else text.split()
    if len(pieces) != len(tool.parameters):
        raise _wrong_arguments(tool)
    values: dict[str, str | list[str]] = {}
    for (name, kind), piece in zip(tool.parameters.items(), pieces, strict=True):
        if kind is list:
            values[name] = [item.strip() for item in piece.split(",") if item.strip()]
        else:
            values[name] = piece.strip()
    return Action(tool.name, values)


def _joined(action: Action) -> str:
    return "|".join(value if isinstance(value, str) else ",".join(value) for value in action.arguments.values())
