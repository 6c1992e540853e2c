"""A tokenizer and data sets for models that have none."""

import json

import tokenizers
import transformers

WORDS = ["<end>", *"abcdefghijklmnop"]


def save_tokenizer(folder):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(folder)


def text_of(tokens, first=0):
    """The letters in turn, which a model soon learns."""
    return " ".join(WORDS[1 + (first + index) % (len(WORDS) - 1)] for index in range(tokens))


def save_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
