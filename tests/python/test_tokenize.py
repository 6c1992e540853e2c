import json
import pydoc_data.topics

import pytest
from transformers import AutoTokenizer

import tp_plan

CHAT = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}{{ eos_token }}{% endfor %}"
CHAT += "{% if add_generation_prompt %}<assistant>\n{% endif %}"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("openai-community/gpt2", chat_template=CHAT)


def rows(texts, tokenizer, folder):
    path = tp_plan.tokenize(texts, tokenizer, folder / "ids.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


def learnt(row, tokenizer):
    return tokenizer.decode([label for label in row.get("labels", row["input_ids"]) if label >= 0])


def test_only_completions_and_answers_are_learnt(tokenizer, tmp_path):
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "Bye"), ("assistant", "So long")]
    examples = [
        "Plain",
        {"text": "Grüße"},
        {"prompt": "Two and two make", "completion": " four"},
        {"messages": [{"role": role, "content": text} for role, text in turns]},
    ]
    source = tmp_path / "examples.jsonl"
    text = "\r\n\r\n".join(json.dumps(each, ensure_ascii=False) for each in examples)
    source.write_text(text, encoding="utf-8-sig")
    made = rows(examples, tokenizer, tmp_path)
    assert rows(source, tokenizer, tmp_path) == made
    texts = [learnt(row, tokenizer).replace(tokenizer.eos_token, "|") for row in made]
    assert texts == ["Plain|", "Grüße|", " four|", "Hello|So long|"]


def test_a_long_text_has_the_tokens_that_it_has_whole(tokenizer, tmp_path):
    text = "\n\n".join(pydoc_data.topics.topics.values())[:100_000]
    (tmp_path / "book.txt").write_text(text, encoding="utf-8")
    made = rows(tmp_path / "book.txt", "openai-community/gpt2", tmp_path)
    assert len(made) > 3
    whole = [*tokenizer(text, verbose=False)["input_ids"], tokenizer.eos_token_id]
    assert [token for row in made for token in row["input_ids"]] == whole


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'"fine"\n{"body": "a"}', "line 2: is no example"),
        (b'"fine"\n{"text": ', "line 2: Expecting"),
        ('"fine"'.encode("utf-16"), "UTF-8"),
        (b'{"messages": [{"role": "user", "content": "Hi"}]}', "no answer"),
        (b"", "empty"),
    ],
)
def test_bad_input_leaves_the_old_file(tokenizer, tmp_path, content, cause):
    (tmp_path / "in.jsonl").write_bytes(content)
    (tmp_path / "ids.jsonl").write_text("old")
    with pytest.raises(tp_plan.InputError, match=cause):
        rows(tmp_path / "in.jsonl", tokenizer, tmp_path)
    assert (tmp_path / "ids.jsonl").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2
