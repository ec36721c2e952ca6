/* Deletes the oldest parts of a folder. Any number of producers may do so at once. */
#ifndef PYOBSERVER_JOURNAL_RETENTION_H
#define PYOBSERVER_JOURNAL_RETENTION_H

#include "journal/files.h"

/* Either limit may be 0 for none. It returns how many producers are not sealed. */
uint64_t retention_enforce(const char *folder, uint64_t max_bytes, int64_t max_age_ns);

/* Seal a dead producer whose ring is gone, at the length that its files have. */
int journal_seal_as_stored(const char *folder, uint64_t serial);

#endif
