"""Streaming text, and chat templates."""

from datetime import datetime

import pytest
import tokenizers
from tiny_models import EOS, edit_json, save_tokenizer
from tokenizers import decoders

from gemel.models.files.folder import Folder
from gemel.models.text.chat import ChatFormat
from gemel.models.text.tokenizer import TextStream, Tokenizer

MESSAGES = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.fixture
def folder(tmp_path):
    return Folder(save_tokenizer(tmp_path))


def stream(tokenizer, token_ids, prompt=(0,), stop=()):
    text, pieces = TextStream(tokenizer, prompt, stop), []
    for count, token in enumerate(token_ids, 1):
        pieces.append(text.extend([token], last=count == len(token_ids)))
        if text.stopped_by:
            break
    assert text.text == "".join(pieces)
    return pieces


@pytest.mark.parametrize(
    ("text", "stop", "pieces"),
    [
        ("a🦜b", [], ["a", "", "", "", "🦜", "b"]),
        ("a<b<e>c", ["<e>"], ["a", "", "<b", "", "", ""]),
        ("a<e", ["<e>"], ["a", "", "<e"]),
        ("aaab", ["aab"], ["", "", "a", ""]),
        ("xabc", ["bc", "abc"], ["x", "", "", ""]),
        ("aéb", ["é"], ["a", "", ""]),
    ],
)
def test_only_settled_text_is_streamed(folder, text, stop, pieces):
    tokenizer = Tokenizer(folder)
    assert stream(tokenizer, tokenizer.encode(text, add_special_tokens=False), stop=stop) == pieces


def test_an_unfinished_character_is_flushed_and_special_tokens_are_not_shown(folder):
    tokenizer = Tokenizer(folder)
    token_ids = tokenizer.encode("a🦜", add_special_tokens=False)
    assert stream(tokenizer, [EOS, *token_ids[:3]], prompt=token_ids[:2]) == ["", "a", "", "\ufffd"]


def test_sentencepiece_words_keep_their_spaces(tmp_path):
    source = tokenizers.Tokenizer(tokenizers.models.BPE({"▁a": 0, "▁b": 1, "<0xC3>": 2, "<0xA9>": 3}, []))
    source.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    source.decoder = decoders.Sequence(steps)
    source.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(Folder(tmp_path))
    assert stream(tokenizer, [1, 4, 0, 2, 3, 1], prompt=[0, 4]) == [" b", "", " a", "", "é", " b"]
    assert stream(tokenizer, [2, 3], prompt=[0, 2, 3]) == ["", "é"]


def test_a_saved_truncation_does_not_cut_prompts(folder):
    source = tokenizers.Tokenizer.from_file(str(folder.file("tokenizer.json")))
    source.enable_truncation(2)
    source.save(str(folder.file("tokenizer.json")))
    assert len(Tokenizer(folder).encode("abcdef", add_special_tokens=False)) == 6


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ bos_token }}{{ eos_token }}{{ extra }}", "<s></s>1"),
        ("  {% if true %}\nx\n  {% endif %}\n", "x\n"),
        ("{% for m in messages %}{{ m.content }}{% break %}{% endfor %}", "a"),
        ("{% generation %}{{ messages[1].content }}{% endgeneration %}", "b"),
        ("{% if controls %}x{% endif %}{{ tools is none }} {{ documents is none }}", "True True"),
        ("{{ {'z': '<é&>', 'a': 1} | tojson }}", '{"z": "<é&>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{{ strftime_now('%Y') }}", "2001"),
    ],
)
def test_templates_render_as_their_authors_expect(folder, monkeypatch, template, expected):
    monkeypatch.setattr("gemel.models.text.chat.datetime", type("Clock", (), {"now": lambda: datetime(2001, 2, 3)}))
    assert ChatFormat(folder).render(MESSAGES, template, {"extra": 1}) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("\n{% if %}", "not valid at line 2"),
        ("\n", "is empty"),
    ],
)
def test_a_failing_template_is_one_error(folder, template, message):
    with pytest.raises(ValueError, match=message):
        ChatFormat(folder).render(MESSAGES, template, {})


def test_named_templates_and_the_jinja_file_that_wins_over_them(folder):
    named = [{"name": "tool_use", "template": "{{ tools[0] }}"}, {"name": "default", "template": "plain"}]
    edit_json(folder.file("tokenizer_config.json"), chat_template=named)
    assert ChatFormat(folder).render(MESSAGES, None, {}) == "plain"
    assert ChatFormat(folder).render(MESSAGES, None, {"tools": ["saw"]}) == "saw"
    (folder.path / "chat_template.jinja").write_text("file")
    assert ChatFormat(folder).render(MESSAGES, None, {}) == "file"
