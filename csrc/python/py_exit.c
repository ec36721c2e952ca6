/* The `__exit__` that a `with` statement holds. It ends its span even if it is never called.
 *
 * A signal's exception can come just after `__enter__` has returned (3.14) or just before
 * `__exit__` is called (3.10), where the `with` does not cover it. The interpreter then frees the
 * bound `__exit__` while that exception is being raised, and the span is ended there. */
#include "py_finaliser.h"
#include "py_span.h"

#include <frameobject.h>
#include <opcode.h>

#if PY_VERSION_HEX >= 0x030E0000
#define LOOKS_UP_EXIT LOAD_SPECIAL
#elif PY_VERSION_HEX >= 0x030B0000
#define LOOKS_UP_EXIT BEFORE_WITH
#else
#define LOOKS_UP_EXIT SETUP_WITH
#define PyCode_GetCode(code) Py_NewRef((code)->co_code)
#define PyFrame_GetLasti(frame) ((frame)->f_lasti * 2)
#define PyFrame_GetGenerator(frame) Py_XNewRef((frame)->f_gen)
#endif

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    Span *span;
    PyObject *generator; /* a weak reference to the generator that runs the `with`, or NULL */
    bool is_due;
} Exit;

static PyTypeObject *exit_type;

static void leave(Span *span, PyObject *error, PyObject **to_raise) {
    span_leave(span, error, to_raise);
    if (is_run(span))
        scope_leave((Run *)span);
}

PyObject *span_exit(Span *self, FASTCALL_PARAMETERS) {
    static const struct signature signature = {"__exit__", 3, 3, {"kind", "error", "traceback"}};
    PyObject *values[3] = {0}, *to_raise = NULL;
    if (bind_arguments(&signature, args, count, keywords, values) < 0)
        return NULL;
    leave(self, values[1], &to_raise);
    return none_or_raise(to_raise);
}

void span_leave_by_raised_exception(Span *span) {
    PyObject *type, *error, *traceback, *to_raise = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    leave(span, error, &to_raise);
    Py_XDECREF(to_raise);
    PyErr_Restore(type, error, traceback);
}

/* Returns whether the generator is being closed by its finaliser, for Python clears its weak
 * references first. Nothing else tells that from a call of `close`, whose events must not be
 * held. */
static bool was_dropped(PyObject *reference) {
    return ((PyWeakReference *)reference)->wr_object == Py_None;
}

static NOINLINE PyObject *exit_as_finaliser(Exit *self, PyObject *error) {
    Py_CLEAR(self->generator);
    PyObject *result = PyObject_CallMethod((PyObject *)self->span, "_holding_events", "OOOO", self,
                                           Py_None, error, Py_None);
    if (!result && self->is_due) {
        self->is_due = false;
        enter_finaliser();
        span_leave_by_raised_exception(self->span);
        leave_finaliser();
    }
    return result;
}

static PyObject *call_exit(PyObject *object, PyObject *const *args, size_t flagged_count,
                           PyObject *keywords) {
    Exit *self = (Exit *)object;
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    if (unlikely(self->generator && was_dropped(self->generator)) && count == 3 &&
        !is_in_finaliser() && Py_IsInitialized())
        return exit_as_finaliser(self, args[1]);
    self->is_due = false;
    return span_exit(self->span, args, count, keywords);
}

/* Returns 1 if the frame is entering a `with`, 0 if not, and -1 after an error. */
static int is_at_with(PyFrameObject *frame, PyCodeObject *code) {
    PyObject *bytes = PyCode_GetCode(code);
    if (!bytes)
        return -1;
    int place = PyFrame_GetLasti(frame);
    bool is = place >= 0 && (unsigned char)PyBytes_AS_STRING(bytes)[place] == LOOKS_UP_EXIT;
    Py_DECREF(bytes);
    return is;
}

static PyObject *new_exit(Span *span, PyFrameObject *frame, PyCodeObject *code) {
    /* Async generators are left out, since the event loop closes them at a safe moment. */
    PyObject *generator =
        code->co_flags & (CO_GENERATOR | CO_COROUTINE) ? PyFrame_GetGenerator(frame) : NULL;
    PyObject *reference = generator ? PyWeakref_NewRef(generator, NULL) : NULL;
    Exit *self = generator && !reference ? NULL : PyObject_GC_New(Exit, exit_type);
    Py_XDECREF(generator);
    if (!self) {
        Py_XDECREF(reference);
        return NULL;
    }
    self->call = call_exit;
    self->span = (Span *)Py_NewRef(span);
    self->generator = reference;
    self->is_due = true;
    PyObject_GC_Track(self);
    return (PyObject *)self;
}

/* Only a `with` statement gets the special `__exit__`. Other code gets an ordinary method, which it
 * may drop without ending the span. */
PyObject *bind_exit(PyObject *method, PyObject *object, PyObject *type) {
    PyFrameObject *frame =
        object && PyObject_TypeCheck(object, span_type) ? PyEval_GetFrame() : NULL;
    if (!frame)
        return bind_method(method, object, type);
    PyCodeObject *code = PyFrame_GetCode(frame);
    int is_with = is_at_with(frame, code);
    PyObject *bound = is_with > 0    ? new_exit((Span *)object, frame, code)
                      : is_with == 0 ? bind_method(method, object, type)
                                     : NULL;
    Py_DECREF(code);
    return bound;
}

static int exit_traverse(Exit *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->span);
    Py_VISIT(self->generator);
    return 0;
}

static void exit_dealloc(Exit *self) {
    PyObject_GC_UnTrack(self);
    if (unlikely(self->is_due) && PyErr_Occurred())
        span_leave_by_raised_exception(self->span);
    Py_DECREF(self->span);
    Py_XDECREF(self->generator);
    PyObject_GC_Del(self);
    Py_DECREF(exit_type);
}

/* Python code can get from a frame to its generator or coroutine only from 3.14 on. */
static PyObject *generator_of(PyObject *Py_UNUSED(module), PyObject *frame) {
    PyObject *generator =
        PyFrame_Check(frame) ? PyFrame_GetGenerator((PyFrameObject *)frame) : NULL;
    return generator ? generator : Py_NewRef(Py_None);
}

int add_exit(PyObject *module) {
    static PyMemberDef members[] = {
        {"__vectorcalloffset__", T_PYSSIZET, offsetof(Exit, call), READONLY, NULL},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_dealloc, exit_dealloc},
        {Py_tp_traverse, exit_traverse},
        {Py_tp_call, PyVectorcall_Call},
        {Py_tp_members, members},
        {0, NULL},
    };
    static PyType_Spec spec = {"pyobserver._core.Exit", sizeof(Exit), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC |
                                   Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_DISALLOW_INSTANTIATION |
                                   Py_TPFLAGS_IMMUTABLETYPE,
                               slots};
    static PyMethodDef functions[] = {{"generator_of", generator_of, METH_O, NULL}, {0}};
    return (exit_type = add_type(module, &spec)) ? PyModule_AddFunctions(module, functions) : -1;
}
