"""What the gateway does with a secret, as an addon for mitmproxy. Large bodies are streamed, which is its fastest way."""

import os

from mitmproxy.http import HTTPFlow

SECRET, PLACEHOLDER = os.environ["SECRET"].encode(), os.environ["PLACEHOLDER"].encode()


def requestheaders(flow: HTTPFlow) -> None:
    headers = flow.request.headers
    headers.fields = tuple((name, value.replace(PLACEHOLDER, SECRET)) for name, value in headers.fields)
    flow.request.stream = flow.request.method == "PUT"


def responseheaders(flow: HTTPFlow) -> None:
    if flow.response and flow.request.path == "/large":
        flow.response.stream = lambda piece: piece.replace(SECRET, PLACEHOLDER)


def response(flow: HTTPFlow) -> None:
    if flow.response and not flow.response.stream and flow.response.content:
        flow.response.content = flow.response.content.replace(SECRET, PLACEHOLDER)
