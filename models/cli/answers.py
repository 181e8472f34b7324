"""The two ways in which `gemel generate` runs: prompts in turn, or the lines of a file together."""

import time
from collections.abc import Callable

from rich.text import Text

from ..llm import LLM
from ..messages import first_line
from ..sampling import Completion, SamplingParams
from .prompt_file import Line
from .results_file import ResultsFile
from .screen import show_progress

type Load = Callable[[], tuple[LLM, SamplingParams]]


def answer_prompts(load: Load, prompts: list[str], *, raw: bool) -> None:
    """Stream each answer to standard output."""
    with show_progress() as screen:
        llm, params = load()
        completions = []
        start = time.perf_counter()
        for index, prompt in enumerate(prompts):
            if index:
                screen.write("\n")
            if raw or not llm.chat_format.templates:
                completions += llm.generate(prompt, params, on_text=screen.on_text)
            else:
                completions += llm.chat([{"role": "user", "content": prompt}], params, on_text=screen.on_text)
            screen.write("\n")
    screen.console.print(_summary(llm, completions, start))


def answer_lines(load: Load, lines: list[Line], results: ResultsFile, *, raw: bool) -> None:
    """Add the results that are missing. If there are none, the model is not loaded."""
    waiting = [line for line in lines if line.number not in results.finished]
    with show_progress() as screen:
        if results.finished:
            screen.console.print(f"{len(results.finished)} of {len(lines)} lines have a result already")
        if not waiting:
            return
        llm, params = load()
        origins, completions, bad = [], [], 0
        with llm.queue() as queue:
            for line in waiting:
                try:
                    requests, metadata = line.requests(llm, params, raw=raw)
                except (ValueError, TypeError) as error:
                    screen.console.print(Text(f"line {line.number}: {first_line(error)}"))
                    bad += 1
                    continue
                except TimeoutError as error:  # Every other line might take as long.
                    raise TimeoutError(f"line {line.number}: {error}") from None
                missing = [sample for sample in range(len(requests)) if sample not in results.samples[line.number]]
                queue._add([requests[sample] for sample in missing])
                origins += [(line.number, sample, len(requests), metadata) for sample in missing]
            start = time.perf_counter()
            with screen.progress_bar(len(origins)) as advance:
                for index, completion in queue:
                    number, sample, n, metadata = origins[index]
                    results.add(number, sample, n, completion, metadata)
                    completions.append(completion)
                    advance()
    screen.console.print(_summary(llm, completions, start))
    if bad:
        raise ValueError(f"{bad} of {len(lines)} lines were bad. Correct them, and run again to add their results")


def _summary(llm: LLM, completions: list[Completion], start: float) -> Text:
    seconds = time.perf_counter() - start - llm.engine.compile_seconds
    tokens = sum(len(completion.token_ids) for completion in completions)
    cut = " (cut off at the length limit)" if any(done.finish_reason == "length" for done in completions) else ""
    where = f"{llm.device.name} ({llm.backend}, {llm.dtype}, target {llm.device.target})"
    return Text(f"{tokens} tokens{cut}, {tokens / seconds:.1f} tokens/s on {where}", "dim")
