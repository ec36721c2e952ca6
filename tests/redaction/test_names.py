import pytest

import pyobserver as po
from pyobserver.redaction.names import is_secret, is_secret_setting


@pytest.mark.parametrize(
    "name",
    [
        *("credentials", "jwt", "pwd", "X-Auth", "passphrase", "api_key", "apiKey", "dbPwd"),
        *("PGPASSWORD", "Authorization", "Set-Cookie", "client_secret", "access_token"),
        *("passPhrase", "userPassWord", "passWd", "secrets", "api_keys", "STRIPE_KEY"),
    ],
)
def test_rows_and_requests_know_the_same_names(name):
    assert is_secret(name)
    assert po.redact_secrets({"data": {name: "x"}}) == {"data": {name: "[redacted]"}}
    assert po.Redactor().value([{name: "x"}]) == [{name: "[redacted]"}]


@pytest.mark.parametrize(
    "name", ["token_ids", "max_tokens", "token_count", "page_token", "next_token", "author"]
)
def test_counts_and_cursors_are_no_secrets(name):
    assert not is_secret_setting(name)
    assert po.Redactor().value({name: 5}) == {name: 5}


@pytest.mark.parametrize("name", ["key", "code", "session_id", "signature", "OLDPWD"])
def test_everyday_words_name_a_secret_only_in_a_request(name):
    assert is_secret(name)
    assert po.Redactor().value({name: "x"}) == {name: "x"}
