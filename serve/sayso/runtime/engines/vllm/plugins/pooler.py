"""Runs in vLLM's worker process, and scores each finished prompt there, so that no hidden state leaves the device."""

from collections.abc import Set
from typing import Any

import torch
from vllm.model_executor.layers.pooler import Pooler
from vllm.model_executor.layers.pooler.tokwise.methods import AllPool

from sayso.runtime.checkpoint.networks import Score, scores_or_features
from sayso.runtime.engines.vllm.vllm_args import MARKS, TAIL


class ScorerPooler(Pooler):  # type: ignore[misc]
    def __init__(self, tasks: Set[str], score: Score) -> None:
        super().__init__()
        self._tasks, self._score, self._computed = tasks, score, AllPool()

    def get_supported_tasks(self) -> Set[str]:
        return self._tasks

    def forward(self, hidden_states: torch.Tensor, pooling_metadata: Any) -> list[torch.Tensor | None]:
        prompts = zip(self._computed(hidden_states, pooling_metadata), pooling_metadata.pooling_params, strict=True)
        return [None if hidden is None else self._read(hidden, params.extra_kwargs) for hidden, params in prompts]

    def _read(self, hidden: torch.Tensor, asked: dict[str, Any]) -> torch.Tensor:
        # An error here would end the engine. So a prompt whose tail came from the cache gets no scores instead.
        if len(hidden) < asked[TAIL]:
            return hidden.new_empty(0, dtype=torch.float32)
        return scores_or_features(self._score, hidden[-asked[TAIL] :], asked[MARKS])
