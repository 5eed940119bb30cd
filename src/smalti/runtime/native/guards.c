/* Checks that what a trace read is unchanged. kernel/guards/steps.py writes the steps, and says what they mean.
 *
 * A step fetches one object, mostly from that of an earlier step, and compares it with what the trace saw. */
#include "tensors.h"

enum Fetch { CONSTANT, ARGUMENT, ENTRY, ITEM, ATTRIBUTE, CALL, SOURCE };
enum Test { ANYTHING, ABSENT, SAME, TYPE, VALUE, LENGTH, ALIAS };

/* The objects belong to the guards, or are weakly referred to by them. */
typedef struct {
    int64_t fetch, source, index;
    PyObject *key;
    int64_t test, number;
    PyObject *expected;
} Step;

static bool is_equal(PyObject *value, PyObject *expected);

static bool are_items_equal(PyObject *value, PyObject *expected) {
    bool is_list = PyList_CheckExact(value);
    Py_ssize_t (*size)(PyObject *) = is_list ? PyList_Size : PyTuple_Size;
    PyObject *(*item)(PyObject *, Py_ssize_t) = is_list ? PyList_GetItem : PyTuple_GetItem;
    for (Py_ssize_t i = 0; Py_SIZE(value) == Py_SIZE(expected) && i < Py_SIZE(expected); i++) {
        PyObject *left = item(value, i), *right = item(expected, i);
        if (left != right && !is_equal(left, right)) return false;
    }
    return size(value) == size(expected);
}

static bool are_entries_equal(PyObject *value, PyObject *expected) {
    PyObject *left[2], *right[2];
    Py_ssize_t here = 0, there = 0;
    while (PyDict_Next(expected, &there, &right[0], &right[1]))
        if (!PyDict_Next(value, &here, &left[0], &left[1]) || !is_equal(left[0], right[0]) || !is_equal(left[1], right[1]))
            return false;
    return PyDict_Size(value) == PyDict_Size(expected);
}

static bool have_one_repr(PyObject *value, PyObject *expected) {
    PyObject *left = PyObject_Repr(value), *right = left ? PyObject_Repr(expected) : NULL;
    bool same = right && PyObject_RichCompareBool(left, right, Py_EQ) > 0;
    Py_XDECREF(left), Py_XDECREF(right);
    return same;
}

/* Equal at every depth in type too, and in the sign of a zero. It may leave an exception. */
static bool is_equal(PyObject *value, PyObject *expected) {
    if (value == expected) return true;
    if (Py_TYPE(value) != Py_TYPE(expected)) return false;
    if (PyFloat_CheckExact(value)) {
        double left = PyFloat_AsDouble(value), right = PyFloat_AsDouble(expected);
        return !memcmp(&left, &right, sizeof left);
    }
    Py_INCREF(value);
    bool equal;
    if (PyList_CheckExact(value) || PyTuple_Check(value)) equal = are_items_equal(value, expected);
    else if (PyDict_CheckExact(value)) equal = are_entries_equal(value, expected);
    else
        equal = PyObject_RichCompareBool(value, expected, Py_EQ) > 0 &&
                (PyLong_Check(value) || PyUnicode_Check(value) || PyBytes_Check(value) || have_one_repr(value, expected));
    Py_DECREF(value);
    return equal;
}

static PyObject *fetch(const Step *step, PyObject *source, PyObject *arguments, PyObject *keywords) {
    switch (step->fetch) {
    case CONSTANT: return Py_NewRef(step->key);
    case ARGUMENT:
        if (step->index >= 0 && step->index < Py_SIZE(arguments)) return Py_NewRef(PyTuple_GetItem(arguments, step->index));
        PyObject *named = PyDict_GetItemWithError(keywords, step->key);
        return Py_XNewRef(named ? named : source);
    case ENTRY: return Py_XNewRef(PyDict_GetItemWithError(source, step->key));
    case ITEM: return Py_XNewRef(PyList_Check(source) ? PyList_GetItem(source, step->index) : PyTuple_GetItem(source, step->index));
    case ATTRIBUTE: return PyObject_GetAttr(source, step->key);
    case SOURCE: return Py_NewRef(source);
    }
    return PyObject_CallFunctionObjArgs(step->key, source, NULL);
}

static bool passes(const Step *step, PyObject *value, PyObject *const *fetched) {
    if (!value) return step->test == ABSENT;
    switch (step->test) {
    case SAME: return value == step->expected;
    case TYPE: return (PyObject *)Py_TYPE(value) == step->expected;
    case VALUE: return is_equal(value, step->expected);
    case LENGTH: return PyObject_Size(value) == step->number;
    case ALIAS: return value == fetched[step->number];
    }
    return step->test == ANYTHING;
}

/* An Exception only means that there is no such value. */
static bool is_interrupted(void) {
    if (!PyErr_Occurred()) return false;
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return true;
    PyErr_Clear();
    return false;
}

/* `guards` is (the steps, a list that is empty while all that they weakly refer to is alive, ...). */
int check_guards(PyObject *guards, PyObject *arguments, PyObject *keywords) {
    PyObject *table = PyTuple_GetItem(guards, 0), *expired = table ? PyTuple_GetItem(guards, 1) : NULL;
    if (!expired) return -1;
    if (!PyBytes_CheckExact(table) || !PyList_CheckExact(expired)) return PyErr_Format(PyExc_TypeError, "these are no guards"), -1;
    const Step *steps = (const Step *)PyBytes_AsString(table);
    Py_ssize_t count = Py_SIZE(table) / sizeof(Step), done = 0;
    PyObject *few[256], **fetched = count <= 256 ? few : malloc(count * sizeof *fetched);
    if (!fetched) return PyErr_NoMemory(), -1;
    int holds = !Py_SIZE(expired);
    while (holds > 0 && done < count) {
        const Step *step = &steps[done];
        PyObject *value = fetched[done++] = fetch(step, step->source < 0 ? NULL : fetched[step->source], arguments, keywords);
        if (!value && is_interrupted()) holds = -1;
        else if (!passes(step, value, fetched)) holds = -is_interrupted();
        else holds = !Py_SIZE(expired);
    }
    while (done--) Py_XDECREF(fetched[done]);
    if (fetched != few) free(fetched);
    return holds;
}

/* guards_hold(guards, arguments, keywords) */
PyObject *guards_hold(PyObject *Py_UNUSED(module), PyObject *const *given, Py_ssize_t count) {
    if (count != 3 || !PyTuple_Check(given[1]) || !PyDict_Check(given[2]))
        return PyErr_Format(PyExc_TypeError, "guards_hold takes guards, a tuple and a dict");
    int holds = check_guards(given[0], given[1], given[2]);
    return holds < 0 ? NULL : PyBool_FromLong(holds);
}
