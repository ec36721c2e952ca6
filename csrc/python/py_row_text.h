/* Spells a ledger row, byte for byte as `ObservedEvent.to_json` does. Runs no Python. */
#ifndef PYOBSERVER_PY_ROW_TEXT_H
#define PYOBSERVER_PY_ROW_TEXT_H

#include "py_envelope.h"

#include "buffer.h"

/* The most bytes that `put_row` adds. `data` is JSON, or NULL for a delta. */
size_t row_size_bound(PyObject *context, Py_ssize_t producer_length, PyObject *data);

/* The caller must have reserved the room. The envelope must have no `missed`, and not be
 * truncated. */
void put_row(struct buffer *rows, const Envelope *seen, PyObject *data);

/* Whether JSON has a character at which some editors end a line. A row must escape those. */
bool has_line_break(struct text json);

#endif
