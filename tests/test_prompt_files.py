"""`gemel generate --input --output`: the two formats, bad lines, and resuming."""

import fcntl
import json

import pytest
from hostile import ESCAPES
from test_cli import command
from test_sandbox import FOR_EVER
from tiny_models import greedy, reference_llm, save_model, save_tokenizer

from gemel.models import SamplingParams, cli
from gemel.models.cli.results_file import ResultsFile
from gemel.models.text import sandbox
from gemel.models.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(save_model(tmp_path_factory.mktemp("model")))


@pytest.fixture
def output(tmp_path):
    return tmp_path / "results.jsonl"


@pytest.fixture
def run(monkeypatch, capsys, folder, output):
    gemel = command(monkeypatch, capsys)

    def run(content, *options, name="prompts.jsonl"):
        source = output.with_name(name)
        source.write_bytes(content if isinstance(content, bytes) else content.encode())
        status, out, err = gemel("generate", folder, "--input", source, "--output", output, "--max-tokens", 3, *options)
        assert not out
        return status, err

    return run


def results(output, key="token_ids"):
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert len({row["line"] for row in rows}) == len(rows)
    return {row["line"]: row[key] for row in rows}


def jsonl(*entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


def test_each_kind_of_line_gives_what_the_library_does(run, folder, output):
    llm, turns = reference_llm(folder), [{"role": "system", "content": "b"}, {"role": "user", "content": "c"}]
    sampled = {"temperature": 2, "seed": 1, "max_tokens": 5}
    wanted = [
        *llm.chat([[{"role": "user", "content": "a"}], turns], greedy(3)),
        *llm.generate([[5, 6, 7]], SamplingParams(**sampled)),
    ]
    status, err = run(jsonl("a", {"messages": turns, "id": "é", "seed": None}, {"prompt": [5, 6, 7], **sampled}))
    assert status == 0 and "3/3" in err
    for key in ("token_ids", "text", "finish_reason"):
        assert results(output, key) == {line: getattr(done, key) for line, done in enumerate(wanted, 1)}
    assert results(output, "logprobs")[3] == pytest.approx(wanted[2].logprobs, abs=1e-5)
    assert results(output, "metadata") == {1: {}, 2: {"id": "é"}, 3: {}}


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_plain_text_stays_text(run, folder, output, encoding, ending):
    prompts = ['{"prompt": 1}', " é\u2028\x0cb "]
    assert run(ending.join([prompts[0], "", prompts[1]]).encode(encoding), "--raw", name="prompts.txt")[0] == 0
    first, second = reference_llm(folder).generate(prompts, greedy(3))
    assert results(output) == {1: first.token_ids, 3: second.token_ids}


def test_files_that_were_joined_lose_their_byte_order_marks(run, output):
    assert run(2 * '"模型"\r\n\r\n'.encode("utf-8-sig"))[0] == 0
    assert results(output, "prompt_token_ids")[1] == results(output, "prompt_token_ids")[3]


def test_a_result_holds_the_exact_text(run, output, monkeypatch):
    monkeypatch.setattr(Tokenizer, "decode", lambda self, ids: ESCAPES * len(ids))
    run('"a"', "--max-tokens", 1)
    assert results(output, "text") == {1: ESCAPES}


def test_a_template_that_hangs_ends_the_run_at_its_first_line(run, output, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)
    monkeypatch.setattr("gemel.models.text.chat._named_templates", lambda _: {"default": FOR_EVER})
    status, err = run(jsonl(*"abc"))
    assert status == 1 and "error: line 1: the chat template did not finish" in err and not output.exists()


BAD_LINES = {
    '{"prompt": "a"': "it is not one JSON value",
    "7": "it must be a JSON object or string, got int",
    '{"text": "a"}': 'it must have either "prompt" or "messages"',
    '""': "prompt is empty",
    '{"prompt": 7}': "prompt must be a list of token ids",
    '{"prompt": [-1]}': "prompt must hold token ids from 0",
    '{"messages": [{"content": "a"}]}': "messages must be one or more dicts",
    '{"prompt": "a", "top_p": 7}': "top_p must be a number from 0 to 1",
    '{"prompt": "a", "id": NaN}': "it holds NaN",
    '{"prompt": "a", "id": ' + "[" * 500 + "]" * 500 + "}": "it is nested too deeply",
    json.dumps({"messages": [{"role": "\x1b[2J"}]}): r"the content of a \x1b[2J message",
    '"\\ud800"': "a prompt is not valid Unicode",
    json.dumps("a" * 200): "prompt has 2",
}


def test_bad_lines_are_reported_while_the_others_run_and_may_be_corrected(run, output):
    status, err = run("\n".join(['"a"', *BAD_LINES, '"b"']))
    assert status == 1 and f"error: {len(BAD_LINES)} of {len(BAD_LINES) + 2} lines were bad" in err
    for number, message in enumerate(BAD_LINES.values(), 2):
        assert f"line {number}: {message}" in err
    assert results(output).keys() == {1, len(BAD_LINES) + 2}
    assert run(jsonl("a", *"c" * len(BAD_LINES), "b"))[0] == 0
    assert len(results(output)) == len(BAD_LINES) + 2


def test_an_interrupted_run_keeps_its_results_and_resumes(run, output, monkeypatch):
    content, add = jsonl(*"abcd"), ResultsFile.add
    run(content)
    whole = results(output)
    output.unlink()

    def add_two(self, *result):
        add(self, *result)
        assert len(results(output)) == len(self.finished)
        if len(self.finished) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ResultsFile, "add", add_two)
        assert run(content)[0] != 0
    kept = output.read_bytes()
    status, err = run(content, "--max-num-seqs", 1)
    assert status == 0 and "2 of 4 lines have a result already" in err
    assert output.read_bytes().startswith(kept) and results(output) == whole
    monkeypatch.setattr(cli.commands, "LLM", lambda *_, **__: pytest.fail("the model was loaded for nothing"))
    assert run(content)[0] == 0


def test_tools_and_template_variables_reach_the_template(run, folder, output):
    save_tokenizer(folder, "{{ tools[0].name }}{{ mood }}")
    try:
        options, turns = (
            {"tools": [{"name": "a"}], "chat_template_kwargs": {"mood": "b"}},
            [{"role": "u", "content": ""}],
        )
        run(jsonl({"messages": turns, **options})[:-2] + ', "size": 1e999}')
        llm = reference_llm(folder)
    finally:
        save_tokenizer(folder)
    with llm.queue() as queue:
        queue.add(turns, greedy(1), **options)
        [(_, done)] = queue
    assert llm.tokenizer.decode(done.prompt_token_ids) == "ab"
    assert results(output, "prompt_token_ids") == {1: done.prompt_token_ids}
    assert results(output, "metadata") == {1: {"size": None}}


def test_each_sample_has_a_result_of_its_own_and_only_the_missing_are_run_again(run, folder, output):
    sampling = {"n": 3, "seed": 1, "temperature": 2, "logprobs": 2, "prompt_logprobs": 0}
    content = jsonl({"prompt": [5, 6], **sampling})
    run(content)
    first, _, last = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(first + last)
    assert run(content)[0] == 0
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert [(row["sample"], row["n"]) for row in rows] == [(0, 3), (2, 3), (1, 3)]
    wanted = reference_llm(folder).generate([5, 6], SamplingParams(max_tokens=3, **sampling))
    for row in rows:
        done = wanted[row["sample"]]
        assert row["token_ids"] == done.token_ids
        assert row["prompt_logprobs"] == [None, pytest.approx(done.prompt_logprobs[1], abs=1e-5)]
        assert [list(map(int, top)) for top in row["top_logprobs"]] == list(map(list, done.top_logprobs))


@pytest.mark.parametrize("kept", [3, 40, -1])
def test_a_result_that_was_cut_short_is_replaced_or_ended(run, output, kept):
    run(jsonl(*"abc"))
    whole, (first, second, _) = results(output), output.read_bytes().splitlines(keepends=True)
    output.write_bytes(first + second[:kept])
    assert run(jsonl(*"abc"))[0] == 0
    assert results(output) == whole


def test_an_output_of_anything_else_is_left_alone(run, output):
    def expect_refusal(message, content='"a"', *options):
        before = output.read_bytes()
        status, err = run(content, *options)
        assert status == 1 and message in err and output.read_bytes() == before

    run('"a"')
    expect_refusal("it answers line 1 of another input", '"b"')
    expect_refusal("with another model or options", '"a"', "--seed", 1)
    with output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        expect_refusal("another run is writing it")
    row = output.read_text()
    output.write_text(row.strip(), encoding="utf-16")
    expect_refusal("its line 1 is not a result in UTF-8")
    output.write_text(2 * row, newline="\r")
    expect_refusal("its line 1 is not a result")
    output.write_text(row.replace('"version": 1', '"version": 2'))
    expect_refusal("must have format version 1, got 2")
    for foreign in ("my notes", '{"line": 1}\n', "null\n", "[" * 10**5):
        output.write_text(foreign)
        expect_refusal("its line 1 is not a result")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('[\n"a"\n]', [], "starts a JSON array"),
        (" \n", [], "holds no prompts"),
        (b'"caf\xe9"\n', [], "is not UTF-8 text"),
        ('"a"', ["a"], "give either one or more PROMPTs, or both --input and --output"),
        ('"a"', ["--quantization", "int3"], "quantization must be one of"),
    ],
)
def test_a_run_that_cannot_start_writes_nothing(run, output, content, options, message):
    status, err = run(content, *options)
    assert status == 1 and message in err and not output.exists()


def test_the_input_is_never_the_output(run, output):
    status, err = run('"a"', name=output.name)
    assert status == 1 and "would overwrite --input" in err and output.read_text() == '"a"'
