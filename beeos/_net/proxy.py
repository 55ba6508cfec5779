"""A proxy setting as people write it."""

from __future__ import annotations

import importlib
import re
from urllib.parse import quote, unquote

from ..errors import ConfigError

_SCHEMES = ("http", "https", "socks4", "socks4a", "socks5", "socks5h")
_PROXY = re.compile(
    r"(?:(?:(\w+):)?//)?(?:(.*)@)?"  # scheme and login
    r"([\w.~%-]+|\[[0-9a-fA-F:.]+(?:%[\w.~%-]+)?\])(?::0*(\d{1,5})?)?"  # host and port
    r"(?:[/?#].*)?"  # requests ignores a path
)


def proxy_url(text: str) -> str:
    """With a scheme, and with its login escaped. No error quotes it: it may hold a password."""
    found = _PROXY.fullmatch(text.strip().strip("\"'"))
    if not found or int(found[4] or 0) > 65_535:
        raise _unusable("it must look like http://host:port or http://user:password@host:port")
    scheme, login, host, port = (found[1] or "http").lower(), found[2], found[3], found[4]
    if scheme not in _SCHEMES:
        raise _unusable(f"its scheme must be one of {', '.join(_SCHEMES)}")
    if scheme.startswith("socks"):
        try:
            importlib.import_module("socks")
        except ImportError as error:
            raise _unusable(f"a SOCKS proxy needs the package PySocks ({error})") from None
    if login:
        user, _, password = map(unquote, login.partition(":"))
        if scheme.startswith("http") and max(map(ord, user + password), default=0) > 255:
            raise _unusable("its login holds characters that a proxy login cannot")
        login = f"{quote(user, safe='')}:{quote(password, safe='')}@"
    return f"{scheme}://{login or ''}{host}{f':{port}' if port else ''}"


def _unusable(why: str) -> ConfigError:
    return ConfigError(
        f"the proxy (HTTPS_PROXY, HTTP_PROXY or the session's) cannot be used: {why}"
    )
