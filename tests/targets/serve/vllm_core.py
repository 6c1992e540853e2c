"""Runs vLLM's own engine core, with its scheduler and its cache, over an executor that computes
nothing. Each batch takes until the time that it is given."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple
from unittest import mock

from vllm_worker import build_stage, engine_config, stand_in_for_gpu

TOKEN = 1000


def prepare(capability: tuple[int, int]) -> None:
    """Makes the slow imports, once for all tests."""
    stand_in_for_gpu(capability)
    import transformers.models.llama.modeling_llama  # noqa: F401
    import vllm.model_executor.models.transformers
    import vllm.v1.engine.core  # noqa: F401


class Batch(NamedTuple):
    decoding: list[int]
    chunks: list[tuple[int, int, int]]  # a request, its cached tokens and its new ones
    preempted: list[int]


class Later(Future[Any]):
    """Its result is worked out when the engine waits for it."""

    def __init__(self, outcome: Callable[[], Any]) -> None:
        super().__init__()
        self.outcome = outcome

    def result(self, timeout: float | None = None) -> Any:
        return self.outcome()


class Engine:
    def __init__(
        self, words: list[str], environment: dict[str, str], folder: str, cache_bytes: int
    ) -> None:
        from vllm.v1.engine.core import EngineCore

        os.environ.update(environment)
        self.config = engine_config(words, folder)
        stages = range(self.config.parallel_config.pipeline_parallel_size)
        _, layers, layouts = zip(*(build_stage(each, self.config) for each in stages), strict=True)
        executor = mock.MagicMock()
        executor.get_kv_cache_layer_configs.return_value = list(layers)
        executor.get_supported_kv_cache_layouts.return_value = list(layouts)
        executor.determine_available_memory.return_value = [cache_bytes] * len(layers)
        # The cache's memory is given here, so there is nothing to measure after a warm-up.
        self.config.cache_config.enable_extensible_kv_cache = False
        executor.execute_model, executor.sample_tokens = self.execute, self.sample
        self.core = EngineCore(self.config, lambda _: executor, collect_stats=False)
        self.scheduler = self.core.scheduler
        self.now_s, self.ends_s = 0.0, []
        self.batches: list[Batch] = []
        self.preempted: list[int] = []
        self.generating: set[str] = set()
        self.sampling: dict[str, bool] = {}

    def execute(self, output: Any, **_: Any) -> Later:
        from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

        requests = self.scheduler.requests
        for name in output.preempted_req_ids or ():
            self.generating.discard(name)
            # One whose last token is on its way finishes all the same.
            if requests[name].num_output_tokens + self.sampling.get(name, 0) < (
                requests[name].max_tokens
            ):
                self.preempted.append(int(name))
        if output.total_num_scheduled_tokens == 0:
            return Later(lambda: EMPTY_MODEL_RUNNER_OUTPUT)
        batch = Batch([], [], sorted(self.preempted))
        self.preempted, self.sampling = [], {}
        for name, tokens in output.num_scheduled_tokens.items():
            if name in self.generating:
                batch.decoding.append(int(name))
            else:
                batch.chunks.append(
                    (int(name), requests[name].num_computed_tokens - tokens, tokens)
                )
            self.sampling[name] = not requests[name].is_prefill_chunk
        self.generating |= {name for name, samples in self.sampling.items() if samples}
        self.batches.append(batch)
        return Later(lambda: None)

    def sample(self, *_: Any, **__: Any) -> Later:
        from vllm.v1.outputs import ModelRunnerOutput

        index, sampling = len(self.batches) - 1, self.sampling

        def outcome() -> Any:
            self.now_s = self.ends_s[index] if index < len(self.ends_s) else float("inf")
            tokens = [[TOKEN] if samples else [] for samples in sampling.values()]
            sampling.update(dict.fromkeys(sampling, False))
            return ModelRunnerOutput(req_ids=list(sampling), sampled_token_ids=tokens)

        return Later(outcome)

    def add(self, number: int, input_len: int, output_len: int) -> None:
        from vllm import SamplingParams
        from vllm.v1.request import Request

        settings = SamplingParams(max_tokens=output_len, ignore_eos=True)
        self.scheduler.add_request(Request(str(number), [TOKEN] * input_len, settings, None))

    def serve(self, requests: list[dict[str, Any]], ends_s: list[float]) -> None:
        self.ends_s = ends_s
        coming = sorted(enumerate(requests), key=lambda each: -each[1]["reached_s"])
        while coming or self.scheduler.has_requests() or self.core.batch_queue:
            if coming and not self.scheduler.has_requests() and not self.core.batch_queue:
                self.now_s = max(self.now_s, coming[-1][1]["reached_s"])
            while coming and coming[-1][1]["reached_s"] <= self.now_s:
                number, request = coming.pop()
                self.add(number, request["input_len"], request["output_len"])
            self.core.step_fn()


def run(
    words: list[str],
    environment: dict[str, str],
    folder: str,
    cache_bytes: int,
    requests: list[dict[str, Any]],
    ends_s: list[float],
) -> dict[str, Any]:
    engine = Engine(words, environment, folder, cache_bytes)
    blocks = engine.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
    engine.serve(requests, ends_s)
    return {
        "scheduler": type(engine.scheduler).__name__,
        "blocks": blocks,
        "batches": engine.batches,
    }
