"""Answers as Triton's vLLM backend does, which needs a GPU. llama-server runs the model instead."""

# Triton adds its types to the module only after it has loaded this file.
from __future__ import annotations

import json
import os
import urllib.error
import urllib.request

import numpy
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests: list[triton.InferenceRequest]) -> None:
        for request in requests:
            try:
                response = self.complete(request)
            except urllib.error.HTTPError as error:
                reason = json.load(error)["error"]["message"]
                response = triton.InferenceResponse([], error=triton.TritonError(reason))
            final = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            request.get_response_sender().send(response, flags=final)

    def complete(self, request: triton.InferenceRequest) -> triton.InferenceResponse:
        prompt, sampling = (
            triton.get_input_tensor_by_name(request, name).as_numpy()[0].decode()
            for name in ("text_input", "sampling_parameters")
        )
        body = json.dumps({"prompt": prompt, **json.loads(sampling)}).encode()
        with urllib.request.urlopen(os.environ["COMPLETIONS_URL"], body) as reply:
            choice = json.load(reply)["choices"][0]
        logprobs = [
            {
                each["id"]: {
                    "logprob": each["logprob"],
                    "rank": rank,
                    "decoded_token": each["token"],
                }
                for rank, each in enumerate(position["top_logprobs"], 1)
            }
            for position in choice["logprobs"]["content"]
        ]
        outputs = {"text_output": choice["text"], "logprobs": json.dumps(logprobs)}
        return triton.InferenceResponse(
            [
                triton.Tensor(name, numpy.array([text], dtype=object))
                for name, text in outputs.items()
            ]
        )
