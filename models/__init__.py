"""Generate text from a Hugging Face checkpoint, on either backend."""

from .llm import LLM
from .request_queue import Queue
from .sampling import Completion, SamplingParams

__all__ = ["LLM", "Completion", "Queue", "SamplingParams"]
