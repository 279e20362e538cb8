"""A Triton model that says its input back, with the token ids that a real tokenizer gives.

It streams if its configuration is decoupled, and then cumulatively if its name says so.
"""

# Triton adds its types to the module only after it has loaded this file.
from __future__ import annotations

import json
import os
import threading
import time

import numpy
import triton_python_backend_utils as triton
from tokenizers import Tokenizer


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        self.streams = triton.using_decoupled_model_transaction_policy(config)
        self.is_cumulative = "cumulative" in arguments["model_name"]
        self.tokenizer = Tokenizer.from_file(os.environ["TOKENIZER"])
        self.family = triton.MetricFamily(
            name="generated_tokens", description="Tokens sent", kind=triton.MetricFamily.COUNTER
        )
        self.generated = self.family.Metric(labels={"model": arguments["model_name"]})
        # Triton 2.51 crashes if two threads call its back end at once.
        self.lock = threading.Lock()

    def execute(self, requests: list[triton.InferenceRequest]) -> list[object] | None:
        if not self.streams:
            return [self.response(self.read(request)) for request in requests]
        for request in requests:
            arguments = (request.get_response_sender(), self.read(request))
            threading.Thread(target=self.stream, args=arguments).start()
        return None

    def read(self, request: triton.InferenceRequest) -> list[int]:
        text = triton.get_input_tensor_by_name(request, "text_input").as_numpy()[0].decode()
        return list(self.tokenizer.encode(text).ids)

    def stream(self, sender: triton.InferenceResponseSender, ids: list[int]) -> None:
        for index in range(len(ids)):
            with self.lock:
                if sender.is_cancelled():
                    break
                sender.send(self.response(ids[0 if self.is_cumulative else index : index + 1]))
                self.generated.increment(1)
            time.sleep(0.01)
        with self.lock:
            sender.send(flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def response(self, ids: list[int]) -> triton.InferenceResponse:
        text = self.tokenizer.decode(ids).encode()
        tensors = [
            triton.Tensor("text_output", numpy.array([text], dtype=object)),
            triton.Tensor("output_ids", numpy.array(ids, dtype=numpy.int32)),
            triton.Tensor("candidates", numpy.array(ids, dtype=numpy.int64)),
        ]
        return triton.InferenceResponse(tensors)
