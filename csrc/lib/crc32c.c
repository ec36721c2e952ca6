/* Computes CRC-32C with the processor's instruction if it has one, and otherwise with tables. */
#include "crc32c.h"

#include <pthread.h>
#include <string.h>

#define REVERSED_POLYNOMIAL 0x82F63B78u

/* Row n gives the effect of a byte that has n more bytes after it. */
static uint32_t table[8][256];

static void fill_table(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int row = 0; row < 8; row++) {
            for (int bit = 0; bit < 8; bit++)
                crc = crc >> 1 ^ (crc & 1 ? REVERSED_POLYNOMIAL : 0);
            table[row][byte] = crc;
        }
    }
}

static uint32_t by_table(uint32_t crc, const unsigned char *bytes, size_t length) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_table);
    for (uint64_t word; length >= 8; bytes += 8, length -= 8) {
        memcpy(&word, bytes, 8);
        word ^= crc;
        crc = 0;
        for (int i = 0; i < 8; i++)
            crc ^= table[7 - i][word >> 8 * i & 255];
    }
    while (length--)
        crc = crc >> 8 ^ table[0][(crc ^ *bytes++) & 255];
    return crc;
}

/* The portable build uses the table, so that its tests cover that too. */
#if defined(__x86_64__) && !defined(PYOBSERVER_POSIX)
#define HAS_INSTRUCTION 1

__attribute__((target("sse4.2"))) static uint32_t
by_instruction(uint32_t crc, const unsigned char *bytes, size_t length) {
    uint64_t wide = crc;
    for (uint64_t word; length >= 8; bytes += 8, length -= 8) {
        memcpy(&word, bytes, 8);
        wide = __builtin_ia32_crc32di(wide, word);
    }
    for (crc = (uint32_t)wide; length; length--)
        crc = __builtin_ia32_crc32qi(crc, *bytes++);
    return crc;
}
#endif

uint32_t crc32c(uint32_t crc, const void *bytes, size_t length) {
#ifdef HAS_INSTRUCTION
    if (__builtin_cpu_supports("sse4.2"))
        return ~by_instruction(~crc, bytes, length);
#endif
    return ~by_table(~crc, bytes, length);
}
