/* Converts a context into the dict that a row stores as its `data`. */
#include "py_payload.h"

#include "py_context.h"

/* events/payload.py gives these. `tags` has the name that rows use for each type of user event. */
static PyObject *tool_call_type, *verdict_type, *tags;

enum nesting { FLAT, TOOL_CALLS, USER_EVENT, VERDICT };

static struct {
    enum nesting nesting;
    PyObject *nested_name;
    PyObject *sparse; /* a dict of the defaults that are left out, or NULL */
} forms[MAX_KINDS];

static PyObject *match_args_name, *type_name, *value_name;

/* Adds the fields of one of our dataclasses to `data`, which it steals. */
static PyObject *with_fields(PyObject *data, PyObject *value) {
    PyObject *names = data ? PyObject_GetAttr(value, match_args_name) : NULL;
    Py_ssize_t count = names ? PyTuple_Size(names) : -1;
    bool has_failed = count < 0;
    for (Py_ssize_t i = 0; !has_failed && i < count; i++) {
        PyObject *name = PyTuple_GET_ITEM(names, i), *item = PyObject_GetAttr(value, name);
        has_failed = !item || PyDict_SetItem(data, name, item) < 0;
        Py_XDECREF(item);
    }
    Py_XDECREF(names);
    if (has_failed)
        Py_CLEAR(data);
    return data;
}

static PyObject *tool_calls_data(PyObject *calls) {
    PyObject *list = PySequence_List(calls);
    for (Py_ssize_t i = 0; list && i < PyList_GET_SIZE(list); i++) {
        PyObject *call = PyList_GET_ITEM(list, i);
        if (PyObject_TypeCheck(call, (PyTypeObject *)tool_call_type) &&
            (!(call = with_fields(PyDict_New(), call)) || PyList_SetItem(list, i, call) < 0))
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *user_event_data(PyObject *event, PyObject *inner_name) {
    PyObject *tag = PyDict_GetItem(tags, (PyObject *)Py_TYPE(event));
    if (!tag)
        return Py_NewRef(event);
    if (Py_EnterRecursiveCall(" in a user event"))
        return NULL;
    PyObject *data = with_fields(Py_BuildValue("{OO}", type_name, tag), event);
    PyObject *inner = data ? PyDict_GetItem(data, inner_name) : NULL;
    if (inner) {
        if (!(inner = user_event_data(inner, inner_name)) ||
            PyDict_SetItem(data, inner_name, inner) < 0)
            Py_CLEAR(data);
        Py_XDECREF(inner);
    }
    Py_LeaveRecursiveCall();
    return data;
}

static int flatten(PyObject *data, enum nesting nesting, PyObject *name) {
    PyObject *value = PyDict_GetItem(data, name);
    if (nesting == TOOL_CALLS)
        value = tool_calls_data(value);
    else if (nesting == USER_EVENT)
        value = user_event_data(value, name);
    else if ((PyObject *)Py_TYPE(value) == verdict_type)
        value = PyObject_GetAttr(value, value_name);
    else
        return 0;
    int status = value ? PyDict_SetItem(data, name, value) : -1;
    Py_XDECREF(value);
    return status;
}

static int omit_unset(PyObject *data, PyObject *sparse) {
    PyObject *name, *fallback;
    for (Py_ssize_t position = 0; PyDict_Next(sparse, &position, &name, &fallback);) {
        PyObject *value = PyDict_GetItem(data, name);
        int is_unset = value && Py_TYPE(value) == Py_TYPE(fallback)
                           ? PyObject_RichCompareBool(value, fallback, Py_EQ)
                           : 0;
        if (is_unset < 0 || (is_unset && PyDict_DelItem(data, name) < 0))
            return -1;
    }
    return 0;
}

PyObject *context_payload(PyObject *context) {
    int kind = shape_of(context)->index;
    PyObject *data = context_data(context);
    if (data && forms[kind].nesting &&
        flatten(data, forms[kind].nesting, forms[kind].nested_name) < 0)
        Py_CLEAR(data);
    if (data && forms[kind].sparse && omit_unset(data, forms[kind].sparse) < 0)
        Py_CLEAR(data);
    return data;
}

static PyObject *py_payload_of(PyObject *Py_UNUSED(module), PyObject *context) {
    return check_context(context) < 0 ? NULL : context_payload(context);
}

static int nest(const char *kind, enum nesting nesting, const char *name) {
    for (int i = 0; i < shape_count; i++)
        if (PyUnicode_CompareWithASCIIString(shapes[i].kind, kind) == 0) {
            Py_XSETREF(forms[i].nested_name, PyUnicode_InternFromString(name));
            if (!forms[i].nested_name)
                return -1;
            forms[i].nesting = nesting;
        }
    return 0;
}

static PyObject *describe_payloads(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *call, *verdict, *tag_of_type, *sparse_of_type;
    if (!PyArg_ParseTuple(args, "O!O!O!O!", &PyType_Type, &call, &PyType_Type, &verdict,
                          &PyDict_Type, &tag_of_type, &PyDict_Type, &sparse_of_type))
        return NULL;
    Py_XSETREF(tool_call_type, Py_NewRef(call));
    Py_XSETREF(verdict_type, Py_NewRef(verdict));
    Py_XSETREF(tags, Py_NewRef(tag_of_type));
    for (int i = 0; i < shape_count; i++)
        Py_XSETREF(forms[i].sparse,
                   Py_XNewRef(PyDict_GetItem(sparse_of_type, (PyObject *)shapes[i].type)));
    if (nest("response", TOOL_CALLS, "tool_calls") < 0 ||
        nest("user.event", USER_EVENT, "event") < 0 ||
        nest("gate.decision", VERDICT, "verdict") < 0)
        return NULL;
    Py_RETURN_NONE;
}

int add_payload(PyObject *module) {
    static PyMethodDef functions[] = {
        {"payload_of", py_payload_of, METH_O, NULL},
        {"describe_payloads", describe_payloads, METH_VARARGS, NULL},
        {0},
    };
    if (!(match_args_name = PyUnicode_InternFromString("__match_args__")) ||
        !(type_name = PyUnicode_InternFromString("type")) ||
        !(value_name = PyUnicode_InternFromString("_value_")))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
