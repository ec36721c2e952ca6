"""The one list of the names that secrets go under, in events, requests and recordings."""

from __future__ import annotations

import functools
import re

# These may end a longer word, as in "PGPASSWORD". A space stands for any separator, or none.
ENDINGS = (
    *("api key", "access key", "private key", "secret key", "account key", "subscription key"),
    *("secret", "token", "password", "passwd", "passphrase", "credential", "credentials"),
)
# These must be whole words, or "OLDPWD" and "oauth" would count.
WORDS = ("auth", "jwt", "pwd")
# In a text, what follows these names is a scheme or a list, and not yet the secret.
HEADERS = ("authorization", "cookie", "cookie2")
# After one of these, a token or key only says where to go on from.
CURSORS = ("page", "next", "continuation", "idempotency")
# These name a credential among headers and settings, but ordinary data anywhere else.
_IN_REQUESTS = ("key", "signature", "assertion", "authentication", "bearer", "session", "sessionid")
_ALONE_IN_REQUESTS = ("sig", "code", "pass")


def _any_of(*names: str) -> str:
    return "|".join(names).replace(" ", "-?")


_NAME = re.compile(rf"(?:{_any_of(*ENDINGS, *HEADERS)}|(?:^|-)(?:{_any_of(*WORDS)}))\Z")
_NAME_IN_REQUEST = re.compile(
    rf"(?:{_any_of(*ENDINGS, *WORDS, *HEADERS, *_IN_REQUESTS)})(?:-|$)"
    rf"|^(?:{_any_of(*_ALONE_IN_REQUESTS)})$"
)
_PAGING = re.compile(rf"(?:{_any_of(*CURSORS)})-?(?:token|key)$")
_COUNTING = re.compile(r"(?:^|-)token-(?:ids?|counts?|limit|budget|usage)$")
_BETWEEN_WORDS = re.compile(r"(?<=[a-z])(?=[A-Z])|[_.\s]")
_LONGEST_ENDING = 32


@functools.lru_cache(maxsize=1024)
def is_secret(name: str) -> bool:
    """Whether a header, a query parameter or an argument of this name holds a credential."""
    words = _BETWEEN_WORDS.sub("-", name).lower()
    return bool(_NAME_IN_REQUEST.search(words)) and not (
        _PAGING.search(words) or _COUNTING.search(words)
    )


def is_secret_in_data(name: str) -> bool:
    """The same for a key of any data, where "key", "code" and "session" are everyday words."""
    return _ends_as_secret(name[-_LONGEST_ENDING:])


@functools.lru_cache(maxsize=1024)
def _ends_as_secret(ending: str) -> bool:
    words = _BETWEEN_WORDS.sub("-", ending).lower()
    return bool(_NAME.search(words)) and not _PAGING.search(words)
