"""The addresses and keys of outside servers, handled so that no message holds a secret."""

import os
import textwrap
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx

from ratoon.core.errors import ConfigError


class Address(NamedTuple):
    """A server's address, which messages may quote."""

    url: str
    origin: tuple[str, str, int | None]
    """The scheme, host and port, which decide whether a key is meant for it."""

    @property
    def host(self) -> str:
        return self.origin[1]


def read_address(text: str, source: str, example: str, token_variable: str) -> Address:
    """Refuse all but a plain web address. The error names its ``source``, and never repeats it."""
    text = text.strip()
    try:
        url = httpx.URL(text)
        is_plain = text.isprintable() and not {*text} & {*" ?#"} and not url.userinfo
        has_port = url.port is None or 0 < url.port < 2**16
        if is_plain and has_port and urlsplit(text).hostname and url.scheme in ("http", "https"):
            return Address(str(url).rstrip("/"), (url.scheme, url.host, url.port))
    except (httpx.InvalidURL, ValueError):
        pass
    raise ConfigError(
        f"{source} must be like {example}, with no password or query. "
        f"A key goes in {token_variable}."
    )


def read_token(variable: str) -> str:
    """A bearer token from the environment, which is empty if there is none."""
    token = os.environ.get(variable, "").strip()
    if not all("!" <= character <= "~" for character in token):
        raise ConfigError(f"{variable} must be printable ASCII, with no spaces.")
    return token


def redact(text: str, token: str) -> str:
    """A server's own words, which may repeat the token that it was sent."""
    return text.replace(token, "***") if token else text


def quote(said: object, token: str, width: int = 300) -> str:
    """What a server or a connection said, on one short line and without the token."""
    return textwrap.shorten(redact(str(said) or repr(said), token)[: 4 * width], width)
