/* CRC-32C (Castagnoli), which x86-64 computes in hardware. */
#ifndef PYOBSERVER_CRC32C_H
#define PYOBSERVER_CRC32C_H

#include <stddef.h>
#include <stdint.h>

/* Pass 0 as `crc` to begin a checksum, or an earlier result to continue one. */
uint32_t crc32c(uint32_t crc, const void *bytes, size_t length);

#endif
