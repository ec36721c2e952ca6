/* Lists a journal's folder in one call, since the names of its files are known only in C. */
#include "py_module.h"

#include "journal/files.h"

static int append_file(void *files, const char *name, enum file_role role, struct part_id id) {
    PyObject *file = Py_BuildValue("NiKK", PyUnicode_DecodeFSDefault(name), (int)role,
                                   (unsigned long long)id.serial, (unsigned long long)id.number);
    int status = file ? PyList_Append(files, file) : -1;
    Py_XDECREF(file);
    return status < 0 ? ENOMEM : 0;
}

static PyObject *list_journal(PyObject *Py_UNUSED(module), PyObject *folder) {
    const char *path = PyBytes_AsString(folder);
    PyObject *files = path ? PyList_New(0) : NULL;
    if (!files || !(errno = visit_files(path, append_file, files)))
        return files;
    if (!PyErr_Occurred())
        PyErr_SetFromErrno(PyExc_OSError);
    Py_DECREF(files);
    return NULL;
}

int add_journal(PyObject *module) {
    static PyMethodDef functions[] = {{"list_journal", list_journal, METH_O, NULL}, {0}};
    return PyModule_AddFunctions(module, functions);
}
