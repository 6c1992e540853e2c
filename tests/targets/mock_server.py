"""A local server that answers completions at once, and keeps what it is asked."""

import contextlib
import json
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

WORDS = 500


class Asked(NamedTuple):
    time_s: float
    prompt: list[int]
    output_len: int
    ignores_end: bool


def save_tokenizer(folder: Path) -> None:
    """Each word is one token, so a prompt keeps its length as text."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{id}": id for id in range(WORDS)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def events(body: dict[str, Any], asked: list[Asked]) -> list[dict[str, Any]]:
    if "sampling_params" in body:  # SGLang's own interface
        tokens, ends = (body["sampling_params"][key] for key in ("max_new_tokens", "ignore_eos"))
        asked.append(Asked(time.monotonic(), body["input_ids"], tokens, ends))
        return [
            {"text": "w1 " * count, "meta_info": {"completion_tokens": count}}
            for count in range(1, tokens + 1)
        ]
    prompt, tokens = body["prompt"], body["max_tokens"]
    ids = prompt if isinstance(prompt, list) else [int(word[1:]) for word in prompt.split()]
    asked.append(Asked(time.monotonic(), ids, tokens, body.get("ignore_eos", False)))
    usage = {"prompt_tokens": len(ids), "completion_tokens": tokens}
    return [{"choices": [{"text": "w1 "}]}] * tokens + [{"choices": [], "usage": usage}]


@contextlib.contextmanager
def mock_server(port: int = 0) -> Iterator[tuple[int, list[Asked]]]:
    """Gives its port, and the list of its requests."""
    asked: list[Asked] = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200 if self.path.startswith(("/health", "/v1/models")) else 404)
            self.end_headers()
            self.wfile.write(b'{"data": []}')

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            if self.path not in ("/generate", "/v1/completions"):
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in events(body, asked):
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port, asked
        finally:
            server.shutdown()
