/* Writes the text of a ledger row, with its own escaping of strings. */
#include "py_row_text.h"

#include <time.h>

#include "py_context.h"

/* The keys, punctuation, kind and numbers of a row never take more than this. */
#define ROW_OVERHEAD 256
#define LONGEST_ESCAPE 6

#define PUT(at, literal) ((char *)memcpy(at, literal, sizeof literal - 1) + sizeof literal - 1)

static inline char *put_text(char *at, struct text text) {
    return (char *)memcpy(at, text.bytes, text.length) + text.length;
}

static NOINLINE char *put_special(char *at, Py_UCS4 c) {
    static const char escaped[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    const char *found = c && c < 0x80 ? strchr(escaped, (int)c) : NULL;
    if (found) {
        *at++ = '\\';
        *at++ = letters[found - escaped];
    } else if (c < 0x20 || c == 0x85 || c == 0x2028 || c == 0x2029 || Py_UNICODE_IS_SURROGATE(c)) {
        at = PUT(at, "\\u");
        for (int shift = 12; shift >= 0; shift -= 4)
            *at++ = "0123456789abcdef"[c >> shift & 15];
    } else {
        int more = c < 0x800 ? 1 : c < 0x10000 ? 2 : 3;
        *at++ = (char)(0xFF80 >> more | c >> 6 * more);
        while (more--)
            *at++ = (char)(0x80 | (c >> 6 * more & 0x3F));
    }
    return at;
}

static inline char *put_character(char *at, Py_UCS4 c) {
    if (unlikely(c - 0x20 >= 0x60 || c == '"' || c == '\\'))
        return put_special(at, c);
    *at = (char)c;
    return at + 1;
}

/* Whether eight characters are all printable ASCII without a quote or a backslash. Subtracting
 * sets the top bit of a byte that is below what is subtracted. */
static inline bool needs_no_escape(const Py_UCS1 *characters) {
    const uint64_t ones = 0x0101010101010101;
    uint64_t word;
    memcpy(&word, characters, sizeof word);
    uint64_t quotes = (word ^ ones * '"') - ones, backslashes = (word ^ ones * '\\') - ones;
    return !((word | (word - ones * 0x20) | quotes | backslashes) & ones * 0x80);
}

/* Writes a string with JSON's escapes, but without its quotes. */
static inline char *put_string(char *at, PyObject *string) {
    int kind = PyUnicode_KIND(string);
    const void *data = PyUnicode_DATA(string);
    Py_ssize_t length = PyUnicode_GET_LENGTH(string);
    Py_ssize_t i = 0;
    if (likely(kind == PyUnicode_1BYTE_KIND)) {
        const Py_UCS1 *characters = data;
        for (; i + 8 <= length && needs_no_escape(characters + i); i += 8)
            at = put_text(at, (struct text){(const char *)characters + i, 8});
        for (; i < length; i++)
            at = put_character(at, characters[i]);
    }
    for (; i < length; i++)
        at = put_character(at, PyUnicode_READ(kind, data, i));
    return at;
}

static inline char *put_number(char *at, unsigned long long number, int least_digits) {
    char digits[20];
    int count = 0;
    for (; number || count < least_digits; number /= 10)
        digits[count++] = (char)('0' + number % 10);
    while (count)
        *at++ = digits[--count];
    return at;
}

static inline char *put_time(char *at, long long time_ns) {
    static time_t known_second = -1;
    static char second_text[20];
    time_t second = time_ns / 1000000000;
    if (unlikely(second != known_second)) {
        struct tm parts;
        strftime(second_text, sizeof second_text, "%Y-%m-%dT%H:%M:%S", gmtime_r(&second, &parts));
        known_second = second;
    }
    at = PUT(at, second_text);
    *at++ = '.';
    return put_number(at, (unsigned long long)(time_ns % 1000000000 / 1000), 6);
}

size_t row_size_bound(PyObject *context, Py_ssize_t producer_length, PyObject *data) {
    Py_ssize_t characters = producer_length +
                            PyUnicode_GET_LENGTH(context_slot(context, RUN_ID_SLOT)) +
                            (data ? 0 : PyUnicode_GET_LENGTH(context_slot(context, DELTA_SLOT)));
    return (size_t)(ROW_OVERHEAD + LONGEST_ESCAPE * characters +
                    (data ? PyBytes_GET_SIZE(data) : 0));
}

void put_row(struct buffer *rows, const Envelope *seen, PyObject *data) {
    char *at = rows->bytes + rows->length;
    int32_t turn = turn_number(context_slot(seen->event, TURN_SLOT));
    at = put_number(PUT(at, "{\"v\":1,\"seq\":"), (unsigned long long)seen->stamp.seq, 1);
    at = put_time(PUT(at, ",\"ts\":\""), seen->stamp.time_ns);
    at = put_string(PUT(at, "Z\",\"producer\":\""), seen->producer);
    at = put_string(PUT(at, "\",\"run_id\":\""), context_slot(seen->event, RUN_ID_SLOT));
    at = PUT(at, "\",\"turn\":");
    at = turn == RECORD_NO_TURN ? PUT(at, "null") : put_number(at, (unsigned)turn, 1);
    at = put_string(PUT(at, ",\"kind\":\""), shape_of(seen->event)->kind);
    at = PUT(at, "\",\"data\":");
    if (data) {
        at = put_text(at, (struct text){PyBytes_AS_STRING(data), (size_t)PyBytes_GET_SIZE(data)});
    } else {
        at = put_string(PUT(at, "{\"delta\":\""), context_slot(seen->event, DELTA_SLOT));
        at = PUT(at, "\"}");
    }
    rows->length = (size_t)(PUT(at, "}\n") - rows->bytes);
}

static bool has_sequence(struct text json, const char *sequence, size_t length) {
    const char *stop = json.bytes + json.length, *at = json.bytes;
    for (; (at = memchr(at, sequence[length - 1], (size_t)(stop - at))); at++)
        if ((size_t)(at + 1 - json.bytes) >= length && !memcmp(at + 1 - length, sequence, length))
            return true;
    return false;
}

bool has_line_break(struct text json) {
    return has_sequence(json, "\xC2\x85", 2) || has_sequence(json, "\xE2\x80\xA8", 3) ||
           has_sequence(json, "\xE2\x80\xA9", 3);
}
