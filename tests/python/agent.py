"""An agent loop on the openai SDK, with one tool. Prints what the user and the tool got, as JSON.

agent.py BASE_URL PROMPT
"""

import json
import sys

import openai
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionMessageParam

SHIP: ChatCompletionFunctionToolParam = {
    "type": "function",
    "function": {
        "name": "ship",
        "parameters": {"type": "object", "properties": {"address": {"type": "string"}}},
    },
}
MAX_STEPS = 4


def main(url: str, prompt: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120)
    messages: list[ChatCompletionMessageParam] = [{"role": "user", "content": prompt}]
    said, shipped = [], []
    for _ in range(MAX_STEPS):
        with client.chat.completions.stream(
            model="smol", messages=messages, tools=[SHIP], temperature=0, max_tokens=60
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        said.append(message.content or "")
        if not message.tool_calls:
            break
        call = message.tool_calls[0]
        name, arguments = call.function.name, call.function.arguments
        shipped.append(json.loads(arguments)["address"])
        messages += [
            {
                "role": "assistant",
                "content": message.content,
                "tool_calls": [
                    {
                        "id": call.id,
                        "type": "function",
                        "function": {"name": name, "arguments": arguments},
                    }
                ],
            },
            {"role": "tool", "tool_call_id": call.id, "content": f"Shipped to {shipped[-1]}."},
        ]
    json.dump({"said": said, "shipped": shipped}, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
