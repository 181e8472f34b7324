"""The contract of sampling, with the noise that makes a seed mean the same everywhere.

Token `i` wins if it has the largest `(logit[i] - max_logit) / temperature - log(e[i])` among the kept tokens, where
`e[i]` is exponential noise (the Gumbel-max trick). The noise is a function of the row's seed and step alone. In
wrapping 32-bit arithmetic, with `mix` MurmurHash3's finalizer:

    inner = mix(seed + GOLDEN)
    outer = mix(inner ^ mix(step + GOLDEN))
    bits  = mix(mix(i ^ inner) + outer)
    u     = min(((bits >> 1) + 0.5) / 2**31, 1 - 2**-24)
    e     = -log(1 - u)
"""

from .checks import FLOATS, Array, Result, Results, dtype_name, expect

GOLDEN = 0x9E3779B9
MIX_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)  # mix: h ^= h >> 16; h *= first; h ^= h >> 13; h *= second; h ^= h >> 16
MIN_TEMPERATURE = 1e-6
# Tokens are counted in float32, which is exact this far.
MAX_VOCABULARY = 2**24


def significant_bits(logits: Array) -> int:
    """How many leading bits, rounded up to even, can be set in a logit that was widened to float32."""
    return {"bfloat16": 16, "float16": 20, "float32": 32}[dtype_name(logits)]


def sample(logits: Array, temperature: Array, top_k: Array, top_p: Array, seeds: Array, steps: Array) -> Results:
    """Draw one token from each row of logits. Nothing is overwritten.

    Tokens rank by logit, the lower index first among equals. A token is kept if fewer than `top_k` rank ahead of it,
    and if those ahead hold less than `top_p` of the probability that the temperature and `top_k` leave. The first
    token is always kept. NaN counts as -inf, +inf as the largest float32, and a row of only -inf gives token 0,
    with a logprob of -inf.

    Args:
        logits: float `[rows, vocabulary]`, with at most 2**24 columns.
        temperature: float32 `[rows]`. Below 1e-6, the row takes its first-ranked token.
        top_k: int32 `[rows]`. 0 or less keeps all.
        top_p: float32 `[rows]`. 1 or more keeps all.
        seeds: int32 `[rows]`.
        steps: int32 `[rows]`, the number of the draw. A seed and a step fix the noise, whatever shares the batch.

    Returns:
        `(tokens, logprobs)`, int32 and float32 `[rows]`. A logprob is the float32 log-softmax of the logits as given,
        before the temperature and the filters.
    """
    rows, vocabulary = expect("logits", logits, ("rows", "vocabulary"), FLOATS)
    if not 1 <= vocabulary <= MAX_VOCABULARY:
        raise ValueError(f"logits must have 1 to {MAX_VOCABULARY} columns, got {vocabulary}")
    expect("temperature", temperature, (rows,), ("float32",))
    expect("top_k", top_k, (rows,), ("int32",))
    expect("top_p", top_p, (rows,), ("float32",))
    expect("seeds", seeds, (rows,), ("int32",))
    expect("steps", steps, (rows,), ("int32",))
    return Result((rows,), "int32"), Result((rows,), "float32")


OPS = (sample,)
