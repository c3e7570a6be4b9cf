"""Caddy's config.

A request is sent to a server once, and only just after that server has passed /health. Only the question to
/health is ever repeated. Caddy repeats a question whose connection breaks, and limits only the requests that
it has handed to an upstream, so it runs three servers:

front  has the channel's address. It asks `check` once, and sends the request on or hands it to `room`.
room   asks `check` until a server is healthy, and then sends the request on.
check  asks the accepted server for /health, and answers with its address. For `room` it breaks the connection
       where it would say no.
"""

import json
from dataclasses import dataclass

from kiln.deploy import questions
from kiln.errors import KilnError
from kiln.formats import oci, stopping
from kiln.formats.flags import Flags
from kiln.formats.schema import Json
from kiln.release.proxy_image import STATE

MOST_WAITING = 256
RETRY_AFTER_SECONDS = 30
# Caddy reads the server's address anew for each request. A reload would close the clients' idle connections.
SERVER_FILE = "server"
# In place of an address: requests wait, or are refused.
HELD, STOPPED = "held", "stopped"
_BUFFERED_BYTES = 32 << 20
_CERTIFICATE, _KEY, _AUTHORITY = "ssl-certfile", "ssl-keyfile", "ssl-ca-certs"
_CLIENT_MODES = {1: "verify_if_given", 2: "require_and_verify"}
_ADDRESS, _HEADER = "{http.vars.server}", "Kiln-Server"


def _routes(*handlers: Json) -> list[Json]:
    return [{"handle": list(handlers)}]


def _reply(status: int, message: str, **headers: list[str]) -> Json:
    error = {"error": {"message": message, "type": "ServiceUnavailableError", "param": None, "code": status}}
    return {
        "handler": "static_response",
        "status_code": status,
        # The request may be unread, and its connection is then of no more use.
        "headers": {"Content-Type": ["application/json"], "Connection": ["close"], **headers},
        "body": json.dumps(error),
    }


_UNAVAILABLE = _reply(
    503, "No server can take the request now.", **{"Retry-After": [str(RETRY_AFTER_SECONDS)]}
)
_BROKEN = _reply(502, "The server ended before it had answered.")


def _proxy(dial: str, transport: Json | None = None, **limit: int) -> Json:
    plain = {"protocol": "http", "versions": ["1.1"], "compression": False, "network_proxy": {"from": "none"}}
    return {
        "handler": "reverse_proxy",
        "upstreams": [{"dial": dial, **limit}],
        # A connection to the server is then a request in flight, and none is reused just as it is closed.
        # With a pool, a dial can also outlive its question, and Caddy then connects it to the next upstream.
        # `Connection: close` would make a server reset one whose body it refuses unread, and lose the reason.
        "transport": {**plain, "keep_alive": {"max_idle_conns_per_host": -1}, **(transport or {})},
    }


def _question(proxy: Json, path: str, yes: Json, no: Json) -> Json:
    """The request stays unread, and goes on to the next handler unless `yes` or `no` answers it."""
    return {
        **proxy,
        "rewrite": {"method": "GET", "uri": f"{path}?"},
        "headers": {"request": {"delete": ["*"], "set": {"Host": ["localhost"]}}},
        "handle_response": [
            {"match": {"status_code": [200]}, "routes": _routes(yes)},
            {"routes": _routes(no)},
        ],
    }


@dataclass(frozen=True)
class Config:
    listen: str  # as Caddy writes an address
    flags: Flags  # the server's
    wait_seconds: int
    server: str | None = None  # the address of every server. With None, SERVER_FILE has it

    def files(self, python: questions.Python) -> dict[str, str]:
        """What the proxy's folder holds. Certificates are read in the server's container, which has them."""
        paths = {}
        if certificate := self.flags.get(_CERTIFICATE):
            paths = {_CERTIFICATE: certificate, _KEY: self.flags.get(_KEY) or certificate}
            if self._client_mode:
                paths[_AUTHORITY] = self.flags.get(_AUTHORITY)
                if not paths[_AUTHORITY]:
                    raise KilnError(
                        f"the proxy can check client certificates only with --{_AUTHORITY} pinned"
                    )
        return {
            "config.json": json.dumps(self._document()),
            **(questions.texts(python, paths) if paths else {}),
        }

    @property
    def _client_mode(self) -> str | None:
        return _CLIENT_MODES.get(self.flags.number("ssl-cert-reqs", 0))

    def _document(self) -> Json:
        loaded = [{"certificate": f"{STATE}/{_CERTIFICATE}", "key": f"{STATE}/{_KEY}", "tags": ["server"]}]
        tls = {"certificates": {"load_files": loaded}} if self.flags.get(_CERTIFICATE) else {}
        quiet = dict.fromkeys(
            ("disable_ocsp_stapling", "disable_storage_check", "disable_storage_clean"), True
        )
        # Without full duplex, Go closes a request's body as its reply begins, which can cut a quick one off.
        common = {"protocols": ["h1"], "automatic_https": {"disable": True}, "enable_full_duplex": True}
        servers = {name: {**common, **server} for name, server in self._servers().items()}
        # Caddy would log x-api-key with an error.
        encoder = {"format": "filter", "fields": {"request>headers": {"filter": "delete"}}}
        return {
            "admin": {"disabled": True, "config": {"persist": False}},
            "logging": {"logs": {"default": {"encoder": encoder}}},
            "apps": {
                "http": {"servers": servers, "grace_period": f"{stopping.STOP_SECONDS - 10}s"},
                "tls": tls | quiet,
            },
        }

    def _servers(self) -> dict[str, Json]:
        room, check = "unix//tmp/room", "unix//tmp/check"
        ask, send = _proxy(check), _proxy(_ADDRESS, self._upstream_tls())
        patience = {"load_balancing": {"try_duration": f"{self.wait_seconds}s", "try_interval": "200ms"}}
        # Where the next server has the same address, a request that could not connect waits for that one.
        # Caddy sends none again that has connected, unless it is a GET.
        patient = send | patience if self.server else send
        accepted = {"handler": "vars", "server": self.server or f"{{file.{STATE}/{SERVER_FILE}}}"}
        healthy = {"handler": "vars", "server": f"{{http.reverse_proxy.header.{_HEADER}}}"}
        refuse = {"routes": _routes(_UNAVAILABLE)}
        sent = {"handler": "subroute", "routes": _routes(patient), "errors": {"routes": _routes(_BROKEN)}}
        front = [
            # Whoever watches the server must see that it is down.
            {"match": [{"path": ["/health", "/ping", "/metrics"]}], "handle": [accepted, send]},
            *_routes(_question(ask, "/once", healthy, _proxy(room, max_requests=MOST_WAITING)), sent),
        ]
        length = "{http.request.header.Content-Length}"
        waiting = [
            # Go notices that a client has left only once the body has been read.
            {
                "match": [{"expression": f'{length} != "" && int({length}) <= {_BUFFERED_BYTES}'}],
                "handle": [{"handler": "vars", "body": "{http.request.body}"}],
            },
            *_routes(_question(ask | patience, "/again", healthy, _UNAVAILABLE), sent),
        ]
        yes = {"handler": "static_response", "headers": {_HEADER: [_ADDRESS]}}
        health = _proxy(_ADDRESS, {**self._upstream_tls(), "response_header_timeout": "30s"})
        hang_up = {
            "match": [{"path": ["/again"], "not": [{"vars": {"server": [STOPPED]}}]}],
            "handle": [{"handler": "static_response", "abort": True}],
        }
        no = {"handler": "error", "status_code": 503}
        return {
            "front": {"listen": [self.listen], "routes": front, "errors": refuse, **self._front_tls()},
            "room": {"listen": [room], "routes": waiting, "errors": refuse},
            "check": {
                "listen": [check],
                "routes": [
                    *_routes(accepted),
                    {"match": [{"vars": {"server": ["", HELD, STOPPED]}}], "handle": [no]},
                    *_routes(_question(health, "/health", yes, no)),
                ],
                "errors": {"routes": [hang_up, *refuse["routes"]]},
            },
        }

    def _front_tls(self) -> Json:
        if not self.flags.get(_CERTIFICATE):
            return {}
        policy: Json = {"certificate_selection": {"any_tag": ["server"]}}
        if self.flags.get("ssl-ciphers"):  # Go does not read OpenSSL's lists, which end at TLS 1.2
            policy["protocol_min"] = "tls1.3"
        if self._client_mode:
            authority = {"provider": "file", "pem_files": [f"{STATE}/{_AUTHORITY}"]}
            policy["client_authentication"] = {"mode": self._client_mode, "ca": authority}
        return {"tls_connection_policies": [policy], "strict_sni_host": False}

    def _upstream_tls(self) -> Json:
        """As kiln's own questions do, it shows the server's certificate to a server that demands one."""
        if not self.flags.get(_CERTIFICATE):
            return {}
        own = {
            "client_certificate_file": f"{STATE}/{_CERTIFICATE}",
            "client_certificate_key_file": f"{STATE}/{_KEY}",
        }
        # The certificate is for the channel's name, and not for the address behind the proxy.
        return {
            "tls": {"insecure_skip_verify": True, **(own if self._client_mode == _CLIENT_MODES[2] else {})}
        }


def fingerprint(image: str, files: dict[str, str]) -> str:
    """A proxy is replaced only when this changes."""
    return oci.short(oci.digest_of(oci.encode({"image": image, **files})))
