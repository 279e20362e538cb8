"""Make calls over HTTP/2 with httpx, and with tritonclient on grpcio, and print what they got.

http2.py httpx URL BODY...        one connection carries a request for each JSON body, all at once
http2.py infer ADDRESS MODEL TEXT
http2.py stream ADDRESS MODEL ID=TEXT...
http2.py manage ADDRESS MODEL     asks whether the server is alive, and then unloads the model

GRPC_COMPRESSION names an algorithm for the requests, and SSL_CERT_FILE a CA, which turns TLS on.
"""

import asyncio
import json
import os
import queue
import ssl
import sys
from typing import Any

import httpx
import numpy
import tritonclient.grpc as triton  # type: ignore[import-untyped]

CA = os.environ.get("SSL_CERT_FILE")
COMPRESSION = os.environ.get("GRPC_COMPRESSION")


async def post_all(url: str, *bodies: str) -> list[dict[str, object]]:
    async def post(client: httpx.AsyncClient, body: str) -> dict[str, object]:
        headers = {"content-type": "application/json"}
        async with client.stream("POST", url, content=body, headers=headers) as reply:
            port = reply.extensions["network_stream"].get_extra_info("client_addr")[1]
            await reply.aread()
        return {"version": reply.http_version, "port": port, "body": reply.text}

    # Without TLS there is nothing to negotiate, so the client must know that it is HTTP/2.
    client = httpx.AsyncClient(
        http1=CA is not None,
        http2=True,
        verify=ssl.create_default_context(cafile=CA),
        timeout=300,
        trust_env=False,
    )
    async with client:
        return await asyncio.gather(*(post(client, body) for body in bodies))


def connect(address: str) -> triton.InferenceServerClient:
    return triton.InferenceServerClient(address, ssl=CA is not None, root_certificates=CA)


def prompt(text: str) -> list[object]:
    tensor = triton.InferInput("text_input", [1], "BYTES")
    tensor.set_data_from_numpy(numpy.array([text.encode()], dtype=object))
    return [tensor]


def note(result: triton.InferResult, into: dict[str, Any]) -> None:
    """Every tensor is decoded, so each shape and size has to be true."""
    for output in result.get_response().outputs:
        values = result.as_numpy(output.name).tolist()
        if output.datatype == "BYTES":
            into.setdefault("texts", []).extend(value.decode() for value in values)
        else:
            into.setdefault(output.name, []).extend(values)


def infer(address: str, seen: dict[str, Any], model: str, text: str) -> None:
    with connect(address) as client:
        note(client.infer(model, prompt(text), compression_algorithm=COMPRESSION), seen)


def stream(address: str, seen: dict[str, Any], model: str, *requests: str) -> None:
    """The stream stays open until each request has had its last reply."""
    results: queue.Queue[tuple[Any, Any]] = queue.Queue()
    with connect(address) as client:
        client.start_stream(
            lambda result, error: results.put((result, error)), compression_algorithm=COMPRESSION
        )
        for request in requests:
            name, text = request.split("=", 1)
            client.async_stream_infer(
                model, prompt(text), request_id=name, enable_empty_final_response=True
            )
        unfinished = len(requests)
        while unfinished:
            result, error = results.get(timeout=120)
            if error:
                raise error
            response = result.get_response()
            note(result, seen.setdefault(response.id, {}))
            unfinished -= response.parameters["triton_final_response"].bool_param


def manage(address: str, seen: dict[str, Any], model: str) -> None:
    with connect(address) as client:
        seen["is_live"] = client.is_server_live()
        client.unload_model(model)


def main(client: str, address: str, *arguments: str) -> object:
    if client == "httpx":
        return asyncio.run(post_all(address, *arguments))
    seen: dict[str, Any] = {}
    calls: dict[str, Any] = {"infer": infer, "stream": stream, "manage": manage}
    try:
        calls[client](address, seen, *arguments)
    except triton.InferenceServerException as error:
        seen["error"] = str(error)
    return seen


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
