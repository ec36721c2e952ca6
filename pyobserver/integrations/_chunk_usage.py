"""Counts the tokens of a stream whose chunks hold either running totals or increments."""

from __future__ import annotations

from pyobserver.integrations._model_call import Tokens


class ChunkUsage:
    """Frameworks add up the usage of all chunks, which is wrong if each holds the totals so far.

    A prompt is billed once, so a chunk that repeats the prompt's tokens holds totals. Groq,
    Perplexity and vLLM send such chunks. `before` is the sum of the chunks that went by unseen.
    """

    def __init__(self, before: Tokens = Tokens()) -> None:  # noqa: B008
        self.tokens = before
        self.has_totals = False
        self._last: Tokens | None = None

    def add(self, chunk: Tokens) -> None:
        if not any(chunk):
            return
        if self._repeats_prompt(chunk):
            self.has_totals = True
            # A provider may give a detail, such as the cached tokens, in only one chunk.
            pairs = zip(self._last or Tokens(), chunk, strict=True)
            chunk = self.tokens = Tokens(*(old if new is None else new for old, new in pairs))
        else:
            self.tokens = Tokens(*map(_sum, self.tokens, chunk))
        self._last = chunk

    def _repeats_prompt(self, chunk: Tokens) -> bool:
        if not (chunk.input_tokens and self.tokens.input_tokens):
            return False
        if (last := self._last) is None or chunk.input_tokens == last.input_tokens:
            return True
        # The prompt's total grows when the server runs a tool and reads its result.
        has_output_grown = (chunk.output_tokens or 0) >= (last.output_tokens or 0)
        return 0 < (last.input_tokens or 0) < chunk.input_tokens and has_output_grown


def _sum(first: int | None, second: int | None) -> int | None:
    return first if second is None else (first or 0) + second
