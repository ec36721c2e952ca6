/* A method that runs as C, but shows a Python function (its face) to code that inspects it.
 *
 * `unittest.mock` and `weakref.WeakMethod` work only with Python functions. But a real Python
 * function could be interrupted before it reaches C, and an end event would then be lost. */
#include "py_method.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *native;
    PyObject *face;
    PyObject *weak_references;
} Method;

static PyTypeObject *method_type, *exit_method_type;

bool check_shortcut(struct shortcut *shortcut) {
    PyObject *found = _PyType_Lookup(*shortcut->class, *shortcut->name);
    if (found && Py_IS_TYPE(found, method_type))
        found = ((Method *)found)->native;
    if (!found || !Py_IS_TYPE(found, &PyMethodDescr_Type) || PyDescr_NAME(found) != *shortcut->name)
        return false;
    shortcut->version = (*shortcut->class)->tp_version_tag;
    return true;
}

static PyObject *call_method(PyObject *self, PyObject *const *args, size_t count,
                             PyObject *keywords) {
    PyObject *native = ((Method *)self)->native;
    return ((PyMethodDescrObject *)native)->vectorcall(native, args, count, keywords);
}

PyObject *bind_method(PyObject *self, PyObject *object, PyObject *Py_UNUSED(type)) {
    return object && object != Py_None ? PyMethod_New(self, object) : Py_NewRef(self);
}

static PyObject *method_getattr(Method *self, PyObject *name) {
    static const char *const own[] = {"__call__", "__get__", "__reduce__", "__reduce_ex__"};
    for (size_t i = 0; PyUnicode_Check(name) && i < sizeof own / sizeof *own; i++)
        if (PyUnicode_CompareWithASCIIString(name, own[i]) == 0)
            return PyObject_GenericGetAttr((PyObject *)self, name);
    return PyObject_GetAttr(self->face, name);
}

static PyObject *method_repr(Method *self) {
    return PyObject_Repr(self->face);
}

static PyObject *method_reduce(Method *self, PyObject *Py_UNUSED(unused)) {
    return PyObject_GetAttrString(self->face, "__qualname__");
}

static int method_traverse(Method *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->native);
    Py_VISIT(self->face);
    return 0;
}

static int method_release(PyObject *object) {
    Method *self = (Method *)object;
    Py_CLEAR(self->native);
    Py_CLEAR(self->face);
    return 0;
}

static void method_dealloc(PyObject *self) {
    PyObject_GC_UnTrack(self);
    PyObject_ClearWeakRefs(self);
    dealloc_by_clearing(self, method_release);
}

static PyObject *with_face(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *native, *face;
    if (!PyArg_ParseTuple(args, "O!O!", &PyMethodDescr_Type, &native, &PyFunction_Type, &face))
        return NULL;
    bool is_exit = PyUnicode_CompareWithASCIIString(PyDescr_NAME(native), "__exit__") == 0;
    Method *self = (Method *)PyType_GenericAlloc(is_exit ? exit_method_type : method_type, 0);
    if (!self)
        return NULL;
    self->call = call_method;
    self->native = Py_NewRef(native);
    self->face = Py_NewRef(face);
    return (PyObject *)self;
}

static PyTypeObject *add_method_type(PyObject *module, const char *name, descrgetfunc bind,
                                     unsigned int flags) {
    static PyMemberDef members[] = {
        {"__vectorcalloffset__", T_PYSSIZET, offsetof(Method, call), READONLY, NULL},
        {"__weaklistoffset__", T_PYSSIZET, offsetof(Method, weak_references), READONLY, NULL},
        {0},
    };
    static PyMethodDef methods[] = {{"__reduce__", METHOD(method_reduce), METH_NOARGS, NULL}, {0}};
    PyType_Slot slots[] = {
        {Py_tp_dealloc, method_dealloc},
        {Py_tp_traverse, method_traverse},
        {Py_tp_call, PyVectorcall_Call},
        {Py_tp_descr_get, bind},
        {Py_tp_getattro, method_getattr},
        {Py_tp_repr, method_repr},
        {Py_tp_members, members},
        {Py_tp_methods, methods},
        {0, NULL},
    };
    PyType_Spec spec = {name, sizeof(Method), 0,
                        flags | Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC |
                            Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_DISALLOW_INSTANTIATION |
                            Py_TPFLAGS_IMMUTABLETYPE,
                        slots};
    return add_type(module, &spec);
}

int add_method(PyObject *module) {
    static PyMethodDef functions[] = {{"with_face", with_face, METH_VARARGS, NULL}, {0}};
    /* The flag lets the interpreter skip binding, which `__exit__` must not allow. */
    if (!(method_type = add_method_type(module, "pyobserver._core.Method", bind_method,
                                        Py_TPFLAGS_METHOD_DESCRIPTOR)) ||
        !(exit_method_type = add_method_type(module, "pyobserver._core.ExitMethod", bind_exit, 0)))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
