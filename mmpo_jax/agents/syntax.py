"""The ways in which a reply spells a tool call."""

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
from mmpo_jax.tasks import Action, Tool

_EXAMPLE = re.compile(r'\{\s*"name":\s*"T",\s*"(\w+)":\s*\{\s*"A":\s*"V"\s*\}\s*\}')


class BadCall(Exception):
    """A call that cannot be made. The message is for the model."""


class Parsed(NamedTuple):
    before: str  # the reply up to the call
    action: Action


class Syntax(abc.ABC):
    native = False  # whether the chat template lists the tools, and has a role for their results

    @abc.abstractmethod
    def read(self, text: str, tools: Sequence[Tool]) -> Parsed | None:
        """The reply's first call, or None if it attempts none. Raises `BadCall`."""

    @abc.abstractmethod
    def spell(self, action: Action) -> Content: ...

    def write(self, before: str, action: Action) -> Content:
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
    opening: str = "<tool_call>\n"
    key: str = "arguments"
    closing: str = "\n</tool_call>"
    native: bool = False

    def read(self, text: str, tools: Sequence[Tool]) -> Parsed | None:
        mark = self.opening.strip()
        if not (found := (mark and re.search(re.escape(mark), text)) or re.search(r'(?=\{\s*"name")', text)):
            return None
        try:
            call, _ = json.JSONDecoder(strict=False).raw_decode(text[found.end() :].lstrip())
        except (ValueError, RecursionError):
            raise BadCall("the call is not valid JSON") from None
        if not isinstance(call, dict) or not isinstance(arguments := call.get(self.key, {}), dict):
            raise BadCall(f'a call is an object with "name" and "{self.key}"')
        return Parsed(text[: found.start()].strip(), checked(call.get("name"), arguments, tools))

    def spell(self, action: Action) -> Content:
        call = json.dumps({"name": action.tool, self.key: dict(action.arguments)}, ensure_ascii=False)
        return Template(self.opening), call, Template(self.closing)


class Brackets(Syntax):
    """`name[first|second]`, with commas in a list."""

    def read(self, text: str, tools: Sequence[Tool]) -> Parsed | None:
        names = {tool.name for tool in tools}

        def rank(call: tuple[re.Match[str], int | None]) -> tuple[bool, bool]:
            """A call that starts its line wins over one that the notes only mention."""
            return call[0][1] not in names, bool(text[: call[0].start()].rpartition("\n")[2].strip())

        if not (calls := list(_outermost(text, names))):
            return None
        found, end = min(calls, key=rank)
        if end is None:
            raise BadCall("the call lacks its closing bracket")
        return Parsed(text[: found.start()].strip(), _positional(_named(found[1], tools), text[found.end() : end]))

    def spell(self, action: Action) -> Content:
        joined = _joined(action)
        balanced = joined.count("[") == joined.count("]")
        return f"{action.tool}[{joined if balanced else joined.replace('[', '(').replace(']', ')')}]"


class Letters(Syntax):
    """For models that write a byte a token: the last line is a tool's first letter, then its arguments."""

    def read(self, text: str, tools: Sequence[Tool]) -> Parsed | None:
        by_letter = {tool.name[0]: tool for tool in tools}
        if len(by_letter) < len(tools):
            raise UserError("agent.calls=letters needs tools whose names start differently. Choose another syntax.")
        before, _, line = text.rpartition("\n")
        return Parsed(before, _positional(by_letter[line[0]], line[1:])) if line[:1] in by_letter else None

    def spell(self, action: Action) -> Content:
        return action.tool[0] + _joined(action).replace("\n", " ")


class Plain(Syntax):
    """For small models, and tasks with one main tool: a fenced block, or else the first line, is its argument."""

    def read(self, text: str, tools: Sequence[Tool]) -> Parsed | None:
        main, *others = tools
        if list(main.parameters.values()) != [str] or any(tool.parameters for tool in others):
            raise UserError("agent.calls=plain needs one tool that takes one text. Choose another syntax.")
        fenced = re.search(r"```(?:\w*\n)?(.*?)(?:```|\Z)", text, re.DOTALL)
        before, said = (text[: fenced.start()], fenced[1]) if fenced else ("", text.strip().partition("\n")[0])
        if named := [tool for tool in others if said.strip(" \n.").lower() == tool.name]:
            return Parsed(before.strip(), Action(named[0].name, {}))
        return Parsed(before.strip(), _positional(main, said)) if said.strip() else None

    def spell(self, action: Action) -> Content:
        return f"```\n{_joined(action)}\n```" if action.arguments else action.tool


def choose_syntax(name: str, codec: Codec) -> Syntax:
    """`auto` is the chat template's own format if it writes calls as JSON, and otherwise brackets."""
    if name == "auto" and (found := _EXAMPLE.search(example := codec.tool_call_example or "")):
        return Json(example[: found.start()], found[1], example[found.end() :], native=True)
    return {"json": Json(), "letters": Letters(), "plain": Plain()}.get(name, Brackets())


def checked(name: Any, arguments: Mapping[str, Any], tools: Sequence[Tool]) -> Action:
    """The action, if the arguments are those of the tool. A number may stand for its text."""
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


def _outermost(text: str, names: Collection[str]) -> Iterator[tuple[re.Match[str], int | None]]:
    """Each `word[` that is not inside a call of one of `names`, and where its bracket closes."""
    position = 0
    while found := re.compile(r"\b(\w+)\[").search(text, position):
        depth, end = 1, None
        for bracket in re.compile(r"[\[\]]").finditer(text, found.end()):
            if not (depth := depth + (1 if bracket[0] == "[" else -1)):
                end = bracket.start()
                break
        yield found, end
        position = found.end() if found[1] not in names else len(text) if end is None else end


def _named(name: Any, tools: Sequence[Tool]) -> Tool:
    if not (tool := next((tool for tool in tools if tool.name == name), None)):
        raise BadCall(f"there is no such tool. Use {', '.join(tool.name for tool in tools)}")
    return tool


def _wrong_arguments(tool: Tool) -> BadCall:
    wanted = [f"{name} ({'a list' if kind is list else 'text'})" for name, kind in tool.parameters.items()]
    return BadCall(f"{tool.name} takes {', '.join(wanted) or 'no arguments'}")


def _positional(tool: Tool, text: str) -> Action:
    """Only the first argument may hold a `|`."""
    pieces = text.rsplit("|", len(tool.parameters) - 1) if tool.parameters else text.split()
    if len(pieces) != len(tool.parameters):
        raise _wrong_arguments(tool)
    values = {
        name: list(filter(None, map(str.strip, piece.split(",")))) if kind is list else piece.strip()
        for (name, kind), piece in zip(tool.parameters.items(), pieces, strict=True)
    }
    return Action(tool.name, values)


def _joined(action: Action) -> str:
    return "|".join(value if isinstance(value, str) else ",".join(value) for value in action.arguments.values())
