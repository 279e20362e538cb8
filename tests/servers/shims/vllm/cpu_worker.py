"""Stands in for vLLM's forward pass and sampler, with `transformers` and greedy decoding.

The API server, scheduler, detokenizer, parsers and metrics stay vLLM's own. A prompt that holds
`[[say:TEXT]]` gets exactly TEXT, so that a tool call or a secret does not depend on a small model.
"""

import os
import re
import time
from dataclasses import dataclass

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


@dataclass
class Request:
    unread: list[int]
    params: SamplingParams
    script: list[int] | None
    cache: Cache | None = None
    is_new: bool = True


def top(logits: torch.Tensor, ids: torch.Tensor, count: int) -> LogprobsTensors:
    logprobs = logits.log_softmax(-1)
    chosen, best = logprobs.gather(1, ids[:, None]), logprobs.topk(count)
    return LogprobsTensors(
        torch.cat([ids[:, None], best.indices], 1).int(),
        torch.cat([chosen, best.values], 1),
        (logprobs >= chosen).sum(-1).int(),
    )


class Worker(WorkerBase):
    def init_device(self) -> None:
        self.requests: dict[str, Request] = {}

    def get_kv_cache_layer_configs(self) -> dict[str, object]:
        return {}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def initialize_from_config(self, config: object) -> None:
        """Each request keeps its own cache."""

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(0, 0)

    def get_supported_tasks(self) -> tuple[str]:
        return ("generate",)

    def reset_encoder_cache(self) -> None:
        """The model has no encoder."""

    def load_model(self, **_: object) -> None:
        folder = self.model_config.model
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.model.requires_grad_(False)
        if adapter := os.environ.get("ADAPTER"):
            self.merge(adapter)

    def merge(self, adapter: str) -> None:
        """Adds one of the tests' LoRA adapters to the weights. Their alpha is twice their rank."""
        halves = {each.name: torch.tensor(each.data) for each in gguf.GGUFReader(adapter).tensors}
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self.model.config.num_hidden_layers)
        for name, weight in self.model.named_parameters():
            stem = names.get_name(name, try_suffixes=[".weight"])
            if f"{stem}.lora_a" in halves:
                weight += 2 * halves[f"{stem}.lora_b"].float() @ halves[f"{stem}.lora_a"].float()

    def execute_model(self, step: SchedulerOutput) -> ModelRunnerOutput | None:
        for finished in step.finished_req_ids:
            self.requests.pop(finished, None)
        for new in step.scheduled_new_reqs:
            say = re.search(r"\[\[say:(.*?)\]\]", self.tokenizer.decode(new.prompt_token_ids), re.S)
            script = self.tokenizer.encode(say[1]) if say else None
            unread = list(new.prefill_token_ids)
            self.requests[new.req_id] = Request(unread, new.sampling_params, script)
        if not step.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        self.prompt_logprobs: dict[str, LogprobsTensors] = {}
        self.logits = {name: self.forward(name) for name in step.num_scheduled_tokens}
        return None

    def forward(self, name: str) -> torch.Tensor:
        request = self.requests[name]
        prompt_logprobs = request.params.prompt_logprobs if request.is_new else None
        request.is_new = False
        if request.script is None or prompt_logprobs is not None:
            output = self.model(torch.tensor([request.unread]), past_key_values=request.cache)
            request.cache = output.past_key_values
            if prompt_logprobs is not None:
                later = torch.tensor(request.unread[1:])
                self.prompt_logprobs[name] = top(output.logits[0, :-1], later, prompt_logprobs)
            if request.script is None:
                return output.logits[0, -1]
        token = request.script.pop(0) if request.script else self.tokenizer.eos_token_id
        # Seeded, so that the alternatives are the same in each run.
        logits = torch.rand(self.vocab_size, generator=torch.Generator().manual_seed(token))
        logits[token] = 30
        time.sleep(0.005)
        return logits

    def sample_tokens(self, grammar: object) -> ModelRunnerOutput:
        requests = [self.requests[name] for name in self.logits]
        logits = torch.stack(list(self.logits.values()))
        tokens = logits.argmax(-1)
        for request, token in zip(requests, tokens.tolist(), strict=True):
            request.unread = [token]
        counts = [each.params.logprobs for each in requests if each.params.logprobs is not None]
        return ModelRunnerOutput(
            req_ids=list(self.logits),
            sampled_token_ids=[list(request.unread) for request in requests],
            prompt_logprobs_dict=self.prompt_logprobs,
            logprobs=top(logits, tokens, max(counts)).tolists() if counts else None,
        )
