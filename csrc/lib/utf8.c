/* Checks for well-formed UTF-8, as table 3-7 of the Unicode standard defines it. */
#include "utf8.h"

#include <string.h>

bool utf8_mend(unsigned char *bytes, size_t length) {
    for (size_t at = 0, size; at < length; at += size) {
        unsigned char lead = bytes[at];
        size = lead < 0x80 ? 1 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
        if (size == 1)
            continue;
        if (lead < 0xC2 || lead > 0xF4 || size > length - at)
            return false;
        for (size_t i = 1; i < size; i++)
            if ((bytes[at + i] & 0xC0) != 0x80)
                return false;
        unsigned char second = bytes[at + 1];
        if ((lead == 0xE0 && second < 0xA0) || (lead == 0xF0 && second < 0x90) ||
            (lead == 0xF4 && second > 0x8F))
            return false;
        if (lead == 0xED && second > 0x9F)
            memcpy(bytes + at, "\xEF\xBF\xBD", 3);
    }
    return true;
}
