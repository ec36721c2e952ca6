/* Tracks which runs are open in a host. */
#include "py_dispatch.h"

int track_run(Dispatcher *self, PyObject *context) {
    PyObject *run_id = context_slot(context, RUN_ID_SLOT);
    if (!PyUnicode_GET_LENGTH(run_id))
        return 0;
    if (!self->open_runs && !(self->open_runs = PyDict_New()))
        return -1;
    int status;
    if (shape_of(context)->role == RUN_START)
        status = PyDict_SetItem(self->open_runs, run_id, Py_None);
    else if ((status = PyDict_Contains(self->open_runs, run_id)) > 0)
        status = PyDict_DelItem(self->open_runs, run_id);
    PyObject *only_run = NULL;
    Py_ssize_t position = 0;
    if (PyDict_GET_SIZE(self->open_runs) == 1)
        PyDict_Next(self->open_runs, &position, &only_run, NULL);
    Py_XSETREF(self->only_run, Py_XNewRef(only_run));
    return status;
}
