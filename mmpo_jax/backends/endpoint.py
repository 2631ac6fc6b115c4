"""The remote backend: answers a round of requests through an OpenAI-compatible server."""

import concurrent.futures
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np

from mmpo_jax import hosts
from mmpo_jax.backends.policy import Policy
from mmpo_jax.config.addresses import check_address
from mmpo_jax.errors import UserError, import_extra
from mmpo_jax.kernels.arrays import HostArray
from mmpo_jax.models.tokenizer import tiny_tokenizer
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.episodes import CallRecord
from mmpo_jax.rollout.prompts import Message, Reply, plain_text
from mmpo_jax.rollout.requests import Request, Sampling

KEY = "OPENAI_API_KEY"
UNLIMITED = 1 << 40  # tokens of context, so that the server decides
_BYTES_A_TOKEN = 4
_PASSING = "may be busy or down: it "


class EstimatingCodec(Codec):
    """The server's tokenizer is unknown, so four bytes count as a token. Its ids only measure length."""

    def __init__(self) -> None:
        super().__init__(tiny_tokenizer())

    def encode(self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] = ()) -> Annotated[HostArray, "P"]:
        return super().encode(messages, tools)[::_BYTES_A_TOKEN]

    def split(self, text: str, tokens: int) -> list[str]:
        return super().split(text, tokens * _BYTES_A_TOKEN)

    def count(self, text: str) -> int:
        return -(-super().count(text) // _BYTES_A_TOKEN)


def raise_outages(failures: Iterable[object]) -> None:
    """For work that is stored once and for all, which a passing fault must not spoil. A refused prompt is no outage."""
    for failure in failures:
        if isinstance(failure, str) and _PASSING in failure:
            raise UserError(f"{failure.removeprefix('ConnectionError: ')} What is stored is kept. Try again.")


class _Failed(Exception):
    """This call failed, and others may not."""


class Endpoint(Policy):
    """A call that fails after its retries fails its episode. What would fail every call raises a `UserError`."""

    can_score = False

    def __init__(
        self,
        url: str,
        model: str,
        *,
        concurrency: int = 8,
        seconds: float = 120.0,
        retries: int = 4,
        reasoning_tokens: int = 0,
        context: int = 0,
        key_variable: str = KEY,
    ) -> None:
        check_address("An endpoint's address", url, "/v1")
        self._openai = openai = import_extra("openai", "openai")
        self.codec: Codec = EstimatingCodec()
        self.context = context or UNLIMITED
        self._url, self._model, self._concurrency, self._reasoning = url, model, concurrency, reasoning_tokens
        self._key_variable, self._key = key_variable, os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{key_variable} holds a character that no key has. Set it again.")
        self._budget_name = "max_tokens"
        # The client retries, and waits as long as Retry-After asks. A redirect could take the text elsewhere.
        self._client = openai.OpenAI(
            base_url=url,
            api_key=self._key or "none",
            timeout=seconds,
            max_retries=retries,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )

    @hosts.once
    def respond(self, requests: Sequence[Request], sampling: Sampling) -> list[CallRecord]:
        if any(request.choices or not request.messages for request in requests):
            raise UserError("Closed choices and belief entropy need the model's whole distribution. Use a local model.")
        pool = concurrent.futures.ThreadPoolExecutor(self._concurrency)
        try:
            return list(pool.map(lambda request: self._record(request, sampling), requests))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _record(self, request: Request, sampling: Sampling) -> CallRecord:
        try:
            text, cut_off, usage = self._read(self._send(request, sampling))
            failure = None
        except _Failed as error:
            text, cut_off, usage, failure = "", False, None, f"{self._url} {self._hidden(error)}"
        # A server would leave the stop string out, and agents expect it, so the reply is cut here.
        ends = [text.index(stop) + len(stop) for stop in request.stop if stop in text]
        if ends:
            text, cut_off = text[: min(ends)], False
        reply = Reply(text, tuple(self.codec.encode_reply(text)[:-1].tolist()), cut_off)
        prompt = _blank_ids(getattr(usage, "prompt_tokens", None), len(request.prompt))
        ids = _blank_ids(getattr(usage, "completion_tokens", None), self.codec.count(text))
        return CallRecord(prompt, ids, np.zeros(0, np.float32), np.nan, reply, trained=False, failure=failure)

    def _send(self, request: Request, sampling: Sampling) -> Any:
        openai, budget_name = self._openai, self._budget_name
        messages = [
            {"role": m.role, "content": plain_text(m.content).encode(errors="replace").decode()}
            for m in request.messages
        ]
        options = {budget_name: request.max_tokens + self._reasoning, "temperature": sampling.temperature}
        options |= {"top_p": sampling.top_p} if sampling.top_p < 1 else {}
        try:
            return self._client.chat.completions.create(model=self._model, messages=messages, **options)
        except openai.APITimeoutError:
            raise _Failed(f"{_PASSING}timed out. Raise endpoint.seconds, or lower endpoint.concurrency.") from None
        except openai.APIConnectionError as error:
            cause = self._hidden(error.__cause__ or error)
            if "Connect" not in type(error.__cause__).__name__:
                raise _Failed(f"{_PASSING}broke off its reply ({cause}).") from None
            raise UserError(f"Cannot reach {self._url} ({cause}). Check it, then run the same command.") from None
        except openai.APIStatusError as error:
            status, said = error.status_code, self._hidden(error.response.text)
            if status == 400 and budget_name == "max_tokens" and "max_completion_tokens" in said:
                self._budget_name = "max_completion_tokens"  # some models take only this name
                return self._send(request, sampling)
            if status in (401, 403, 404, 405) or status < 400:
                remedy = (
                    f"Set {self._key_variable} to its key"
                    if status in (401, 403)
                    else "Check the address and the model's name"
                )
                raise UserError(f"{self._url} answered with status {status}: {said}. {remedy}.") from None
            passing = _PASSING * (status in (408, 409, 429) or status >= 500)
            raise _Failed(f"{passing}answered with status {status}: {said}") from None
        except (openai.APIError, ValueError):
            raise _Failed("gave no chat completion.") from None

    @staticmethod
    def _read(completion: Any) -> tuple[str, bool, Any]:
        try:
            choice = completion.choices[0]
            text, reason = choice.message.content or "", choice.finish_reason
        except (AttributeError, LookupError, TypeError):
            raise _Failed("gave no chat completion.") from None
        if not isinstance(text, str) or reason == "content_filter":
            raise _Failed("withheld its reply." if isinstance(text, str) else "gave a reply that is not text.")
        text = re.sub(r"(?s)\A\s*<think>.*?(?:</think>\s*|\Z)", "", text)  # some servers leave reasoning in the reply
        if reason == "length" and not text:
            raise _Failed(
                "used up its budget before any text. For a model that reasons, set endpoint.reasoning_tokens."
            )
        return text, reason == "length", completion.usage

    def _hidden(self, said: object) -> str:
        """Servers quote the key in their errors, which are printed and saved."""
        return (str(said).replace(self._key, "[key]") if self._key else str(said))[:400]


def _blank_ids(reported: object, estimated: int) -> Annotated[HostArray, "L"]:
    """A server gives no ids, so only their number means anything: the one that it reported, if that makes sense."""
    count = reported if type(reported) is int and reported > 0 else estimated
    return np.broadcast_to(np.int32(0), count)
