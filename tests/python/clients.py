"""Make calls with the official clients, and print what each made of its reply as JSON.

clients.py BASE_URL PROMPT CALL...
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import anthropic
import ollama
import openai
from websockets.sync.client import connect

MODEL = "smol"
TOKENS = 30


@dataclass
class Call:
    url: str
    prompt: str
    pieces: list[str] = field(default_factory=list)
    ending: str = ""

    def note(self, text: str | None, ending: str | None = None) -> None:
        if text:
            self.pieces.append(text)
        self.ending = ending or self.ending

    def openai(self) -> openai.OpenAI:
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120)

    def anthropic(self) -> anthropic.Anthropic:
        return anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0, timeout=120)


def chat(call: Call, endless: bool = False) -> None:
    for chunk in call.openai().chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": call.prompt}],
        temperature=0,
        max_tokens=8000 if endless else TOKENS,
        stream=True,
        extra_body={"ignore_eos": endless},
    ):
        for choice in chunk.choices:
            call.note(choice.delta.content, choice.finish_reason)


def chat_whole(call: Call) -> None:
    reply = call.openai().chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": call.prompt}],
        temperature=0,
        max_tokens=TOKENS,
    )
    call.note(reply.choices[0].message.content, reply.choices[0].finish_reason)


def logprobs(call: Call) -> None:
    """The text is what the logprobs spell."""
    for chunk in call.openai().chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": call.prompt}],
        temperature=0,
        max_tokens=TOKENS,
        stream=True,
        logprobs=True,
        top_logprobs=2,
    ):
        for choice in chunk.choices:
            for token in (choice.logprobs and choice.logprobs.content) or []:
                call.note(token.token)
            call.note(None, choice.finish_reason)


def responses(call: Call) -> None:
    for event in call.openai().responses.create(
        model=MODEL, input=call.prompt, temperature=0, max_output_tokens=TOKENS, stream=True
    ):
        if event.type == "response.output_text.delta":
            call.note(event.delta)
        elif event.type == "response.completed":
            assert event.response.output_text == "".join(call.pieces), "the repeat disagrees"
            call.note(None, event.response.status)
        elif event.type == "response.incomplete" and event.response.incomplete_details:
            call.note(None, event.response.incomplete_details.reason)


def responses_whole(call: Call) -> None:
    reply = call.openai().responses.create(model=MODEL, input=call.prompt)
    call.note(reply.output_text, reply.status)


def messages_whole(call: Call) -> None:
    reply = call.anthropic().messages.create(
        model=MODEL, messages=[{"role": "user", "content": call.prompt}], max_tokens=TOKENS
    )
    call.note(
        "".join(block.text for block in reply.content if block.type == "text"), reply.stop_reason
    )


def messages(call: Call) -> None:
    with call.anthropic().messages.stream(
        model=MODEL,
        messages=[{"role": "user", "content": call.prompt}],
        max_tokens=TOKENS,
        extra_body={"temperature": 0},
    ) as stream:
        for text in stream.text_stream:
            call.note(text)
        call.note(None, stream.get_final_message().stop_reason)


def chat_calls(call: Call) -> None:
    """The text is followed by each tool call, as the SDK has put it together."""
    with call.openai().chat.completions.stream(
        model=MODEL, messages=[{"role": "user", "content": call.prompt}]
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    call.note(choice.message.content, choice.finish_reason)
    for tool in choice.message.tool_calls or []:
        call.note(f"{tool.function.name}({json.loads(tool.function.arguments)['disk']})")


def messages_calls(call: Call) -> None:
    with call.anthropic().messages.stream(
        model=MODEL, messages=[{"role": "user", "content": call.prompt}], max_tokens=TOKENS
    ) as stream:
        reply = stream.get_final_message()
    call.note("".join(it.text for it in reply.content if it.type == "text"), reply.stop_reason)
    for block in reply.content:
        if block.type == "tool_use":
            call.note(f"{block.name}({block.input['disk']})")


def responses_calls(call: Call) -> None:
    with call.openai().responses.stream(model=MODEL, input=call.prompt) as stream:
        reply = stream.get_final_response()
    call.note(reply.output_text, reply.status)
    for item in reply.output:
        if item.type == "function_call":
            call.note(f"{item.name}({json.loads(item.arguments)['disk']})")


OLLAMA_OPTIONS = {"temperature": 0, "num_predict": TOKENS}


def ollama_chat(call: Call) -> None:
    prompt = [{"role": "user", "content": call.prompt}]
    for line in ollama.Client(call.url).chat(MODEL, prompt, stream=True, options=OLLAMA_OPTIONS):
        call.note(line.message.content, line.done_reason)


def ollama_generate(call: Call) -> None:
    """The ending also tells whether the token ids of `context` came."""
    client = ollama.Client(call.url)
    for line in client.generate(MODEL, call.prompt, stream=True, options=OLLAMA_OPTIONS):
        call.note(line.response, "context" if line.context else line.done_reason)


def ollama_whole(call: Call) -> None:
    reply = ollama.Client(call.url).generate(MODEL, call.prompt, options=OLLAMA_OPTIONS)
    call.note(reply.response, reply.done_reason)


def realtime(call: Call) -> None:
    with connect(f"{call.url}/v1/realtime", proxy=None) as socket:
        socket.send(json.dumps({"type": "response.create", "instructions": call.prompt}))
        for message in socket:
            event = json.loads(message)
            call.note(event.get("delta"), event.get("response", {}).get("status"))


CALLS: dict[str, Callable[[Call], None]] = {
    "chat_endless": lambda call: chat(call, endless=True),
    **{f.__name__: f for f in (chat, chat_whole, logprobs, responses, messages, realtime)},
    **{f.__name__: f for f in (chat_calls, messages_calls, responses_calls)},
    **{
        f.__name__: f
        for f in (responses_whole, messages_whole, ollama_chat, ollama_generate, ollama_whole)
    },
}


def make(name: str, call: Call) -> dict[str, str | int]:
    try:
        CALLS[name](call)
    except (openai.APIError, anthropic.APIError, ollama.ResponseError) as error:
        call.ending = type(error).__name__
    return {"text": "".join(call.pieces), "pieces": len(call.pieces), "ending": call.ending}


def main(url: str, prompt: str, *names: str) -> None:
    json.dump([make(name, Call(url, prompt)) for name in names], sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
