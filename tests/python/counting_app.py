"""An ASGI application that streams the numbers up to 100, one to an event."""

import asyncio
import json
from collections.abc import Awaitable, Callable

Message = dict[str, object]


async def app(
    scope: Message,
    receive: Callable[[], Awaitable[Message]],
    send: Callable[[Message], Awaitable[None]],
) -> None:
    headers = [(b"content-type", b"text/event-stream")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for number in range(100):
        event = json.dumps({"choices": [{"index": 0, "delta": {"content": f"{number},"}}]})
        body = f"data: {event}\n\n".encode()
        await send({"type": "http.response.body", "body": body, "more_body": True})
        await asyncio.sleep(0.005)
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
