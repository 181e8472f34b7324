"""The front door: load a model, then generate or chat."""

import numbers
import os
import random
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ..interop.contracts.checks import FLOATS, expect_choice
from .checks import expect_flag
from .engine.calibration import warm_up_ranges
from .engine.launcher import Launcher
from .engine.loop import Engine
from .engine.prompts import Prompt, Prompter, as_list, tokenizer_eos
from .engine.request_queue import OnText, Queue
from .engine.speculation import Drafter, ModelDrafter, NgramDrafter, Speculation
from .files.generation_config import read_generation_config
from .layers.cache_types import choose_cache_type, expect_pages
from .limits import MAX_LOGPROBS, choose_limits
from .loading.kv_scales import ScalesFile, stored_ranges
from .loading.new_weights import Weights
from .loading.source import Source
from .loading.updating import update_weights
from .memory import SMALLER_CACHE, Budget, advising
from .runners.backends import KERNELS, default_backend, open_device
from .sampling import Completion, SamplingParams
from .text.chat import ChatFormat, Conversation
from .text.tokenizer import TOKENIZER_FILE, Tokenizer

type Sampling = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A language model on one device or several, with a paged cache.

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
        gpu_memory_utilization: the share of the device's free memory that the weights and the cache may take. Steps
            need some of the rest.
        kv_cache_memory_bytes: the most that the cache may take, on any device.
        num_gpu_blocks_override: the pages in the cache. With none of these three, it takes up to a quarter of what
            the weights leave free (512 MiB on a CPU), and at least what `max_model_len` needs.
        enable_prefix_caching: reuse the pages of tokens that an earlier request began with. None does so unless the
            model has recurrent layers.
        max_logprobs: the most that `logprobs` and `prompt_logprobs` may ask for.
        batch_invariant: give a request's tokens and logprobs the same bits in any batch, at some cost in speed.
        speculative_config: draft tokens, and check several in a step. `{"method": "ngram"}` looks them up in the
            request, by its last `prompt_lookup_min` (2) to `prompt_lookup_max` (4) tokens. `{"model": ...}` asks a
            smaller model with the same vocabulary, at an optional `revision`. Both take `num_speculative_tokens` (4).
        tensor_parallel_size: how many devices share the model. Where they are in several processes, each process must
            make the same calls, and gets the same results. The memory arguments are then for each device.
        enable_expert_parallel: give each of those devices some whole experts, and not a slice of every expert.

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
        gpu_memory_utilization: float | None = None,
        kv_cache_memory_bytes: int | None = None,
        num_gpu_blocks_override: int | None = None,
        enable_prefix_caching: bool | None = None,
        max_logprobs: int = MAX_LOGPROBS,
        batch_invariant: bool = False,
        speculative_config: Mapping[str, Any] | None = None,
        tensor_parallel_size: int = 1,
        enable_expert_parallel: bool = False,
    ) -> None:
        expect_choice("dtype", dtype, ("auto", *FLOATS))
        expect_choice("load_format", load_format, ("auto", "safetensors", "dummy"))
        expect_flag("batch_invariant", batch_invariant)
        budget = Budget(gpu_memory_utilization, kv_cache_memory_bytes, num_gpu_blocks_override)
        speculation = None if speculative_config is None else Speculation.read(speculative_config)
        cache_type = choose_cache_type(kv_cache_dtype, has_file=kv_scales is not None, calculates=calculate_kv_scales)
        if kv_scales is not None and load_format == "dummy":
            raise ValueError("kv_scales belong to a checkpoint's weights, which load_format 'dummy' does not read")
        scales_file = None if kv_scales is None else ScalesFile.read(kv_scales)

        source = Source.locate(model, revision, quantization, is_dummy=load_format == "dummy")
        self.source = source = source.sharded(tensor_parallel_size, enable_expert_parallel)
        self.folder, self.config = folder, config = source.folder, source.config
        if cache_type:
            expect_pages(config, "kv_cache_dtype")
        if batch_invariant:
            source.expect_invariant()
        if enable_prefix_caching is None:
            enable_prefix_caching = not config.has_states
        if expect_flag("enable_prefix_caching", enable_prefix_caching):
            source.expect_only_pages("enable_prefix_caching")
        draft = speculation and speculation.locate_draft(source)
        generation = read_generation_config(folder)
        self.default_sampling_params = generation.sampling
        self.tokenizer = Tokenizer(folder) if folder.has(TOKENIZER_FILE) else None
        self.chat_format = ChatFormat(folder)

        self.backend = backend if backend is not None else KERNELS.get(kernels or "") or default_backend()
        self.device = device = open_device(self.backend, kernels, config.sharding.ranks)
        if batch_invariant and device.is_cpu and (self.backend, kernels) == ("torch", "pallas"):
            raise ValueError("batch_invariant on a CPU needs backend 'jax' for the Pallas kernels")
        if dtype == "auto":
            dtype = config.dtype if config.dtype in FLOATS and not device.is_cpu else "float32"
        self.dtype = dtype

        footprint, free = source.footprint(dtype, cache_type), device.free_bytes()
        if draft:
            footprint += draft.footprint(dtype, None)
        limits = choose_limits(
            config,
            draft.config if draft else None,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            block_size=block_size,
            pages=num_gpu_blocks_override,
            affordable_tokens=budget.affordable_tokens(footprint, free, max_num_seqs),
            max_logprobs=max_logprobs,
        )
        budget.expect_fit(footprint, free, limits, kind="quantized" if source.scheme else dtype, device=device.name)
        if device.is_cpu:
            budget.expect_host_fit(footprint, limits)
        eos_token_ids = generation.eos_token_ids | tokenizer_eos(self.tokenizer, self.chat_format)
        seeds = random.Random(device.least(secrets.randbits(62)))
        self.prompter = Prompter(self.tokenizer, self.chat_format, eos_token_ids, config.vocabulary, limits, seeds)

        ranges = None
        if scales_file:
            ranges = scales_file.ranges_for(folder, config)
        elif cache_type and cache_type.reach and not calculate_kv_scales and not source.is_dummy:
            ranges = stored_ranges(folder, config)
        with advising(
            "loading the model", f"lower max_model_len, max_num_seqs or {SMALLER_CACHE}, or set quantization"
        ):
            params = source.load(device, dtype, limits.max_model_len)
            if calculate_kv_scales:
                ranges = warm_up_ranges(params, device, limits)
            coding = cache_type.coding(ranges) if cache_type else None

            drafter: Drafter | None = NgramDrafter(speculation) if speculation else None
            if speculation and draft:
                draft_runner = device.runner(draft.load(device, dtype, limits.max_model_len), limits)
                drafter = ModelDrafter(speculation, Launcher(draft_runner, limits))
            runner = device.runner(params, limits, coding, batch_invariant=batch_invariant)
        self.engine = Engine(runner, limits, shares_prefixes=enable_prefix_caching, drafter=drafter)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Sampling = None, *, on_text: OnText | None = None
    ) -> list[Completion]:
        """Continue each prompt.

        Args:
            prompts: strings or lists of token ids, or a single one.
            sampling_params: one for all prompts, or one for each. None means `default_sampling_params`.
            on_text: called with a completion's index and each new piece of its text, as soon as that is settled.

        Returns:
            The `n` completions of each prompt, one prompt after another.
        """
        listed = [prompts] if isinstance(prompts, str) else as_list("prompts", prompts, "strings or token id lists")
        if listed and isinstance(listed[0], numbers.Integral):
            listed = [listed]
        return self._complete(listed, sampling_params, on_text)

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
            The `n` completions of each conversation, one conversation after another.
        """
        conversations = as_list("messages", messages, "conversations")
        if conversations and isinstance(conversations[0], Mapping):
            conversations = [conversations]
        options: dict[str, Any] = {"chat_template": chat_template, "add_generation_prompt": add_generation_prompt}
        options |= {"tools": tools, "chat_template_kwargs": chat_template_kwargs}
        prompts = [
            self.prompter.encode_chat(f"conversation {i}", each, **options) for i, each in enumerate(conversations)
        ]
        return self._complete(prompts, sampling_params, on_text)

    @contextmanager
    def queue(self, *, on_text: OnText | None = None) -> Iterator[Queue]:
        """Open a queue, to add and cancel requests while others run. Those unfinished at its end are cancelled.

        Args:
            on_text: called with a completion's number and each new piece of its text.
        """
        with self.engine.turn():
            queue = Queue(self.engine, self.prompter, self.default_sampling_params, on_text)
            try:
                yield queue
            finally:
                queue._close()

    def warmup(self) -> None:
        """Compile every step size now, so that no later call compiles. Otherwise each is compiled when first needed."""
        self.engine.warmup()

    def update_weights(self, weights: Weights) -> None:
        """Overwrite some or all of the weights, compiling nothing, and clear the prefix cache.

        Args:
            weights: JAX, torch or NumPy arrays by their names in transformers, in memory or on disk, as a mapping or
                as pairs. They are copied. If any is refused, none is used.
        """
        advice = "some may be new and others old, so call release_cache() and give them all again"
        with self.engine.turn(needs_cache=False), advising("updating the weights", advice):
            self.engine.forget()
            update_weights(self.engine.runner, self.source, self.device, self.dtype, weights)

    def release_cache(self) -> None:
        """Free the cache's memory, for a trainer say. The weights stay, and may be updated."""
        self.engine.release()

    def restore_cache(self) -> None:
        """Take back the memory that `release_cache` freed. Nothing can be generated until then."""
        self.engine.restore()

    def _complete(self, prompts: list[Any], sampling_params: Sampling, on_text: OnText | None) -> list[Completion]:
        shared = self.default_sampling_params if sampling_params is None else sampling_params
        if isinstance(shared, SamplingParams):
            each = [shared] * len(prompts)
        else:
            each = as_list("sampling_params", shared, "SamplingParams (or just one)")
        if len(each) != len(prompts) or not all(isinstance(params, SamplingParams) for params in each):
            raise ValueError(f"sampling_params must be one SamplingParams, or one for each of {len(prompts)} prompts")

        requests = [self.prompter.requests(f"prompt {i}", prompt, each[i]) for i, prompt in enumerate(prompts)]
        with self.queue(on_text=on_text) as queue:
            for samples in requests:
                queue._add(samples)
            finished = dict(queue)
        return [finished[number] for number in range(len(finished))]
