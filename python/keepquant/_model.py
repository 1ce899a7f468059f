"""Models, and the text that they generate."""

import json
import os
import secrets
import warnings
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

from ._device import Device, as_device
from ._library import Error, Handle, c_string, check, create, ffi, lib, text

Kind = Literal["content", "reasoning", "tool_call"]
KINDS: dict[int, Kind] = {
    lib.KQ_REPLY_CONTENT: "content",
    lib.KQ_REPLY_REASONING: "reasoning",
    lib.KQ_REPLY_TOOL_CALL: "tool_call",
}


class Sampling(TypedDict, total=False):
    """kq_sampling's fields. Those left out are the file's defaults, with a random seed."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    presence_penalty: float
    frequency_penalty: float
    penalty_window: int
    seed: int


class Part(NamedTuple):
    """A piece of an answer. A tool call comes whole, with its arguments in `text` as JSON."""

    kind: Kind
    text: str
    name: str | None = None


class Model:
    """A GGUF model, which gives one answer at a time. The keywords are kq_model_options's fields."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: Device | str = "auto",
        *,
        context: int = 0,
        batch: int = 0,
        memory_budget: int = 0,
        cache_bits: int = 0,
        expand: bool = False,
        speculation: bool = True,
    ) -> None:
        self.device = device = as_device(device)
        self._file = file = Handle(create(lib.kq_file_open, c_string(os.fsencode(path))), lib.kq_file_close)
        self._tokenizer = Handle(create(lib.kq_tokenizer_create, file.pointer), lib.kq_tokenizer_free, file)
        options = ffi.new("kq_model_options *", {"checkpoints": lib.KQ_AUTOMATIC, "speculation": speculation})
        options.context, options.batch, options.memory_budget = context, batch, memory_budget
        options.cache_bits, options.expand = cache_bits, expand
        with device._lock:
            loaded = create(lib.kq_model_load, file.pointer, device._handle.pointer, options)
            model = Handle(loaded, lib.kq_model_free, file, device._handle, lock=device._lock)
            generator = create(lib.kq_generator_create, loaded, self._tokenizer.pointer)
        self._generator = Handle(generator, lib.kq_generator_free, model, self._tokenizer, lock=device._lock)
        self.context: int = lib.kq_model_describe(loaded).context

    def generate(
        self, prompt: str, *, limit: int = 0, stop: str | Sequence[str] = (), **sampling: Unpack[Sampling]
    ) -> Generator[str, None, None]:
        """Continues a text by at most `limit` tokens, or with 0 until it ends, and yields the pieces as they come."""
        data, tokens, count = prompt.encode(), ffi.new("kq_token **"), ffi.new("size_t *")
        flags = lib.KQ_TOKENIZE_ADD_SPECIAL | lib.KQ_TOKENIZE_PARSE_CONTROL
        check(lib.kq_tokenize(self._tokenizer.pointer, data, len(data), flags, tokens, count))
        owner = Handle(tokens[0], lib.free)
        request = dict(tokens=owner.pointer, count=count[0], limit=limit)
        with closing(self._answer(request, ffi.NULL, stop, sampling)) as parts:
            yield from (part.text for part in parts)

    def chat(
        self,
        messages: Sequence[Mapping[str, object]],
        *,
        variables: Mapping[str, object] | None = None,
        limit: int = 0,
        stop: str | Sequence[str] = (),
        **sampling: Unpack[Sampling],
    ) -> Generator[Part, None, None]:
        """Answers messages in OpenAI's form. `variables` go to the template too, as "tools" or "enable_thinking"."""
        data = json.dumps({**(variables or {}), "messages": messages}).encode()
        owner = Handle(create(lib.kq_chat_render, self._chat.pointer, data, len(data)), lib.kq_prompt_free)
        request = {name: getattr(owner.pointer, name) for name in ("tokens", "count", "boundaries", "boundary_count")}
        yield from self._answer({**request, "limit": limit}, owner.pointer, stop, sampling)

    @cached_property
    def _chat(self) -> Handle:
        chat = create(lib.kq_chat_create, self._file.pointer, self._tokenizer.pointer, ffi.NULL)
        return Handle(chat, lib.kq_chat_free, self._tokenizer)

    def _answer(
        self, fields: dict[str, Any], prompt: Any, stop: str | Sequence[str], sampling: Sampling
    ) -> Generator[Part, None, None]:
        request = ffi.new("kq_request *", {**fields, "sampling": lib.kq_sampling_defaults(self._file.pointer)})
        for name, value in {"seed": secrets.randbits(32), **sampling}.items():
            if name not in Sampling.__optional_keys__:
                known = ", ".join(["limit", "stop", *Sampling.__annotations__])
                raise TypeError(f"there is no keyword {name!r}; choose from {known}, or give chat() `variables`")
            setattr(request.sampling, name, value)

        parts: list[Part] = []
        stops = [ffi.new("char[]", c_string(each.encode())) for each in ([stop] if isinstance(stop, str) else stop)]
        kept = dict(stops=ffi.new("char *[]", stops), user=ffi.new_handle(parts))
        options = ffi.new("kq_reply_options *", dict(kept, prompt=prompt, stop_count=len(stops), receive=receive))
        reply = Handle(
            create(lib.kq_reply_create, self._tokenizer.pointer, options), lib.kq_reply_free, self._tokenizer
        )

        with self.device._lock:
            request_id = create(lib.kq_generator_submit, self._generator.pointer, request)
        try:
            ended = False
            while not ended:
                ended = self._step(reply.pointer) or lib.kq_reply_stopped(reply.pointer)
                if ended:
                    check(lib.kq_reply_finish(reply.pointer))
                yield from parts
                parts.clear()
        finally:
            with self.device._lock:
                lib.kq_generator_cancel(self._generator.pointer, request_id)

    def _step(self, reply: Any) -> bool:
        """Runs one batch into the reply, and says whether the request ended."""
        events = ffi.new("kq_event **")
        with self.device._lock:
            if not lib.kq_generator_step(self._generator.pointer, events):
                return False
            event = events[0]
            if event.end == lib.KQ_END_FAILURE:
                raise Error(text(lib.kq_last_error()))
            for i in range(event.count):
                check(lib.kq_reply_push(reply, event.tokens[i]))
            if event.end == lib.KQ_END_CONTEXT:
                warnings.warn(f"the answer was cut: the context of {self.context} tokens is full", stacklevel=4)
            return bool(event.end)


def add_part(parts: Any, part: Any) -> None:
    piece = ffi.unpack(part.text, part.size).decode()
    ffi.from_handle(parts).append(Part(KINDS[part.kind], piece, text(part.name) if part.name else None))


receive = ffi.callback("void(void *, const kq_reply_part *)", add_part)
