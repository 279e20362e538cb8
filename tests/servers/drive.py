"""Make calls with the servers' real clients, each left at its default retries.

drive.py HOST:PORT reads one call a line, as JSON, and prints what its client made of the reply.
"""

import json
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import anthropic
import cohere
import numpy
import openai
import tritonclient.http as triton


@dataclass
class Call:
    address: str
    route: str
    body: dict[str, Any]
    text: str = ""
    ending: str = ""

    def note(self, text: str | None, ending: str | None = None) -> None:
        self.text += text or ""
        self.ending = ending or self.ending

    def take(self, *keys: str) -> dict[str, Any]:
        """The options that the client has to know of itself."""
        return {key: self.body.pop(key) for key in keys if key in self.body}

    def openai(self) -> openai.OpenAI:
        return openai.OpenAI(base_url=f"http://{self.address}/v1", api_key="none")


def chat(call: Call) -> None:
    known = call.take("model", "messages", "tools")
    with call.openai() as client:
        if call.take("stream"):
            usage = {"stream_options": {"include_usage": True}}
            chunks = client.chat.completions.create(
                **known, stream=True, extra_body=call.body | usage
            )
            for chunk in chunks:
                for choice in chunk.choices[:1]:
                    calls = choice.delta.tool_calls or []
                    arguments = "".join(each.function.arguments or "" for each in calls)
                    if choice.index == 0:
                        call.note((choice.delta.content or "") + arguments, choice.finish_reason)
            assert chunk.usage, "the last chunk has no usage"
            return
        choice = client.chat.completions.create(**known, extra_body=call.body).choices[0]
        arguments = "".join(each.function.arguments for each in choice.message.tool_calls or [])
        call.note((choice.message.content or "") + arguments, choice.finish_reason)


def completions(call: Call) -> None:
    known = call.take("model", "prompt", "stream")
    with call.openai() as client:
        reply = client.completions.create(**known, extra_body=call.body)
        for chunk in reply if known.get("stream") else [reply]:
            for choice in chunk.choices:
                call.note(choice.text, choice.finish_reason)


def responses(call: Call) -> None:
    known = call.take("model", "input", "instructions")
    with call.openai() as client:
        if not call.take("stream"):
            reply = client.responses.create(**known, extra_body=call.body)
        else:
            # This helper insists that all events fit together, and that the id stays.
            with client.responses.stream(**known, extra_body=call.body) as stream:
                last = list(stream)[-1]
            assert last.type == "response.completed" or last.type == "response.incomplete"
            reply = last.response
    arguments = "".join(item.arguments for item in reply.output if item.type == "function_call")
    details = reply.incomplete_details
    call.note(reply.output_text + arguments, details.reason if details else reply.status)


def messages(call: Call) -> None:
    known = call.take("model", "messages", "max_tokens")
    with anthropic.Anthropic(base_url=f"http://{call.address}", api_key="none") as client:
        if not call.take("stream"):
            reply = client.messages.create(**known, extra_body=call.body)
        else:
            with client.messages.stream(**known, extra_body=call.body) as stream:
                reply = stream.get_final_message()
    for block in reply.content:
        call.note(json.dumps(block.input) if block.type == "tool_use" else block.text)
    call.note(None, reply.stop_reason)


def cohere_chat(call: Call) -> None:
    client = cohere.ClientV2(base_url=f"http://{call.address}/cohere", api_key="none")
    if not call.take("stream"):
        reply = client.chat(**call.body)
        call.note("".join(part.text for part in reply.message.content or []), reply.finish_reason)
        call.note("".join(each.function.arguments for each in reply.message.tool_calls or []))
        return
    for event in client.chat_stream(**call.body):
        if event.type == "content-delta":
            call.note(event.delta.message.content.text)
        elif event.type in ("tool-call-start", "tool-call-delta"):
            call.note(event.delta.message.tool_calls.function.arguments)
        elif event.type == "message-end":
            call.note(None, event.delta.error or event.delta.finish_reason)


def infer(call: Call) -> None:
    """KServe's protocol. Every tensor is decoded, so each shape and size has to be true."""
    is_binary = call.body["binary"]
    tensor = triton.InferInput("text_input", [1], "BYTES")
    text = numpy.array([call.body["text_input"].encode()], dtype=object)
    tensor.set_data_from_numpy(text, binary_data=is_binary)
    names = call.body.get("outputs", [])
    outputs = [triton.InferRequestedOutput(name, binary_data=is_binary) for name in names]
    with triton.InferenceServerClient(call.address) as client:
        result = client.infer(
            call.route.split("/")[3],
            [tensor],
            outputs=outputs or None,
            request_compression_algorithm=call.body.get("compression"),
        )
    for output in result.get_response()["outputs"]:
        for element in result.as_numpy(output["name"]):
            if output["datatype"] == "BYTES":
                call.note(element.decode() if isinstance(element, bytes) else element)


def plain(call: Call) -> None:
    """For a route that has no client of its own. The text is the last that the reply has."""
    is_streamed = call.body.get("stream", call.route.endswith("_stream"))
    with openai.OpenAI(base_url=f"http://{call.address}", api_key="none") as client:
        reply = client.post(call.route, body=call.body, cast_to=str)
    for line in reply.splitlines() if is_streamed else [reply]:
        data = line.removeprefix("data:").strip()
        if data and data != "[DONE]" and not line.startswith(":"):
            event = json.loads(data)
            if isinstance(event, dict) and event.get("error"):
                raise RuntimeError(event["error"])
            for text in texts(event):
                call.text = text if call.text and text.startswith(call.text) else call.text + text


def texts(value: object) -> Iterator[str]:
    if isinstance(value, list):
        for element in value:
            yield from texts(element)
    elif isinstance(value, dict):
        for key, member in value.items():
            if key in ("text", "text_output", "content", "response") and isinstance(member, str):
                yield member
            elif key not in ("meta_info", "logprobs"):
                yield from texts(member)


CLIENTS: dict[str, Callable[[Call], None]] = {
    client.__name__: client
    for client in (chat, completions, responses, messages, cohere_chat, infer, plain)
}


def main(address: str) -> None:
    # Servers still offer the completions that the SDK has deprecated.
    warnings.simplefilter("ignore", DeprecationWarning)
    for line in sys.stdin:
        asked = json.loads(line)
        call, error = Call(address, asked["route"], asked["body"]), None
        try:
            CLIENTS[asked["client"]](call)
        # Whatever a client raises is a result, and printing it must work too.
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
        print(json.dumps({"text": call.text, "ending": call.ending, "error": error}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
