"""A judge for quantized caches: transformers, with its keys and values rounded in torch as a cache rounds them."""

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from tiny_models import Oracle, edit_tensors, reference_llm, save_model, save_tokenizer

from gemel.models import LLM

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def nearest(x, dtype):
    top = torch.finfo(dtype).max
    return x.clamp(-top, top).to(dtype).float()


def round_nvfp4(x):
    groups = x.unflatten(-1, (-1, 16))
    steps = nearest(groups.abs().amax(-1, True) / 6, E4M3)
    codes = FP4[((groups.abs() / steps.clamp(min=1e-30))[..., None] - FP4).abs().argmin(-1)]
    return (groups.sign() * codes * steps).flatten(-2)


def by_token(top, rounded):
    def round_rows(x):
        steps = x.abs().amax(-1, True) / top
        return rounded(x / steps) * steps

    return round_rows


ROUNDINGS = {
    "auto": lambda x: x,
    "fp8": lambda x: nearest(x, E4M3),
    "fp8_e5m2": lambda x: nearest(x, E5M2),
    "int8_per_token_head": by_token(127, torch.round),
    "fp8_per_token_head": by_token(448, lambda x: nearest(x, E4M3)),
    "nvfp4": round_nvfp4,
}


class RoundedOracle(Oracle):
    """`scales` broadcast to `[layers, 2, heads]`.

    float32 noise can tip a value to its other neighbour, which then tips many in later layers. So the judge can check
    that the `followed` contents of a cache are its own but for a few, and go on from those.
    """

    def __init__(self, model, cache_type="auto", scales=1, followed=None):
        super().__init__(model)
        config = self.model.config
        self.rounding, self.followed = ROUNDINGS[cache_type], followed
        self.scales = torch.tensor(np.full((config.num_hidden_layers, 2, config.num_key_value_heads), scales))

    @torch.no_grad()
    def logits(self, token_ids):
        cache, self.stored = transformers.DynamicCache(), []

        def update(keys, values, layer, *_, **__):
            self.stored.append(both := torch.cat([keys, values]))
            scales = self.scales[layer, :, :, None, None].float()
            rounded = self.rounding(both / scales)
            if self.followed is not None:
                theirs = self.followed[layer, :, :, : len(token_ids)]
                assert theirs.isclose(rounded, rtol=1e-4, atol=0).float().mean() > 0.99
                rounded = theirs
            return (rounded * scales).chunk(2)

        cache.update = update
        return self.model(torch.tensor([token_ids]), past_key_values=cache).logits[0]

    def peaks(self, prompts):
        """The largest magnitudes before rounding, `[layers, 2, heads]`."""
        seen = []
        for prompt in prompts:
            self.logits(prompt)
            seen.append(torch.stack(self.stored).abs().amax((3, 4)))
        return torch.stack(seen).amax(0).numpy()


def save_uneven_model(folder, model_type="llama", **options):
    """Keys and values whose sizes differ by layer and by head."""
    tensors = load_file(save_tokenizer(save_model(folder, model_type, **options)) / "model.safetensors")
    factors = {"0.self_attn.k": (0.3, 1), "0.self_attn.v": (1.9, 0.2), "1.self_attn.k": (0.7, 0.1)}
    for module, by_head in factors.items():
        tensors[f"model.layers.{module}_proj.weight"].unflatten(0, (2, -1)).mul_(torch.tensor(by_head)[:, None, None])
    edit_tensors(folder, tensors)
    return folder


def coding_llm(folder, backend=None, **options):
    """On the reference ops, unless a backend is named."""
    if backend not in (None, "reference"):
        return LLM(folder, backend=backend, **options)
    return reference_llm(folder, **options)


def contents_of(llm):
    """What a lone sequence left in the cache, before the static scales: `[layers, 2, heads, tokens, head_size]`."""

    def decoded(pages, scale_cache):
        codes = llm.device.get(pages)
        if codes.dtype == np.uint8:
            codes = torch.cat([FP4, -FP4]).numpy()[np.dstack([codes.ravel() & 15, codes.ravel() >> 4])]
        values = codes.astype(np.float32).reshape(*pages.shape[:3], -1)
        if scale_cache is not None:
            steps = llm.device.get(scale_cache).astype(np.float32)
            values *= steps.repeat(values.shape[3] // steps.shape[3], axis=3)
        # A new scheduler hands out the pages in order.
        return np.concatenate(values).swapaxes(0, 1)

    caches = llm.engine.runner.caches
    return torch.tensor(np.array([list(map(decoded, cache[:2], cache[2:4])) for cache in caches]))


def scales_of(llm):
    """The static scales on the device, `[layers, 2, heads]`."""
    return np.array([[cache.k_scale.tolist(), cache.v_scale.tolist()] for cache in llm.engine.runner.caches])
