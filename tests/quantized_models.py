"""Tiny quantized checkpoints. Each writer also returns a transformers model that computes what its files mean."""

import json
import re

import numpy as np
import torch
from safetensors.torch import save_file
from tiny_models import Oracle, edit_json, random_prompts, save_model
from torch import nn
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
MODELS = {
    # Its fused parts end in the middle of a block of 128.
    "dense": {"model_type": "qwen2", "num_key_value_heads": 1, "num_attention_heads": 8},
    "aligned": {"model_type": "llama", "intermediate_size": 256},
    "moe": {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
}
PROMPTS = random_prompts(3, 1, 2, 1, 2, 1, 1, 2)


class SingleExperts(nn.ModuleList):
    """Experts as modules of their own, which is how quantizers see them."""

    def __init__(self, config, stacked):
        super().__init__(Qwen3MoeMLP(config, config.moe_intermediate_size) for _ in stacked.down_proj)
        for mlp, gate_up, down in zip(self, stacked.gate_up_proj.data, stacked.down_proj.data, strict=True):
            mlp.gate_proj.weight.data, mlp.up_proj.weight.data = (half.clone() for half in gate_up.chunk(2))
            mlp.down_proj.weight.data = down.clone()

    def forward(self, x, ids, weights):
        return sum(mlp(x[None])[0] * (weights * (ids == index)).sum(1, True) for index, mlp in enumerate(self))


def float_model(folder, kind, **options):
    model = Oracle(save_model(folder, **MODELS[kind] | options)).model
    if kind == "moe":
        for layer in model.model.layers:
            layer.mlp.experts = SingleExperts(model.config, layer.mlp.experts)
    return model.requires_grad_(False)


def projections(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}


def expected_logits(model):
    with torch.no_grad():
        return torch.cat([model(torch.tensor([prompt])).logits[0] for prompt in PROMPTS]).numpy()


def save_tensors(folder, tensors):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


def write(folder, kind, settings, encode, *, floats="lm_head", file="config.json", **options):
    """`encode(name, linear)` gives a module's tensors and sets its weight to what they mean."""
    model = float_model(folder, kind, **options)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    torch.manual_seed(0)
    for name, linear in projections(model).items():
        if not re.search(floats, name):
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{field}": tensor for field, tensor in encode(name, linear).items()}
    save_tensors(folder, tensors)
    if file == "config.json":
        edit_json(folder / file, quantization_config=settings)
    else:
        (folder / file).write_text(json.dumps(settings))
    return model


def spread(*shape):
    """Factors that differ enough for a wrong one to show."""
    return 0.5 + torch.rand(shape)


def round_inputs_to_fp8(linear, group=None, fixed_scale=None):
    def hook(_, arguments):
        x = arguments[0].unflatten(-1, (-1, group or linear.in_features))
        scale = fixed_scale or x.abs().amax(-1, True) / 448
        return ((x / scale).clamp(-448, 448).to(FP8).float() * scale).flatten(-2)

    linear.register_forward_pre_hook(hook)


def fp8(block=None, static=False):
    def encode(name, linear):
        outputs, inputs = linear.weight.shape
        codes = (100 * torch.randn(outputs, inputs)).clamp(-448, 448).to(FP8)
        if block:
            scales = 8e-4 * spread(-(-outputs // block), -(-inputs // block))
            tensors = {"weight_scale_inv": scales}
            scales = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:outputs, :inputs]
        else:
            tensors = {"weight_scale": (scales := 8e-4 * spread())}
        linear.weight.data = codes.float() * scales
        if static:
            # Of the parts that are fused, the largest scale counts.
            tensors["input_scale"] = torch.tensor(
                0.01 if re.search(r"[qv]_proj|gate_proj|experts\.[013]", name) else 0.04
            )
        if not block or inputs % block == 0:
            round_inputs_to_fp8(linear, block, 0.04 if static else None)
        return {"weight": codes, **tensors}

    return encode


def nvfp4(name, linear):
    outputs, inputs = linear.weight.shape
    codes, scales, factor = (
        torch.randint(16, (outputs, inputs)),
        (200 * spread(outputs, inputs // 16)).to(FP8),
        spread(),
    )
    linear.weight.data = E2M1[codes] * scales.float().repeat_interleave(16, 1) * (factor / 8000)
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).byte()
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": factor / 8000, "input_scale": spread()}


def bit_stream(codes, bits):
    """Each row as int32 words, with the first code lowest."""
    digits = (codes.numpy()[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(codes), -1)
    return torch.from_numpy(np.ascontiguousarray(np.packbits(digits, axis=1, bitorder="little")).view(np.int32))


def _integers(linear, bits, groups, lowest_zero=0):
    """Codes `[inputs, outputs]`, and zero points and scales `[groups, outputs]`."""
    outputs, inputs = linear.weight.shape
    codes = torch.randint(2**bits, (inputs, outputs))
    zeros = torch.randint(2**bits, (int(groups.max()) + 1, outputs)) + lowest_zero
    scales = (0.15 / 2**bits * spread(*zeros.shape)).half()
    linear.weight.data = ((codes - zeros[groups]) * scales[groups].float()).T.contiguous()
    return codes, zeros, scales


def awq(group):
    def interleaved(codes):
        return bit_stream(codes.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def encode(name, linear):
        codes, zeros, scales = _integers(linear, 4, torch.arange(linear.in_features) // group)
        return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales}

    return encode


def gptq(bits, group, *, v2=False, order_seed=None):
    """`order_seed(name)` picks a module's activation order."""

    def encode(name, linear):
        groups = torch.arange(linear.in_features) // (linear.in_features if group == -1 else group)
        if order_seed:
            groups = groups[np.random.default_rng(list(order_seed(name).encode())).permutation(len(groups))]
        codes, zeros, scales = _integers(linear, bits, groups, lowest_zero=int(not v2))
        packed = {"qweight": bit_stream(codes.T, bits).T, "qzeros": bit_stream(zeros - int(not v2), bits)}
        return packed | {"scales": scales, "g_idx": groups.int()}

    return encode


def by_input(name):
    """Calibration gives one order to all the projections of one input."""
    return re.sub(r"(q|k|v|gate|up)_proj", "", name)


def write_compressed(folder, kind, groups, *, ignore=("lm_head",), **settings):
    """Written by compressed-tensors itself. Returns the logits of its own simulation, from before it packs."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationStatus, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = float_model(folder, kind, intermediate_size=256)
    torch.manual_seed(0)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore), **settings))
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if re.match(r"(input|k|v)_.*scale", name):
                parameter.data.fill_(0.125)
        if (scheme := getattr(module, "quantization_scheme", None)) and scheme.weights:
            module.weight.data *= spread()
            (down, across), weight = torch.atleast_2d(module.weight_scale).shape, module.weight.data
            blocks = weight.view(down, len(weight) // down, across, -1)
            whole = None
            if hasattr(module, "weight_global_scale"):
                whole = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
            scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, whole)
            module.weight_scale.data.copy_(scales.view_as(module.weight_scale))
            module.weight_zero_point.data.copy_(zeros.view_as(module.weight_zero_point))
            module.quantization_status = QuantizationStatus.FROZEN
    logits = expected_logits(model)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, save_original_format=False)
    compressor.update_config(folder)
    return logits
