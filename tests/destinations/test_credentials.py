"""Credentials, authorities and proxies. Whatever fails before the request leaves is not sent."""

import asyncio
import ssl
from base64 import b64encode
from urllib.parse import parse_qsl

import certifi
import pytest
import trustme

from onceward import ConfigError, HttpDestination, Indeterminate, Listing, NotSent, Ok
from onceward.destinations._http import transport
from onceward.destinations._http.accounts import Account
from tests.destinations.scripted import Server, outbound, reply


def token(value, **more):
    return reply({"access_token": value, "token_type": "Bearer", **more})


def oauth2(issuer, **more):
    return {
        "kind": "oauth2",
        "token_url": issuer.url,
        "client_id": "me",
        "client_secret": "hunter22",
        **more,
    }


async def test_a_refused_token_is_replaced_and_the_send_is_not_repeated(serve):
    issuer = await serve(token("first-token", expires_in=600), token("second-token"))
    server = await serve(
        reply({"id": 1}), reply({"error": "first-token expired"}, 401), reply({"id": 2})
    )
    shop = server.shop(auth=oauth2(issuer, scope="write"))
    answers = [await shop.send(outbound()) for _ in range(3)]
    assert [type(each) for each in answers] == [Ok, NotSent, Ok]
    assert "[secret] expired" in answers[1].reason
    used = [headers["authorization"] for _, _, headers, _ in server.seen]
    assert used == ["Bearer first-token"] * 2 + ["Bearer second-token"]
    _, _, headers, body = issuer.seen[0]
    assert headers["authorization"] == f"Basic {b64encode(b'me:hunter22').decode()}"
    assert dict(parse_qsl(body.decode())) == {"grant_type": "client_credentials", "scope": "write"}


async def test_a_token_may_go_in_a_header_of_its_own(serve):
    issuer, server = await serve(token("bare-token")), await serve(reply(b"not bare-token", 401))
    answer = await server.shop(auth=oauth2(issuer, header="X-Shop")).send(outbound())
    [(_, _, headers, _)] = server.seen
    assert (headers["x-shop"], headers.get("authorization")) == ("bare-token", None)
    assert answer.reason.endswith("not [secret]")
    basic = {"kind": "basic", "username": "u", "password": "pass", "header": "X-Shop"}
    for wrong in (oauth2(issuer, header="X Shop"), oauth2(issuer, header=""), basic):
        with pytest.raises(ConfigError, match="header"):
            server.shop(auth=wrong)


@pytest.mark.parametrize("answer", [reply({"error": "hunter22?"}, 401), reply(b"<html>"), None])
async def test_with_no_token_nothing_is_sent(serve, answer):
    issuer, server = await serve(answer, answer), await serve()
    shop = server.shop(auth=oauth2(issuer, client_in="body"), probe=Listing(server.url, "none"))
    told = [await shop.send(outbound(within=1)), await shop.probe(outbound(within=1))]
    assert [type(each) for each in told] == [NotSent, Indeterminate]
    assert (server.seen, "hunter22" in repr(told)) == ([], False)


async def test_each_scope_has_its_own_credentials_and_address(serve):
    main, other = await serve(reply({}), reply({})), await serve(reply({}), reply([]))

    async def fetched():
        return "eu-token"

    scopes = {
        "acme/*": {},
        "acme/eu/*": {"auth": fetched, "url": f"{other.url}/eu/o"},
        "beta": {"headers": {"Authorization": "Key beta"}},
    }
    auth = {"kind": "basic", "username": "u", "password": "pass"}
    shop = main.shop(auth=auth, scopes=scopes, probe=Listing(f"{main.url}/search", "none"))
    for scope in ("acme/us", "beta", "acme/eu/1"):
        await shop.send(outbound(scope=scope))
    await shop.probe(outbound(scope="acme/eu/1"))
    assert isinstance(await shop.send(outbound(scope="stranger")), NotSent)
    assert [
        (target, headers["authorization"]) for _, target, headers, _ in main.seen + other.seen
    ] == [
        ("/o", "Basic dTpwYXNz"),
        ("/o", "Key beta"),
        ("/eu/o", "Bearer eu-token"),
        ("/eu/search", "Bearer eu-token"),
    ]


def test_the_probe_follows_a_scopes_query():
    account = Account(None, "http://127.0.0.1/o?account=beta", "http://127.0.0.1/o?account=main")
    assert account.follow("http://127.0.0.1/s?account=main&r={reference}").endswith(
        "/s?account=beta&r={reference}"
    )


@pytest.mark.parametrize("scopes", [{"a": "x"}, {"a": None}, ["a"], {"a": {"heders": {}}}])
def test_a_bad_entry_is_refused_by_name(scopes):
    with pytest.raises(ConfigError, match="scopes"):
        HttpDestination("shop", "http://127.0.0.1/o", scopes=scopes)


async def test_a_private_authority(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(file := tmp_path / "ca.pem")
    server = Server([reply({})])
    async with await asyncio.start_server(server.handle, "127.0.0.1", 0, ssl=context) as listener:
        server.url = f"https://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        assert isinstance(await server.shop().send(outbound()), NotSent)
        assert isinstance(await server.shop(ca_file=file).send(outbound()), Ok)
    with pytest.raises(ConfigError, match="ca_file"):
        server.shop(ca_file=tmp_path / "none.pem")


async def test_the_systems_authorities_are_trusted_or_else_certifis(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(file := str(tmp_path / "ca.pem"))
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(transport, "tls", transport.tls.__wrapped__)
    monkeypatch.setattr("onceward.destinations.tls._SYSTEM_BUNDLES", [])
    paths, nowhere, certifis = ssl.get_default_verify_paths(), str(tmp_path / "no"), certifi.where()
    server = Server([reply({})] * 3)
    async with await asyncio.start_server(server.handle, "127.0.0.1", 0, ssl=context) as listener:
        server.url = f"https://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        for system, bundled, verdict in [
            (file, certifis, Ok),
            (nowhere, file, Ok),
            (certifis, file, NotSent),
        ]:
            stated = paths._replace(openssl_cafile=system, openssl_capath=nowhere)
            monkeypatch.setattr(ssl, "get_default_verify_paths", lambda stated=stated: stated)
            monkeypatch.setattr(certifi, "where", lambda bundled=bundled: bundled)
            assert isinstance(await server.shop().send(outbound()), verdict)


async def test_a_proxy_that_refuses_connect_has_sent_nothing(serve, monkeypatch):
    proxy = await serve(reply(b"", 403))
    for name, value in (("https_proxy", proxy.url), ("no_proxy", "")):
        monkeypatch.setenv(name, value)
        monkeypatch.setenv(name.upper(), value)
    shop = HttpDestination("shop", proxy.url.replace("http:", "https:"))
    assert isinstance(await shop.send(outbound()), NotSent)
    assert proxy.seen[0][0] == "CONNECT"


async def test_missing_certificates_have_sent_nothing(serve, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "none.pem"))
    monkeypatch.setattr(transport, "tls", transport.tls.__wrapped__)
    server = await serve()
    assert isinstance(await server.shop().send(outbound()), NotSent)
