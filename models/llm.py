"""The front door: load a model, then generate or chat."""

import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..interop.contracts.checks import FLOATS, expect_choice
from .architectures import read_model_config
from .backends import KERNELS, default_backend, open_device
from .calibration import warm_up_ranges
from .chat import ChatFormat, Conversation
from .checkpoint import NUMPY_DTYPES
from .config import read_generation_config
from .engine import Engine
from .folder import Folder
from .kv_cache import CacheType, choose_cache_type, expect_pages
from .kv_scales import ScalesFile, stored_ranges
from .layer_cache import States
from .limits import choose_limits
from .loading import dummy_params, load_params, weight_bytes
from .quantization import read_quantization
from .request import Request
from .sampling import Completion, SamplingParams
from .tokenizer import TOKENIZER_FILE, Tokenizer

type Prompt = str | Sequence[int]
type Sampling = SamplingParams | Sequence[SamplingParams] | None
type OnText = Callable[[int, str], None]

# A default cache takes this share of what the weights leave free, or these bytes where that is not known.
CACHE_SHARE = 0.25
CACHE_BYTES = 2**29


class LLM:
    """A language model on one device, with a paged cache.

    Args:
        model: a folder, or a name on the Hugging Face Hub.
        backend: "jax" or "torch". None takes that of `kernels`, or whichever is installed, preferring one with a GPU.
        kernels: "pallas" or "triton". None takes the backend's own. The other's run through a bridge, which needs both
            frameworks and is slower: a step is then not a CUDA graph.
        dtype: "float32", "bfloat16" or "float16". "auto" is float32 on a CPU, and elsewhere the checkpoint's.
        quantization: "fp8", "int8" or "int4" quantizes a float checkpoint while it loads. A quantized checkpoint
            needs no setting.
        kv_cache_dtype: "fp8" (or "fp8_e4m3"), "fp8_e5m2", "int8_per_token_head", "fp8_per_token_head" or "nvfp4"
            quantizes the cache. "auto" keeps it in `dtype`. With latent attention, the choice is "fp8", "fp8_ds_mla" or
            "nvfp4_ds_mla".
        kv_scales: a file that `gemel calibrate` wrote for this model, for an "fp8", "fp8_e5m2" or "nvfp4" cache.
            Without it, such a cache takes the checkpoint's own scales, or 1 if there are none.
        calculate_kv_scales: measure those scales instead, on random tokens while loading. They never change after.
        revision: a branch, tag or commit on the Hub.
        load_format: "dummy" makes random weights in place of reading any, for timing.
        max_model_len: the most tokens in a prompt and its completion. None is the model's context, up to 8192.
        max_num_seqs: the most prompts that run at once. The others wait. A recurrent layer holds a state for each.
        max_num_batched_tokens: the most tokens in a step. Longer prompts are read in chunks.
        block_size: the tokens in a page of the cache, a multiple of 16.
        num_gpu_blocks_override: the pages in the cache, on any device. None takes up to a quarter of the free
            memory (512 MiB on a CPU), and at least what `max_model_len` needs.

    Attributes:
        backend: the backend in use.
        dtype: the dtype in use.
        default_sampling_params: what the checkpoint suggests, used when a call gives none.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        backend: str | None = None,
        kernels: str | None = None,
        dtype: str = "auto",
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        kv_scales: str | os.PathLike[str] | None = None,
        calculate_kv_scales: bool = False,
        revision: str | None = None,
        load_format: str = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int = 64,
        max_num_batched_tokens: int = 2048,
        block_size: int = 16,
        num_gpu_blocks_override: int | None = None,
    ) -> None:
        expect_choice("dtype", dtype, ("auto", *FLOATS))
        expect_choice("load_format", load_format, ("auto", "safetensors", "dummy"))
        cache_type = choose_cache_type(kv_cache_dtype, has_file=kv_scales is not None, calculates=calculate_kv_scales)
        if kv_scales is not None and load_format == "dummy":
            raise ValueError("kv_scales belong to a checkpoint's weights, which load_format 'dummy' does not read")
        scales_file = None if kv_scales is None else ScalesFile.read(kv_scales)
        self.folder = folder = Folder.locate(model, revision)
        self.config = config = read_model_config(folder)
        if cache_type:
            expect_pages(config, "kv_cache_dtype")
        scheme = read_quantization(folder, quantization)
        generation = read_generation_config(folder)
        self.default_sampling_params = generation.sampling
        self.tokenizer = Tokenizer(folder) if folder.has(TOKENIZER_FILE) else None
        self.chat_format = ChatFormat(folder)
        self._eos_token_ids = generation.eos_token_ids | self._tokenizer_eos()

        self.backend = backend if backend is not None else KERNELS.get(kernels or "") or default_backend()
        self.device = device = open_device(self.backend, kernels)
        if dtype == "auto":
            dtype = config.dtype if config.dtype in FLOATS and not device.is_cpu else "float32"
        self.dtype = dtype

        itemsize = np.dtype(NUMPY_DTYPES[dtype]).itemsize
        params_bytes = weight_bytes(config, scheme, itemsize)
        token_bytes = (cache_type or CacheType(dtype)).token_bytes(config)
        slot_bytes, free = States.slot_bytes(config, dtype), device.free_bytes()
        room = CACHE_BYTES if free is None else CACHE_SHARE * (free - params_bytes)
        limits = choose_limits(
            config,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            block_size=block_size,
            pages=num_gpu_blocks_override,
            affordable_tokens=int(room) // max(token_bytes, 1),
        )
        cache_bytes = limits.pages * limits.block_size * token_bytes + limits.max_num_seqs * slot_bytes
        if free is not None and params_bytes + cache_bytes > free:
            kind = dtype if scheme is None else "quantized"
            needed = f"{params_bytes / 2**30:.1f} GiB of {kind} weights and {cache_bytes / 2**30:.1f} GiB of cache"
            raise MemoryError(f"{needed} do not fit in the {free / 2**30:.1f} GiB free on {device.name}")

        ranges = None
        if scales_file:
            ranges = scales_file.ranges_for(folder, config)
        elif cache_type and cache_type.reach and not calculate_kv_scales and load_format != "dummy":
            ranges = stored_ranges(folder, config)

        if load_format == "dummy":
            params = dummy_params(config, scheme, device, dtype)
        else:
            params = load_params(folder, config, scheme, device, dtype)
        if config.rope.size:
            params = params._replace(rope_table=device.put(config.rope.table(limits.max_model_len)))
        if calculate_kv_scales:
            ranges = warm_up_ranges(params, device, limits)
        coding = cache_type.coding(ranges) if cache_type else None
        self.engine = Engine(device.runner(params, limits, coding), limits)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Sampling = None, *, on_text: OnText | None = None
    ) -> list[Completion]:
        """Continue each prompt.

        Args:
            prompts: strings or lists of token ids, or a single one.
            sampling_params: one for all prompts, or one for each. None means `default_sampling_params`.
            on_text: called with a prompt's index and each new piece of its text, as soon as that is settled.

        Returns:
            A completion for each prompt, in order.
        """
        listed = [prompts] if isinstance(prompts, str) else _as_list("prompts", prompts, "strings or token id lists")
        if listed and isinstance(listed[0], numbers.Integral):
            listed = [listed]
        return self._complete([self._encode_prompt(prompt) for prompt in listed], sampling_params, on_text)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Sampling = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        on_text: OnText | None = None,
    ) -> list[Completion]:
        """Answer each conversation.

        Args:
            messages: conversations, or a single one. Each is a list of dicts with a "role" and a "content".
            sampling_params: as in `generate`.
            chat_template: Jinja source to use in place of the checkpoint's template.
            add_generation_prompt: end the prompt with the opening of the assistant's turn.
            tools: JSON schemas of the functions that the model may call.
            chat_template_kwargs: further variables for the template, such as `documents` or `enable_thinking`.
            on_text: as in `generate`.

        Returns:
            A completion for each conversation, in order.
        """
        conversations = _as_list("messages", messages, "conversations")
        if conversations and isinstance(conversations[0], Mapping):
            conversations = [conversations]
        variables = {"add_generation_prompt": add_generation_prompt, "tools": tools, **(chat_template_kwargs or {})}
        prompts = [
            self._encode_chat(f"conversation {index}", conversation, chat_template, variables)
            for index, conversation in enumerate(conversations)
        ]
        return self._complete(prompts, sampling_params, on_text)

    def warmup(self) -> None:
        """Compile every step size now, so that no later call compiles. Otherwise each is compiled when first needed."""
        self.engine.warmup()

    def _complete(self, prompts: list[Any], sampling_params: Sampling, on_text: OnText | None) -> list[Completion]:
        shared = self.default_sampling_params if sampling_params is None else sampling_params
        if isinstance(shared, SamplingParams):
            each = [shared] * len(prompts)
        else:
            each = _as_list("sampling_params", shared, "SamplingParams (or just one)")
        if len(each) != len(prompts) or not all(isinstance(params, SamplingParams) for params in each):
            raise ValueError(f"sampling_params must be one SamplingParams, or one for each of {len(prompts)} prompts")

        indices = {self._request(f"prompt {i}", prompt, each[i]): i for i, prompt in enumerate(prompts)}
        self.engine.run(list(indices), lambda request, text: on_text(indices[request], text) if on_text else None)
        return [request.completion() for request in indices]

    def _request(self, name: str, prompt: Any, params: SamplingParams) -> Request:
        token_ids = _as_list(name, prompt, "token ids (or a string)")
        if not token_ids:
            raise ValueError(f"{name} is empty")
        limit, vocabulary = self.engine.limits.max_model_len, self.config.vocabulary
        if (length := len(token_ids)) >= limit:
            raise ValueError(f"{name} has {length} tokens, but max_model_len is {limit}, reply included")
        for token in token_ids:
            if not (isinstance(token, int | np.integer) and 0 <= token < vocabulary):
                raise ValueError(f"{name} must hold token ids from 0 to {vocabulary - 1}, got {token!r}")
        if params.stop and self.tokenizer is None:
            raise ValueError(f"stop strings need a {TOKENIZER_FILE}, which the model lacks; use stop_token_ids")
        return Request(
            list(map(int, token_ids)),
            params,
            max_model_len=limit,
            eos_token_ids=self._eos_token_ids,
            tokenizer=self.tokenizer,
        )

    def _encode_prompt(self, prompt: Any) -> Any:
        return self._encode(prompt, add_special_tokens=True) if isinstance(prompt, str) else prompt

    def _encode_chat(
        self, name: str, conversation: Any, template: str | None = None, variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        turns = _as_list(name, conversation, "messages")
        if not turns or not all(isinstance(turn, Mapping) and "role" in turn for turn in turns):
            raise ValueError(f"{name} must be one or more dicts, each with a role and a content")
        variables = variables or {"add_generation_prompt": True}
        text = self.chat_format.render([_as_text(turn) for turn in turns], template, variables)
        return self._encode(text, add_special_tokens=False)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if self.tokenizer is None:
            raise ValueError(f"text prompts need a {TOKENIZER_FILE}, which the model lacks; pass token ids")
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _tokenizer_eos(self) -> set[int]:
        """Fine-tuned models often name the token that ends a turn only in the tokenizer's settings."""
        token = self.chat_format.special_tokens.get("eos_token")
        token_id = self.tokenizer.token_id(token) if self.tokenizer and token else None
        return set() if token_id is None else {token_id}


def _as_text(turn: Mapping[str, Any]) -> Mapping[str, Any]:
    """Join a content that is a list of text parts, which most templates would print as Python."""
    parts = turn.get("content")
    if isinstance(parts, str) or (parts is None and turn.get("tool_calls")):
        return turn
    if not isinstance(parts, list) or not all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts):
        raise ValueError(f"the content of a {turn['role']} message must be a string or a list of text parts")
    return {**turn, "content": "\n".join(part["text"] for part in parts)}


def _as_list(name: str, values: Any, items: str) -> list[Any]:
    """A list, a tuple or any framework's array, as a list."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping):
        raise TypeError(f"{name} must be a list of {items}, got {type(values).__name__}")
    return list(values)
