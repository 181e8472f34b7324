"""Tiny random checkpoints written by transformers, and a NumPy device that runs them quickly."""

import dataclasses
import functools
import json
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import decoders, pre_tokenizers, processors

from cases.data import poison
from gemel.interop import reference
from gemel.models import LLM, SamplingParams
from gemel.models.engine.batching import pack
from gemel.models.engine.request import Request
from gemel.models.engine.scheduler import Scheduler
from gemel.models.layers import decoder
from gemel.models.layers.cache_types import CacheType, Coding
from gemel.models.layers.caches import allocate_caches
from gemel.models.layers.ops import ModelOps
from gemel.models.limits import Bucket
from gemel.models.runners.base import Device
from gemel.models.runners.step import Held, run, unpack
from gemel.models.weights import NUMPY_DTYPES

BOS, EOS, VOCABULARY = 256, 257, 261
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
UNQUANTIZED = ("gate.weight", "weights_proj.weight", "in_proj_ba.weight")
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def greedy(max_tokens, **options):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, **options})


def random_prompts(*lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(256, size=length).tolist() for length in lengths]


def save_model(folder, model_type="llama", *, stored=torch.float32, shard_size="1GB", as_published=True, **options):
    """Fresh biases and norm weights are constants, which would hide their misuse, so all are drawn again."""
    config = transformers.AutoConfig.for_model(model_type, **{**SIZES, **options})
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    biases = ((name, buffer) for name, buffer in model.named_buffers() if "bias" in name)
    for name, parameter in (*model.named_parameters(), *biases):
        mean, spread = (1, 0.3) if "norm" in name else (0, 0.3 if "bias" in name else 0.08)
        if "norm" in name and model_type == "gemma2":
            mean = 0
        if "sinks" in name:
            mean, spread = 1, 2
        parameter.data.normal_(mean, spread, generator=generator)
    model.to(stored).save_pretrained(folder, max_shard_size=shard_size, save_original_format=as_published)
    return folder


def save_tokenizer(folder, template=TEMPLATE):
    """A token for each byte. Like Llama's, it puts BOS before a prompt, and so does its template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def edit_json(path, remove=(), **changes):
    entries = json.loads(path.read_text())
    path.write_text(json.dumps({key: value for key, value in entries.items() if key not in remove} | changes))


def edit_tensors(folder, changes):
    """Add or replace tensors. None removes one."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: t.clone() for name, t in tensors.items() if t is not None}, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


def in_block_fp8(source, folder, block=16):
    """A checkpoint as DeepSeek and Qwen publish one, and beside it the floats that it stands for."""
    codes, values = {}, {}
    for name, weight in load_file(source / "model.safetensors").items():
        if weight.ndim == 2 and ".layers." in name and not name.endswith(UNQUANTIZED):
            blocks = weight.unflatten(0, (-1, block)).unflatten(2, (-1, block))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            rounded = (blocks / scales).to(torch.float8_e4m3fn)
            codes |= {name: rounded.view_as(weight), f"{name}_scale_inv": scales[:, 0, :, 0]}
            values[name] = (rounded.float() * scales).view_as(weight)
    quantized, decoded = (shutil.copytree(source, folder / name) for name in ("fp8", "decoded"))
    edit_tensors(quantized, codes)
    edit_tensors(decoded, values)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [block] * 2}
    edit_json(quantized / "config.json", quantization_config=settings)
    return quantized, decoded


class Oracle:
    """transformers, in float32 on the CPU. It takes a checkpoint, or a model that is loaded."""

    def __init__(self, model):
        load = transformers.AutoModelForCausalLM.from_pretrained
        # The default attention leaves out Gemma's cap.
        load = functools.partial(load, dtype=torch.float32, attn_implementation="eager")
        self.model = model if isinstance(model, torch.nn.Module) else load(model)

    @torch.no_grad()
    def logits(self, token_ids):
        return self.model(torch.tensor([token_ids])).logits[0]

    def logprobs(self, prompt, generated):
        """The distribution from which each generated token should have been drawn."""
        return self.logits(prompt + generated)[len(prompt) - 1 : -1].log_softmax(-1).numpy()

    def assert_greedy(self, prompts, completions, atol=1e-4):
        for prompt, done in zip(prompts, completions, strict=True):
            expected = self.logprobs(prompt, done.token_ids)
            assert done.token_ids == expected.argmax(-1).tolist()
            np.testing.assert_allclose(done.logprobs, expected.max(-1), atol=atol, rtol=0)


class ReferenceDevice(Device):
    name, target, is_cpu, free = "NumPy", "reference", True, None
    kernels, rank = reference, 0

    def free_bytes(self):
        return self.free

    def put(self, array):
        return array

    def get(self, array):
        return array

    def overwrite(self, old, new):
        return new.copy()

    def uniform(self, shape, dtype, bound, seed):
        return np.random.default_rng(seed).uniform(-bound, bound, shape).astype(NUMPY_DTYPES[dtype])

    def peaks(self, pages):
        return np.fmax.reduce(np.abs(pages), axis=(0, 1, 3))

    def runner(self, params, limits, coding=None, *, batch_invariant=False):
        runner = ReferenceRunner(params, limits, coding or Coding(CacheType(params.embedding.dtype.name)), self.rank)
        runner.ops = dataclasses.replace(runner.ops, batch_invariant=batch_invariant)
        return runner


def assign(x, index, values):
    x[index] = values
    return x


def tally(ids, ends, width):
    return np.array([np.bincount(row[:end], minlength=width) for row, end in zip(ids, ends, strict=True)], np.float32)


class ReferenceRunner:
    """Runs steps on the reference ops, over a cache with every bit set, and keeps a log of what it was asked."""

    ops = ModelOps(
        reference,
        on_gpu=False,
        matmul=lambda x, weight, bias: (x @ weight.T + (0 if bias is None else bias)).astype(x.dtype),
        einsum=lambda axes, x, y: np.einsum(axes, x.astype(np.float32), y.astype(np.float32)).astype(x.dtype),
        multiply=np.multiply,
        where=np.where,
        hstack=np.hstack,
        take_along_rows=lambda x, indices: np.take_along_axis(x, indices, 1),
        trace_once=lambda layer: layer,
        soft_cap=lambda x, cap: (cap * np.tanh(x.astype(np.float32) / cap)).astype(x.dtype),
        sigmoid_gate=lambda x, gate: (x / (1 + np.exp(-gate.astype(np.float32)))).astype(x.dtype),
        assign=assign,
        in_float32=lambda x: x.astype(np.float32),
        row_peaks=lambda x: x.max(1, keepdims=True),
        tally=tally,
        arange=lambda count, like: np.arange(count, dtype=np.int32),
    )

    def __init__(self, params, limits, coding, rank):
        self.params, self.limits, self.coding, self.rank = params, limits, coding, rank
        self.programs, self.batches, self.events = {}, [], []
        self.allocate()

    @property
    def caches(self):
        return self.held.caches

    def allocate(self):
        params, limits, dtype = self.params, self.limits, self.params.embedding.dtype.name
        caches = allocate_caches(params.config, dtype, limits, self.coding, poison, np.array, self.rank)
        self.held = Held.around(caches, params, limits, np.zeros)

    def release(self):
        self.held = None

    def compile(self, programs):
        self.programs |= dict.fromkeys(programs)

    def launch(self, program, packed):
        inputs = packed, packed.view(np.float32)
        self.held = run(self.ops, program, self.limits.block_size, self.params, self.held, *inputs)
        results = self.held.results_of(program).copy()
        if isinstance(program, Bucket):
            self.batches.append(unpack(program, *inputs))
        self.events.append("launch")

        def read():
            self.events.append("read")
            return results

        return read


def reference_llm(folder, **options):
    with mock.patch("gemel.models.llm.open_device", return_value=ReferenceDevice()):
        return LLM(folder, backend="reference", **options)


def assert_refused(folder, message, **options):
    with pytest.raises((ValueError, OSError, MemoryError), match=message) as caught:
        reference_llm(folder, **options)
    assert "\n" not in str(caught.value)


def logits_of_every_token(llm, prompts):
    limits, runner = llm.engine.limits, llm.engine.runner
    scheduler = Scheduler(limits)
    scheduler.waiting += [Request(prompt, greedy(1), max_model_len=48) for prompt in prompts]
    chunks = scheduler.next_step()
    tokens = sum(map(len, prompts))
    bucket = limits.bucket_for(tokens, len(prompts))
    packed = pack(bucket, chunks, limits.block_size)
    batch = unpack(bucket, llm.device.put(packed), llm.device.put(packed.view(np.float32)))

    def forward(params, caches, batch):
        return decoder.logits(runner.ops, params, decoder.forward(runner.ops, params, caches, batch)[0])

    logits = (jax.jit(forward) if llm.backend == "jax" else forward)(runner.params, runner.caches, batch)
    return np.array(logits.tolist())[:tokens]
