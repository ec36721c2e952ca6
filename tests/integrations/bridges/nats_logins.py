"""NKeys, and an operator that signs accounts and users as the `nsc` tool does."""

import base64
import json
import os

from tests.support import require


def new_key(role):
    nkeys = require("nkeys")
    prefix = getattr(nkeys, f"PREFIX_BYTE_{role}")
    raw = bytes([nkeys.PREFIX_BYTE_SEED | prefix >> 5, (prefix & 31) << 3]) + os.urandom(32)
    return nkeys.from_seed(
        bytearray(base64.b32encode(raw + nkeys.crc16_checksum(raw)).rstrip(b"="))
    )


def _encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _jwt(issuer, subject, claims, **more):
    names = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    parts = {"typ": "JWT", "alg": "ed25519-nkey"}, names | more | {"nats": claims | {"version": 2}}
    text = ".".join(_encoded(json.dumps(part).encode()) for part in parts)
    return f"{text}.{_encoded(issuer.sign(text.encode()))}"


class Operator:
    """`config` makes a server trust it, and know its one account with JetStream."""

    def __init__(self):
        key, system, self._account = new_key("OPERATOR"), new_key("ACCOUNT"), new_key("ACCOUNT")
        free = dict.fromkeys(["subs", "conn", "data", "payload"], -1)
        storage = dict.fromkeys(["disk_storage", "streams", "consumer"], -1)
        accounts = {
            one.public_key.decode(): _jwt(key, one, {"type": "account", "limits": limits})
            for one, limits in [(system, free), (self._account, free | storage)]
        }
        self.config = f"""
            operator: "{_jwt(key, key, {"type": "operator"})}"
            system_account: {system.public_key.decode()}
            resolver: MEMORY
            resolver_preload: {json.dumps(accounts)}
        """

    def credentials(self, expiry=0):
        """The text of a new user's credentials file."""
        user, claims = new_key("USER"), {"type": "user", "subs": -1, "data": -1, "payload": -1}
        return (
            f"-----BEGIN NATS USER JWT-----\n{_jwt(self._account, user, claims, exp=expiry)}\n"
            "------END NATS USER JWT------\n\n"
            f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n"
            "------END USER NKEY SEED------\n"
        )
