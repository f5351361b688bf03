"""The addresses and keys of outside servers, handled so that no message holds a secret."""

import os
import re
import textwrap
from typing import NamedTuple
from urllib.parse import urlsplit

from ratoon.core.errors import ConfigError, hide_passwords

OPENAI_URL = "https://api.openai.com/v1"

_KEY_SERVERS = {
    "OPENAI_API_KEY": ("OPENAI_BASE_URL", OPENAI_URL),
    "SIMULATION_BRIDGE_TOKEN": ("SIMULATION_BRIDGE_URL", ""),
    "ATROPOS_API_KEY": ("ATROPOS_API_URL", ""),
}
"""For each API key's environment variable: the variable of its server's URL, and the default
URL."""

_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)(_[AB])?$", re.IGNORECASE)
_SHORTEST_SECRET = 8
"""A shorter value, such as "EMPTY", stands in for a key, and may be an ordinary word."""


class Address(NamedTuple):
    """A server's address, which messages may quote."""

    url: str
    origin: tuple[str, str, int | None]
    """The scheme, host and port, which decide whether a key is meant for it."""

    @property
    def host(self) -> str:
        return self.origin[1]


def read_address(text: str, source: str, example: str, token_variable: str) -> Address:
    """Parse an HTTP(S) URL with no credentials or query. Errors name ``source``, not the URL."""
    text = text.strip()
    import httpx  # slow to import, and --help reads this file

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


def is_meant_for(variable: str, url: str) -> bool:
    """Whether the key in ``variable`` may be sent to ``url``: only to its own server, if any."""
    name, default = _KEY_SERVERS.get(variable, ("", ""))
    if not (home := os.environ.get(name, "").strip() or default):
        return True
    try:
        return len({read_address(one, name, "", variable).origin for one in (home, url)}) == 1
    except ConfigError:  # a variable that was not set for this command may hold anything
        return False


def token_for(variable: str, url: str) -> str:
    """The token in a variable if it is meant for this address, and otherwise an empty one."""
    return read_token(variable) if is_meant_for(variable, url) else ""


def token_advice(variable: str, url: str) -> str:
    """What to do when a server refuses what `token_for` gave."""
    if is_meant_for(variable, url):
        return f"Check {variable}"
    return f"{variable} goes only to the server in {_KEY_SERVERS[variable][0]}"


def redact(text: str, token: str) -> str:
    """Mask the token in a server's response, which may echo it."""
    return text.replace(token, "***") if token else text


def hide_secrets(text: str) -> str:
    """Mask passwords and the environment's keys, which an error from a user's code may quote."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value.strip()) >= _SHORTEST_SECRET:
            text = redact(text, value.strip())
    return hide_passwords(text)


def quote(said: object, token: str, width: int = 300) -> str:
    """A server's response or a connection error as one short line, with the token masked."""
    return textwrap.shorten(redact(str(said) or repr(said), token)[: 4 * width], width)
