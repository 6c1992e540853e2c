"""Text as the token ids that `run` trains on."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from tp_plan._core import InputError
from tp_plan._files import replacing

Example: TypeAlias = str | Mapping[str, Any]
Row: TypeAlias = dict[str, list[int]]

_NO_LABEL = -100
_PIECE_CHARACTERS = 1 << 14


def tokenize(
    texts: str | os.PathLike[str] | Iterable[Example],
    tokenizer: Any,
    output: str | os.PathLike[str],
) -> Path:
    """Writes JSON Lines of token ids for `run(data=...)`, and returns that file's path.

    `texts` is a .jsonl file or an iterable of examples: strings, or mappings with `text`, with
    `prompt` and `completion`, or with `messages`. Only completions and the assistant's turns are
    learnt. Any other file is one long text, to be trained on with `pack=True`.

    `tokenizer` is the model's folder, its Hub id, or a tokenizer of transformers.
    """
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _load_tokenizer(os.fspath(tokenizer))
    target = Path(output)
    if isinstance(texts, str | os.PathLike):
        rows = _rows_of_file(Path(texts), tokenizer, target)
    else:
        rows = (_row(each, tokenizer, f"texts[{index}]") for index, each in enumerate(texts))
    with replacing(target) as draft:
        with draft.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
        if draft.stat().st_size == 0:
            raise InputError("texts: is empty\n  give at least one example")
    return target


def _load_tokenizer(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise ImportError("tokenize needs transformers: pip install transformers") from error
    return AutoTokenizer.from_pretrained(name)


def _rows_of_file(path: Path, tokenizer: Any, target: Path) -> Iterator[Row]:
    if not path.is_file():
        raise InputError(f"{str(path)[:80]}: is no file\n  name one, or pass a list of texts")
    if target.exists() and target.samefile(path):
        raise InputError(f"{target}: is also the input\n  name another file")
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".arrow"):
        raise InputError(f"{path}: is a table\n  pass its column of texts, or save it as .jsonl")
    try:
        with path.open(encoding="utf-8-sig") as lines:
            if path.suffix.lower() not in (".jsonl", ".json", ".ndjson"):
                yield from _rows_of_text(lines, tokenizer)
                return
            for number, line in enumerate(lines, 1):
                if line.strip():
                    place = f"{path}, line {number}"
                    yield _row(_parsed(line, place), tokenizer, place)
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not text in UTF-8\n  save it as that, unpacked") from None


def _parsed(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}: {error.msg}\n  put one JSON object on each line") from None


def _rows_of_text(lines: Iterable[str], tokenizer: Any) -> Iterator[Row]:
    """The text is cut into pieces that can be read alone. Only the first has the start token."""
    piece, is_first = "", True
    for line in lines:
        # A cut before white space would change how that is split into tokens.
        if len(piece) >= _PIECE_CHARACTERS and not line[0].isspace():
            yield {"input_ids": _ids(piece, tokenizer, is_first)}
            piece, is_first = "", False
        piece += line
    if piece:
        yield {"input_ids": _ended(_ids(piece, tokenizer, is_first), tokenizer)}


def _ids(text: str, tokenizer: Any, starts: bool = True) -> list[int]:
    return list(tokenizer(text, add_special_tokens=starts, verbose=False)["input_ids"])


def _ended(ids: list[int], tokenizer: Any) -> list[int]:
    end = tokenizer.eos_token_id
    return ids if end is None or ids[-1:] == [end] else [*ids, end]


def _row(example: object, tokenizer: Any, place: str) -> Row:
    match example:
        case str(text) | {"text": str(text)}:
            return {"input_ids": _ended(_ids(text, tokenizer), tokenizer)}
        case {"prompt": str(prompt), "completion": str(completion)}:
            # They are tokenized as one text, as that is what the model will have to write.
            ids = _ended(_ids(prompt + completion, tokenizer), tokenizer)
            given = _shared_length(_ids(prompt, tokenizer), ids)
            return {"input_ids": ids, "labels": [_NO_LABEL] * given + ids[given:]}
        case {"messages": [*messages]}:
            return _row_of_chat(messages, tokenizer, place)
    raise InputError(
        f"{place}: is no example\n  give `text`, `prompt` and `completion`, or `messages`"
    )


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _row_of_chat(messages: list[Any], tokenizer: Any, place: str) -> Row:
    if tokenizer.chat_template is None:
        raise InputError(
            f"{place}: has messages, but the tokenizer has no chat template\n"
            "  use that of an instruction-tuned model, or give `prompt` and `completion`"
        )
    if not all(isinstance(each, Mapping) and "role" in each for each in messages):
        raise InputError(f"{place}: a message has no role\n  give each `role` and `content`")

    def ids_of(count: int, asks: bool = False) -> list[int]:
        text = tokenizer.apply_chat_template(
            messages[:count], tokenize=False, add_generation_prompt=asks
        )
        return _ids(text, tokenizer, starts=False)

    answers = [turn for turn, each in enumerate(messages) if each["role"] == "assistant" and turn]
    if not answers:
        raise InputError(f"{place}: has no answer to learn\n  add a message of the assistant")
    ids = ids_of(len(messages))
    labels = [_NO_LABEL] * len(ids)
    for turn in answers:
        answered = ids_of(turn + 1)
        if ids[: len(answered)] != answered:
            raise InputError(
                f"{place}: the chat template rewrites earlier answers, so they cannot be found\n"
                "  give each answer as an example of its own, with `prompt` and `completion`"
            )
        start = _shared_length(ids_of(turn, asks=True), ids)
        labels[start : len(answered)] = answered[start:]
    return {"input_ids": ids, "labels": labels}
