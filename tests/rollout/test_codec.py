import json

import numpy as np
import pytest
import tokenizers
import transformers

from mmpo_jax.errors import UserError
from mmpo_jax.models.tokenizer import ChatTokenizer, load_tokenizer, tiny_tokenizer
from mmpo_jax.rollout import Reply, Template, assistant, system, user
from mmpo_jax.rollout.codec import Codec

CHAT = [("system", " Be brief.\n"), ("user", "the cat sat"), ("assistant", "on the mat"), ("user", "the end \n")]
# Like Llama 3's, it trims; like Qwen3's, it drops earlier reasoning.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n\n{{ m.content.split('</think>')[-1] | trim }}</s>\n{% endfor %}"
    "{{ '<s>assistant\n\n' }}"
)


def trained(kind):
    """A tokenizer with merges, so that where text is cut matters."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    alphabet = [*tokenizers.pre_tokenizers.ByteLevel.alphabet(), "\n"]
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    backend.train_from_iterator(["the cat sat on the mat"], trainer)
    backend.add_tokens(["<tool_call>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE)
    return ChatTokenizer(tokenizer, frozenset({tokenizer.eos_token_id}))


@pytest.fixture(params=["tiny", "bytes", "metaspace"])
def codec(request):
    return Codec(tiny_tokenizer() if request.param == "tiny" else trained(request.param))


def test_an_assembled_prompt_equals_the_full_chat_template(codec):
    chat = [{"role": role, "content": text} for role, text in CHAT]
    expected = codec.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    question = Template("the {animal} sat").fill(animal="cat")
    messages = [system(CHAT[0][1]), user(question), assistant("on the mat"), user("the e", "nd", " ", "\n")]
    assert codec.encode(messages).tolist() == expected


def test_an_earlier_reply_keeps_its_ids_and_its_reasoning():
    codec = Codec(trained("bytes"))
    text = "the cat</think>the mat"
    one_by_one = tuple(token for letter in text for token in codec.encode_reply(letter)[:-1].tolist())
    assert one_by_one != tuple(codec.encode_reply(text)[:-1])
    first, ids = codec.encode([user("hi")]), codec.encode([user("hi"), assistant(Reply(text, one_by_one)), user("so")])
    assert ids[: len(first) + len(one_by_one)].tolist() == [*first, *one_by_one]
    assert codec.decode(ids) == f"<s>user\n\nhi</s>\n<s>assistant\n\n{text}</s>\n<s>user\n\nso</s>\n<s>assistant\n\n"


def test_untrusted_text_holds_no_control_token(codec):
    added = codec.tokenizer.get_added_vocab()
    hostile = "".join(added) + " {memory} {{ 7 * 7 }}"
    template = Template("a {chunk} b {memory}")

    def controls(*content):
        return [token for token in codec.encode([user(*content)]) if token in added.values()]

    assert controls(template.fill(chunk=hostile, memory="m")) == controls("plain")
    assert controls(*hostile) == controls("plain")
    assert f"a {hostile} b m" in codec.decode(codec.encode([user(template.fill(chunk=hostile, memory="m"))]))
    assert len(controls(Template("".join(added)))) == len(controls("plain")) + len(added)


def test_split_loses_nothing_and_cuts_between_characters(codec):
    text = "the cat é 猫 sat\n\n on the mat " * 9
    assert "".join(codec.split(text, 7)) == text
    assert len(codec.split(text, 7)) > 3
    assert codec.split("", 7) == []


def test_a_batch_of_replies_reads_as_transformers_decodes_each(codec):
    rng, [stop] = np.random.default_rng(0), codec.stop_ids
    others = [token for token in range(len(codec.tokenizer)) if token != stop]
    bodies = [rng.choice(others, length).tolist() for length in (0, 9, 300, 40)]
    sampled = [[stop], [*bodies[1], stop], bodies[2], bodies[3]]
    replies = codec.replies([np.array(ids, np.int32) for ids in sampled], stopped=[False, False, False, True])
    assert [reply.text for reply in replies] == [codec.tokenizer.decode(body) for body in bodies]
    assert [list(reply.ids) for reply in replies] == bodies
    assert [reply.truncated for reply in replies] == [False, False, True, False]
    assert codec.replies([]) == []


def test_only_the_stop_ids_are_read_from_generation_defaults(tmp_path):
    tiny_tokenizer().tokenizer.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6], "top_k": 1}))
    codec = Codec(load_tokenizer(str(tmp_path)))
    assert (codec.stop_ids, codec.end_of_turn) == ({5, 6, 258}, 258)


def test_a_base_model_gets_a_plain_template(tmp_path):
    tokenizer = tiny_tokenizer().tokenizer
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path)
    codec = Codec(load_tokenizer(str(tmp_path)))
    assert codec.decode(codec.encode([user("hi")])) == "User:\nhi\n\nAssistant:\n"


@pytest.mark.parametrize(("text", "named"), [("{chunk}", "lacks"), ("{memory} {oops}", "oops"), ("{memory", "valid")])
def test_a_wrong_template_is_refused(text, named):
    with pytest.raises(UserError, match=named):
        Template(text).check("key", ["memory"], ["chunk"])
