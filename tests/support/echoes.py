"""The ways in which a provider may quote what it was sent."""

import html
import json
import re
from base64 import b64encode, urlsafe_b64encode
from urllib.parse import quote, quote_plus


def each(form):
    return lambda text: "".join(it if it.isalnum() else form.format(ord(it)) for it in text)


def json_units(text):
    return "".join(f"\\u{it}" for it in re.findall("....", text.encode("utf-16-be").hex().upper()))


ESCAPES = {
    "json": lambda text: json.dumps(text)[1:-1],
    "json, as PHP": lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    "json, every character": json_units,
    "html": html.escape,
    "html, decimal": each("&#{};"),
    "html, hex": each("&#x{:X};"),
    "percent": lambda text: quote(text, safe=""),
    "percent, lower": lambda text: re.sub("%..", lambda it: it[0].lower(), quote(text)),
}
FORMS = {
    "plain": str,
    "form": quote_plus,
    **{
        f"{encode.__name__} after {name!r}": (
            lambda text, encode=encode, name=name: encode(f"{name}{text}!".encode()).decode()
        )
        for encode in (b64encode, urlsafe_b64encode)
        for name in ("", "u:", "api:")
    },
}
ECHOES = FORMS | ESCAPES


def traces(secret, text):
    """The echoes of which any twelve characters in a row are in the text."""
    echoes = {name: echo(secret) for name, echo in ECHOES.items()}
    return [
        name
        for name, echo in echoes.items()
        if any(echo[at : at + 12] in text for at in range(len(echo) - 11))
    ]
