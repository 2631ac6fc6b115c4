"""What `model.name` stands for: the tiny model, a Hub name or folder, a PEFT adapter, a run, or a served model."""

import dataclasses
import functools
import hashlib
import json
import pathlib
from collections.abc import Callable

import jax

from mmpo_jax.config import Config
from mmpo_jax.config.schema import FROZEN
from mmpo_jax.errors import UserError
from mmpo_jax.models import Architecture, Decoder, adapters, hub, init_lora, merge_lora
from mmpo_jax.models.sharding import initialise_on, like_weights
from mmpo_jax.models.tokenizer import ChatTokenizer, load_tokenizer, tiny_tokenizer
from mmpo_jax.models.weights import Tree, cast, describe
from mmpo_jax.runs import checkpoints
from mmpo_jax.runs.files import as_path, in_bucket, resolved
from mmpo_jax.runs.record import default_folder, read_record

_TINY_POSITIONS = 8192


@dataclasses.dataclass(frozen=True)
class Source:
    """A model whose weights are not yet read, so that a config can be checked against it first."""

    name: str  # a folder's is absolute
    architecture: Architecture
    chat: ChatTokenizer
    fingerprint: Callable[[], str]
    weights: Callable[[Decoder, str], Tree]  # in the given dtype, on the model's mesh
    pretrained: bool = False  # whether transformers can load `name` as it stands
    checkpoint: str = ""  # of a run: the one that was last when it was opened, whatever it saves later


def open_source(config: Config) -> Source:
    name = config.model.name
    if config.endpoint.url:
        return _served(config)
    if name == "tiny":
        return _tiny(config)
    if (folder := as_path(name)).is_dir():
        name = str(resolved(folder))
        if (folder / "run.json").exists():
            return _run(resolved(folder))
        if in_bucket(folder):
            raise UserError(f"{name} is not a run, and other models are not read from a bucket. Copy it to a disk.")
        if (folder / adapters.CONFIG).exists():
            return _adapter(resolved(folder))
    return _checkpoint(name)


def _checkpoint(name: str) -> Source:
    architecture, chat = hub.read_architecture(name), load_tokenizer(name)
    if len(chat.tokenizer) > architecture.vocabulary:
        raise UserError(f"The tokenizer of model {name!r} has more tokens than its vocab_size. Save the two together.")

    def fingerprint() -> str:
        # The files' text varies with the library that saved them, so the tokenizer counts by what it holds.
        vocabulary = sorted(chat.tokenizer.get_vocab().items())
        held = architecture.to_hub_config(), vocabulary, chat.tokenizer.chat_template, sorted(chat.stop_ids)
        return hashlib.sha256(json.dumps([hub.fingerprint(name), *held], sort_keys=True).encode()).hexdigest()[:16]

    return Source(name, architecture, chat, fingerprint, functools.partial(hub.read_weights, name), pretrained=True)


def _tiny(config: Config) -> Source:
    size, chat = config.model.tiny, tiny_tokenizer()
    architecture = Architecture(
        vocabulary=-(-len(chat.tokenizer) // 8) * 8,  # so that mesh.tensor divides it
        width=size.width,
        mlp_width=3 * size.width,
        layers=size.layers,
        heads=size.heads,
        kv_heads=size.kv_heads,
        head_width=size.width // size.heads,
        max_positions=_TINY_POSITIONS,
        tied=True,
    )

    def weights(model: Decoder, dtype: str) -> Tree:
        params = initialise_on(architecture, model.mesh, jax.random.key(config.seed), describe(architecture))
        return cast({"params": params}, dtype)

    return Source("tiny", architecture, chat, lambda: "from scratch", weights)


def _served(config: Config) -> Source:
    """A server tells nothing of its model but the name, so the tiny model's shapes stand in."""

    def weights(model: Decoder, dtype: str) -> Tree:
        raise UserError("An endpoint gives no weights. Unset endpoint.url.")

    name = f"{config.model.name} at {config.endpoint.url}"
    fingerprint = hashlib.sha256(name.encode()).hexdigest()[:16]
    return dataclasses.replace(_tiny(config), name=name, fingerprint=lambda: fingerprint, weights=weights)


def run_base(folder: pathlib.Path) -> Source:
    """The model that a run began from."""
    record = read_record(folder)
    config = Config(record["config"])
    config.model.name = record["inputs"]["model.name"]["source"]
    return open_source(config)


def run_variables(checkpoint: pathlib.Path, base: Source, model: Decoder) -> Tree:
    """The weights of a run's checkpoint in float32, with its adapters, if it has any, apart."""
    record = read_record(folder := checkpoint.parents[1])
    rank = record["config"]["model"]["lora_rank"]
    if rank and base.fingerprint() != record["inputs"]["model.name"]["fingerprint"]:
        raise UserError(f"The run {folder} adapts {base.name}, which has changed since. Put the old model back.")
    variables = base.weights(model, "float32")
    trained = {"lora": init_lora(jax.random.key(0), model.architecture, rank, model.mesh)} if rank else variables
    return variables | checkpoints.restore(checkpoint, {"trained": trained})["trained"]


def _run(folder: pathlib.Path) -> Source:
    if (config := read_record(folder)["config"])["agent"]["name"] in FROZEN:
        raise UserError(f"The run {folder} trained a bank and no model. Name its model, {config['model']['name']}.")
    last, base = checkpoints.last(folder), run_base(folder)
    state = f"{default_folder(read_record(folder))} {last.name}".encode()
    source = _derived(folder, base, state, functools.partial(run_variables, last, base))
    return dataclasses.replace(source, checkpoint=last.name)


def _adapter(folder: pathlib.Path) -> Source:
    adapter = adapters.open_adapter(folder)
    base = _checkpoint(adapter.base)

    def variables(model: Decoder) -> Tree:
        return base.weights(model, "float32") | {"lora": adapter.weights(model.architecture)}

    return _derived(folder, base, f"{base.fingerprint()} {adapter.fingerprint()}".encode(), variables)


def _derived(folder: pathlib.Path, base: Source, state: bytes, variables: Callable[[Decoder], Tree]) -> Source:
    def weights(model: Decoder, dtype: str) -> Tree:
        return like_weights(model.architecture, model.mesh, cast(merge_lora(variables(model)), dtype))

    return Source(str(folder), base.architecture, base.chat, lambda: hashlib.sha256(state).hexdigest()[:16], weights)
