"""Generate text from a Hugging Face checkpoint, on either backend."""

from .engine.request_queue import Queue
from .llm import LLM
from .sampling import Completion, SamplingParams

__all__ = ["LLM", "Completion", "Queue", "SamplingParams"]
