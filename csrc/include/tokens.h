/* The token ids and log probabilities that stand before the text of a delta: a word for each. */
#ifndef PYOBSERVER_TOKENS_H
#define PYOBSERVER_TOKENS_H

#include <math.h>

#include "record.h"

/* The lower half of a word is the id and this bit, and the upper half is the log probability. */
#define TOKEN_HAS_NEXT (UINT64_C(1) << 31)
#define TOKEN_MAX_ID INT32_MAX
#define TOKEN_NO_LOGPROB (UINT64_C(0x7FC00000) << 32) /* a NaN */

struct tokens {
    const uint64_t *words;
    size_t count;
    bool has_ids;
};

/* Returns -1 if the producer gave only log probabilities. */
static inline int32_t token_id(struct tokens tokens, size_t index) {
    return tokens.has_ids ? (int32_t)(tokens.words[index] & TOKEN_MAX_ID) : -1;
}

/* Returns NaN if the token has none. */
static inline float token_logprob(struct tokens tokens, size_t index) {
    uint32_t bits = (uint32_t)(tokens.words[index] >> 32);
    float logprob;
    memcpy(&logprob, &bits, sizeof logprob);
    return logprob;
}

static inline bool tokens_have_logprobs(struct tokens tokens) {
    for (size_t i = 0; i < tokens.count; i++)
        if (!isnan(token_logprob(tokens, i)))
            return true;
    return false;
}

static inline uint64_t token_with_logprob(uint64_t word, float logprob) {
    uint32_t bits;
    memcpy(&bits, &logprob, sizeof bits);
    return (uint32_t)word | (uint64_t)bits << 32;
}

/* Returns the flags for a record whose payload starts with these tokens. */
static inline uint8_t tokens_flags(struct tokens tokens) {
    return !tokens.count ? 0 : tokens.has_ids ? RECORD_TOKEN_FLAGS : RECORD_TOKENS;
}

/* Take the tokens off the payload of a record with those flags, which leaves its text. It returns
 * false if the payload ends inside them. */
static inline bool tokens_take(uint8_t flags, struct text *payload, struct tokens *tokens) {
    *tokens = (struct tokens){(const uint64_t *)payload->bytes, 0, flags & RECORD_TOKEN_IDS};
    for (bool has_next = flags & RECORD_TOKENS; has_next;
         payload->bytes += 8, payload->length -= 8) {
        if (unlikely(payload->length < 8))
            return false;
        has_next = tokens->words[tokens->count++] & TOKEN_HAS_NEXT;
    }
    return true;
}

#endif
