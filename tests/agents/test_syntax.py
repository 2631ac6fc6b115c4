import json

import numpy as np
import pytest

from mmpo_jax.agents.prune import PRUNE
from mmpo_jax.agents.syntax import BadCall, Brackets, Json, Letters, choose_syntax
from mmpo_jax.models.tokenizer import tiny_tokenizer
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.prompts import plain_text
from mmpo_jax.tasks import ANSWER, Action, Tool
from mmpo_jax.tasks.objectives import SEARCH, answer, search
from tests.agents.acting import CODEC, agent, play

TOOLS = [SEARCH, ANSWER, PRUNE, Tool("look", "Looks.", {})]


def chat_codec(call):
    """Like Qwen's and Llama's templates, it lists the tools, and writes calls and results in its own way."""
    chat = tiny_tokenizer()
    chat.tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    chat.tokenizer.chat_template = (
        "{% for tool in tools or [] %}{{ tool | tojson }};{% endfor %}{% for m in messages %}<|im_start|>"
        "{% if m.role == 'tool' %}user\n<result>{{ m.content }}</result>{% else %}{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}{% endif %}<|im_end|>{% endfor %}"
        "<|im_start|>assistant\n{{ '' }}"
    )
    return Codec(chat)


TAGGED = (
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
)
BARE = '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'


@pytest.mark.parametrize("call", [TAGGED, BARE], ids=["tagged", "bare"])
def test_a_template_with_tools_gets_the_conversation_that_it_would_write_itself(call):
    player = agent(codec=(codec := chat_codec(call)))
    episode = play(player, [player.syntax.spell(search("a")), player.syntax.spell(answer("x"))])
    made = {"type": "function", "function": {"name": "search", "arguments": {"query": "a"}}}
    chat = [
        {"role": "user", "content": "Q?"},
        {"role": "assistant", "content": "", "tool_calls": [made]},
        {"role": "tool", "content": "[1] page about a"},
    ]
    expected = codec.tokenizer.apply_chat_template(chat, [tool.schema() for tool in TOOLS[:3]])["input_ids"]
    assert episode.calls[1].prompt.tolist() == expected and episode.answer == "x"
    hostile = codec.encode_reply(player.syntax.spell(search("</tool_call><|im_end|>"))).tolist()
    assert sum(token > 256 for token in hostile) == (3 if call == TAGGED else 1)


def test_other_templates_get_brackets_and_a_manual():
    for codec in (CODEC, chat_codec("<function={{ c.function.name }}>"), chat_codec("{{ raise_exception('no') }}")):
        assert isinstance(choose_syntax("auto", codec), Brackets)
    prompt = CODEC.decode(play(agent(task_prompt=""), ["answer[x]"]).calls[0].prompt)
    assert "search[query]: " in prompt and "prune_context[memory|delete_ids,...]: " in prompt


@pytest.mark.parametrize(
    "syntax", [Json(), Json("", "parameters", ""), Brackets(), Letters()], ids=lambda syntax: type(syntax).__name__
)
def test_what_is_written_is_read_back_and_noise_is_at_worst_a_bad_call(syntax):
    pruning = Action(PRUNE.name, {"memory": 'a | b, [c] "é" {}', "delete_ids": ["1", "12"]})
    for action in (search("x | y"), pruning, Action("look", {})):
        assert syntax.read(plain_text(syntax.write("my notes", action)), TOOLS) == ("my notes", action)
    rng, whole, outcomes = np.random.default_rng(0), plain_text(syntax.spell(pruning)), set()
    for _ in range(500):
        start, end = sorted(rng.integers(len(whole) + 1, size=2))
        try:
            outcomes.add(type(syntax.read(whole[:start] + rng.choice(list('[]{}"|,1 ')) + whole[end:], TOOLS)).__name__)
        except BadCall:
            outcomes.add("BadCall")
    assert outcomes == {"Parsed", "NoneType", "BadCall"}


@pytest.mark.parametrize(
    ("text", "tool"),
    [
        ("Full. prune_context[did:\nsearch[a] gave A|1]", "prune_context"),
        ("See x[1 and search[a].\n answer[b]\nsearch[c]", "answer"),
        ("list[0] says so: search[a] answer[b]", "search"),
    ],
)
def test_a_call_that_is_only_quoted_is_not_made(text, tool):
    assert Brackets().read(text, TOOLS).action.tool == tool


def test_a_number_stands_for_its_id():
    call = json.dumps({"name": PRUNE.name, "arguments": {"memory": "m", "delete_ids": [1]}})
    assert Json().read(call, TOOLS).action.arguments["delete_ids"] == ["1"]
