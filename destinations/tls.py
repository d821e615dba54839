"""Whose certificates our connections trust."""

import os
import ssl
import sys
from pathlib import Path
from typing import Annotated

import certifi
from pydantic import BeforeValidator

from onceward.core.options import Expanded, checked_as, option

# Where Linux distributions keep theirs. A Python that was built elsewhere knows none of these.
_SYSTEM_BUNDLES = (
    "/etc/ssl/cert.pem",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/tls/cert.pem",
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/ssl/ca-bundle.pem",
)


def _path_as_text(given: object) -> object:
    return os.fspath(given) if isinstance(given, os.PathLike) else given


CaFile = Annotated[
    str | Path | None,
    checked_as(Expanded | None),
    BeforeValidator(_path_as_text),
    option(None, "PEM certificates to trust in place of the system's."),
]


def trusting(ca_file: str | Path | None = None) -> ssl.SSLContext:
    """That file's, the environment's or the system's. Where the system has none, certifi's."""
    if file := ca_file or os.environ.get("SSL_CERT_FILE"):
        return ssl.create_default_context(cafile=file)
    if folder := os.environ.get("SSL_CERT_DIR"):
        return ssl.create_default_context(capath=folder)
    if sys.platform in ("darwin", "win32"):
        import truststore  # These systems keep theirs where OpenSSL can't read them all.

        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    paths = ssl.get_default_verify_paths()
    bundle = next(filter(os.path.isfile, (paths.openssl_cafile, *_SYSTEM_BUNDLES)), None)
    folder = paths.openssl_capath if any(Path(paths.openssl_capath).glob("*.0")) else None
    if bundle or folder:
        return ssl.create_default_context(cafile=bundle, capath=folder)
    return ssl.create_default_context(cafile=certifi.where())
