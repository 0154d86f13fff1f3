"""What the gateway does with a secret, as an addon for mitmproxy. Large bodies are streamed, which is its fastest way."""

import base64
import os

from mitmproxy.http import HTTPFlow

SECRET, PLACEHOLDER = os.environ["SECRET"].encode(), os.environ["PLACEHOLDER"].encode()


def spellings(text: bytes) -> list[bytes]:
    """As it is, and at each of its three places in base64."""
    inside = [base64.b64encode(b" " * before + text)[mixed:-4] for before, mixed in [(0, 0), (1, 2), (2, 3)]]
    return [text, *inside]


ECHOES = list(zip(spellings(SECRET), spellings(PLACEHOLDER), strict=True))


def scrub(piece: bytes) -> bytes:
    """Unlike the gateway, it misses an echo that is split between pieces."""
    for echo, stand_in in ECHOES:
        piece = piece.replace(echo, stand_in)
    return piece


def requestheaders(flow: HTTPFlow) -> None:
    headers = flow.request.headers
    headers.fields = tuple((name, value.replace(PLACEHOLDER, SECRET)) for name, value in headers.fields)
    flow.request.stream = flow.request.method == "PUT"


def responseheaders(flow: HTTPFlow) -> None:
    if flow.response and flow.request.path == "/large":
        flow.response.stream = scrub


def response(flow: HTTPFlow) -> None:
    if flow.response and not flow.response.stream and flow.response.content:
        flow.response.content = scrub(flow.response.content)
