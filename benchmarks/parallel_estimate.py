"""A paper estimate of DeepSeek-V3's decode step on several cards, from one measured layer. It needs no GPU.

`python -m benchmarks.report` writes its table into `docs/parallel.md`, which states the assumptions.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gemel.interop.contracts.collectives import sums_in_one_exchange
from gemel.models.architectures import deepseek_v3
from gemel.models.files.entries import Entries
from gemel.models.layers.cache_types import CacheType
from gemel.models.loading.parallel import shard_config
from gemel.models.loading.params import weight_bytes
from gemel.models.quantization import fp8
from gemel.models.weights import NUMPY_DTYPES

RESULTS = Path(__file__).parent / "results" / "nvidia-h200.json"
CONTEXT, BATCHES = 1024, (1, 64)
SIZES = {"vocab_size": 129280, "hidden_size": 7168, "num_attention_heads": 128, "num_hidden_layers": 61}
CONFIG = deepseek_v3.configure(Entries(deepseek_v3.DEFAULTS | SIZES, model_type="deepseek_v3"))
BLOCK_FP8 = fp8.read(Entries(weight_block_size=[128, 128]))


class Cluster(NamedTuple):
    """Some cards, and what is assumed of an exchange among them: its latency, and the bytes that a card takes in."""

    cards: int
    by_experts: bool
    latency_us: float
    bytes_per_us: float

    def exchange_us(self, size: int) -> float:
        """Of one that leaves `size` bytes on each card."""
        return self.latency_us + size * (1 - 1 / self.cards) / self.bytes_per_us


CLUSTERS = [Cluster(8, False, 10, 300e3), Cluster(8, True, 10, 300e3), Cluster(32, True, 30, 40e3)]


def layer_line() -> tuple[float, float]:
    """A layer's microseconds for each byte that it reads, and its fixed ones, by the Triton kernels' two rows."""
    rows = [
        row for row in json.loads(RESULTS.read_text())["rows"] if row["name"].startswith("decoder layer, an eighth")
    ]
    slope, fixed = np.polyfit([row["bytes"] for row in rows], [row["us"]["triton"] for row in rows], 1)
    return slope, fixed


def share_read(cluster: Cluster, tokens: int, experts: int, top_k: int) -> float:
    """The share of its experts' bytes that the busiest card reads, if tokens pick experts evenly at random."""
    picks = np.random.default_rng(0).random((200, tokens, experts)).argsort(2) < top_k
    return picks.any(1).reshape(len(picks), cluster.cards if cluster.by_experts else 1, -1).mean(2).max(1).mean()


def rows_of(cluster: Cluster) -> list[str]:
    config = shard_config(CONFIG, BLOCK_FP8, cluster.cards, cluster.by_experts)
    mixture, hidden, (slope, fixed) = config.mixture, config.hidden_size, layer_line()
    assert mixture
    held, embedding = weight_bytes(config, BLOCK_FP8, 2), 2 * config.vocabulary * hidden / cluster.cards
    routed = (config.layers - len(mixture.dense_layers)) * mixture.experts * 3 * mixture.size * hidden / cluster.cards
    rows = []
    for tokens in BATCHES:
        unread = embedding + routed * (1 - share_read(cluster, tokens, mixture.experts, mixture.top_k))
        read = held - unread + tokens * CONTEXT * CacheType("bfloat16").token_bytes(config)
        kernels = config.layers * fixed + slope * read

        x = np.empty((tokens, hidden), NUMPY_DTYPES["bfloat16"])
        if sums_in_one_exchange(x, cluster.cards):
            each_sum = cluster.exchange_us(cluster.cards * x.nbytes)
        else:
            each_sum = 2 * cluster.exchange_us(x.nbytes)
        exchanges = (2 * config.layers + 1) * each_sum + cluster.exchange_us(2 * tokens * config.vocabulary)

        step = kernels + exchanges
        cells = [cluster.cards, "Whole" if cluster.by_experts else "Sliced", f"{held / 2**30:.0f}", tokens]
        cells += [f"{us / 1000:.1f}" for us in (kernels, exchanges, step)] + [
            f"{float(f'{1e6 * tokens / step:.2g}'):,.0f}"
        ]
        rows.append("| " + " | ".join(map(str, cells)) + " |")
    return rows


def table() -> str:
    header = (
        "| Cards | Experts | Weights a card, GiB | Batch | Kernels, ms | Exchanges, ms | Step, ms | Tokens a second |"
    )
    return "\n".join([header, "|---:|---|" + 6 * "---:|", *(row for cluster in CLUSTERS for row in rows_of(cluster))])


def refreshed(page: str) -> str:
    """The page with the present estimate in place of its table."""
    text, tables = re.subn(r"^\| Cards \|.*(\n\|.*)*", table(), page, flags=re.MULTILINE)
    if tables != 1:
        raise ValueError(f"page must have one table whose first column is Cards, got {tables}")
    return text
