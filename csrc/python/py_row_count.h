/* Counts a ledger's rows, and the losses that they tell of, without parsing them. */
#ifndef PYOBSERVER_PY_ROW_COUNT_H
#define PYOBSERVER_PY_ROW_COUNT_H

#include "py_module.h"

struct row_count {
    unsigned long long rows, missed;
};

/* A last line without its newline is not counted. */
struct row_count count_rows(const char *lines, size_t length);

#endif
