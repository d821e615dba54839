"""Whose certificates our connections trust."""

import ssl
import sys
from pathlib import Path


def trusting(ca_file: str | Path | None = None) -> ssl.SSLContext:
    """That file's, or else the system's. Where the system has none, certifi's."""
    if ca_file:
        return ssl.create_default_context(cafile=ca_file)
    # Both are slow to import, and both obey SSL_CERT_FILE and SSL_CERT_DIR.
    import httpx
    import httpx2

    # Unlike `ssl`, it finds the system's store from a Python that was built somewhere else.
    system = httpx2.create_ssl_context()
    if sys.platform in ("darwin", "win32") or system.cert_store_stats()["x509"]:
        return system
    # A folder of certificates is read only on demand, so the count above leaves it out.
    folder = Path(ssl.get_default_verify_paths().openssl_capath)
    return system if any(folder.glob("*.0")) else httpx.create_ssl_context()
