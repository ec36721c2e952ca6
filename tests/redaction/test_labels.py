"""Data that has become text is redacted as the data would be."""

import json
import random

import pytest

import pyobserver as po
from pyobserver.testing import EventLog

R = "[redacted]"
ODD = 'pä\\ss/"it\'s"-🙂'
REDACTOR = po.Redactor(values=[ODD], fields=["ssn", "Straße"])
WRITERS = {
    "json": json.dumps,
    "compact": lambda value: json.dumps(value, separators=(",", ":"), ensure_ascii=False),
    "indented": lambda value: json.dumps(value, indent=2),
    "repr": repr,
    "json in json": lambda value: json.dumps(json.dumps(value, indent=1)),
    "repr in json": lambda value: json.dumps(repr(value)),
    "json in repr": lambda value: repr(json.dumps(value)),
}


def nested(rng, leaves, depth=0):
    if depth > 3 or rng.random() < 0.4:
        return rng.choice(leaves)
    items = [nested(rng, leaves, depth + 1) for _ in range(rng.randrange(1, 4))]
    return items if rng.random() < 0.5 else dict(zip("abc", items, strict=False))


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_written_data_loses_what_the_data_does(write):
    rng = random.Random(0)
    for _ in range(200):
        name = rng.choice(["ssn", "SSN", "straße", "cookie", "credentials", "api_keys"])
        hidden = nested(rng, ["Zq81", 'a"Zq81', "a\\Zq81\\", "], Zq81: {", "é\nZq81"])
        value = {"before": "kept", name: hidden, "note": ODD, "after": ["kept"]}
        assert REDACTOR.text(write(value)) == write(REDACTOR.value(value))


@pytest.mark.parametrize(
    ("around", "secret"),
    [
        *(("Cookie: {}\nHost: a", "a=1; sid=Zq81"), ("Set-Cookie: {}", 'sid="Zq81"; Secure')),
        *((f"{name}={{}} run", "Zq81") for name in ("SESSION_COOKIE", "DB_PASS", "ssn", "--ssn")),
        *(("{{'password': b'{}'}}", "Zq81"), ("password=b'{}'", "Zq81"), ('token = f"{}"', "Zq81")),
        *(('password: str = "{}"', "Zq81"), ('secret = """{}"""', "Zq\n81")),
        *(('env["API_KEY"] = "{}"', "Zq81"), ('token = Secret("{}")', "Zq81")),
        *(('{{"password": {}}}', "123456"), ('{{"ssn": [{0}, {0}], "n": 1}}', "-1.5")),
        ("[(b'x-api-key', b'{}'), ('host', 'a')]", "Zq81"),
        ('{{"name": "DB_PASSWORD", "value": "{}"}}', "Zq81"),
        *(("DB_PASSWORD={} run", f"ab{mark}Zq81") for mark in "&;,\\"),
        *(("postgres://u:{}@h/db", f"a{mark}Zq81") for mark in "/@"),
        *((f"{scheme}:{{}}@h/db", "123/Zq81") for scheme in ("postgresql+psycopg://u", "redis://")),
        *(("amqp://u:{}@h", "1/a@Zq81"), ("https://u:{}@h/a", "123456/Zq81")),
        ("db:\n  password: {}\n  user: ada", "elephant horse's Zq81!"),
        ("[db]\nDB_PASSWORD = {} \nuser = ada", "elephant & Zq81"),
        *(("Passphrase: {}\r\nnext", "my old Zq81"), ("- ssh_passphrase: {}", "a b")),
        *((f"{start}passphrase: {{}}", "my old Zq81") for start in ("\ufeff", "a\r", "a\\n\\t")),
        *((f"{start} passphrase: {{}}", "my old Zq81") for start in "*>#"),
        *((f"{label} {{}}", "elephant") for label in ("**Password:**", "**Token**:", "`secret`:")),
        *(("http://u:{}@h", f"{start}Zq81") for start in ("12?", "12,", "it's")),
        ("passphrase:        {}", "my old      Zq81"),
        ('{{"out": "a\\npassword: {}\\nb", "n": "kept"}}', "elephant Zq81"),
        ("{{'out': 'passphrase: {}', 'n': 'kept'}}", "my old Zq81"),
        *(("The password: {} is wrong.", "elephant"), ("token: {} has expired", "abcdZq81")),
        ("ssn: {}\nage: 3", "078 05 1120"),
    ],
)
def test_a_labelled_value_goes_whole_however_it_is_cut(around, secret):
    text = around.format(secret)
    expected = around.format(R)
    assert REDACTOR.text(text) == expected
    host, log = po.ObserverHost(redact=REDACTOR), EventLog()
    host.register(log)
    with host.run() as run, run.turn() as turn:
        for character in text:
            turn.text(character)
    assert log.text == expected


@pytest.mark.parametrize(
    "text",
    [
        "Look for `-----BEGIN RSA PRIVATE " + "KEY-----` in it.\n\n" + "Then go on!\n" * 80,
        *("git push -u origin:main", "git push -f -u fork:main", "sort -u a:b"),
        *("http://localhost:8080/@ada", "My cookie: chocolate chip"),
        *("https://registry:4873/pkg@1.2.3", "postgres://h:5432/db?user=ada@h", "redis://h:6379/0"),
        *("    password: The user's own.", "    password: str | None", "passphrase: str"),
        *(f'{{"url":"http://h{port}","to":"ada@example.com"}}' for port in ("", ":8080")),
        *("['http://h:8080','ada@example.com']", "http://h:3000?to=ada@example.com"),
        *("passphrase: str | None = None", "passphrase: ${{ secrets.GPG }}"),
        *(f"postgres://db:5432/app{mark}ada@example.com" for mark in (",", ";by=", "&user=")),
        *('{"max_tokens": 1000, "page_token": "a", "my_ssn": "b"}', "Three secrets: patience"),
    ],
    ids=lambda text: text[:20],
)
def test_what_only_looks_like_a_secret_stays(text):
    assert REDACTOR.text(text) == text


@pytest.mark.parametrize("line", ["{}\n", "{}\\n", "  12\t{}\n", '"{}\\n" +\n', "app[1]: {}\n"])
def test_a_private_key_goes_however_its_lines_are_framed(line):
    lines = "-----BEGIN PRIVATE " + "KEY-----", "aB3dE6gH" * 8, "aB3d"
    assert "aB3d" not in REDACTOR.text("".join(map(line.format, lines)))
