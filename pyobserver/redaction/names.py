"""The one list of the names that secrets go under, in events, requests and recordings."""

from __future__ import annotations

import functools
import re

# These may end a longer word, as in "PGPASSWORD". A space stands for any separator, or none.
ENDINGS = (
    *("api key", "access key", "private key", "secret key", "account key", "subscription key"),
    "secret key base",
    *("secret", "token", "password", "passwd", "passphrase", "credential", "credentials"),
)
# These must be whole words, or "OLDPWD" and "oauth" would count.
WORDS = ("auth", "jwt", "pwd")
# "tokens" alone is left out, since it is usually a count.
PLURALS = (
    *(f"{name}s" for name in ENDINGS if name.endswith(("key", "secret", "password", "phrase"))),
    *("api tokens", "access tokens", "auth tokens", "refresh tokens", "cookies"),
)
# In a text, what follows these names is a scheme or a list, and not yet the secret.
HEADERS = ("authorization", "cookie", "cookie2")
# These end the name of a variable in capitals. "first_pass" and "sort_key" are ordinary data.
IN_CAPITALS = ("_PASS", "_KEY")
# In data, only these tokens are known to be harmless: they just say which page comes next.
CURSOR = "(?:page_?|next_)token"
# These name a credential among headers and settings, but ordinary data anywhere else.
_IN_REQUESTS = ("key", "signature", "assertion", "authentication", "bearer", "session", "sessionid")
_ALONE_IN_REQUESTS = ("sig", "code", "pass")


def any_of(*names: str) -> str:
    return "|".join(names).replace(" ", "[-_. ]?")


_ENDING = re.compile(rf"(?:{any_of(*ENDINGS, *PLURALS, *HEADERS)})\Z", re.IGNORECASE)
_LAST_WORD = re.compile(rf"(?:^|-)(?:{any_of(*WORDS)})\Z")
_CURSOR = re.compile(rf"{CURSOR}\Z", re.IGNORECASE)
_NAME_IN_REQUEST = re.compile(
    rf"(?:{any_of(*ENDINGS, *WORDS, *HEADERS, *_IN_REQUESTS)})(?:-|$)"
    rf"|^(?:{any_of(*_ALONE_IN_REQUESTS)})$"
)
# These are not secret. A recording needs them to tell the pages of a listing apart.
_PAGING = re.compile(r"(?:page|next|continuation|idempotency)-?(?:token|key)$")
_COUNTING = re.compile(r"(?:^|-)token-(?:ids?|counts?|limit|budget|usage)$")
_BETWEEN_WORDS = re.compile(r"(?<=[a-z])(?=[A-Z])|[_.\s]")
_LONGEST_ENDING = 32


def _words(name: str) -> str:
    return _BETWEEN_WORDS.sub("-", name).lower()


@functools.lru_cache(maxsize=1024)
def is_secret(name: str) -> bool:
    """Whether a header or a query parameter of this name holds a credential."""
    words = _words(name)
    return bool(_NAME_IN_REQUEST.search(words) or _ENDING.search(name)) and not _PAGING.search(
        words
    )


def is_secret_setting(name: str) -> bool:
    """As `is_secret`, for an argument of a model call, where "token_ids" is not a credential."""
    return is_secret(name) and not _COUNTING.search(_words(name))


def is_secret_in_data(name: str) -> bool:
    """As `is_secret`, for a key of any data, where "key", "code" and "session" are harmless."""
    return _ends_as_secret(name[-_LONGEST_ENDING:])


@functools.lru_cache(maxsize=1024)
def _ends_as_secret(ending: str) -> bool:
    if ending.endswith(IN_CAPITALS) or _LAST_WORD.search(_words(ending)):
        return True
    return bool(_ENDING.search(ending)) and not _CURSOR.search(ending)
