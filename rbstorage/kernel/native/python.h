/* The few parts of Python's stable ABI that the bindings use.
 *
 * They are declared here so that building needs no Python headers, and so that one library serves
 * every version. Objects stay opaque, and the interpreter supplies the functions at load time. */
#ifndef RBSTORAGE_PYTHON_H
#define RBSTORAGE_PYTHON_H

#include <stddef.h>

typedef struct PyObject PyObject;
typedef struct PyThreadState PyThreadState;

typedef struct {
    void *buf;
    PyObject *obj;
    ptrdiff_t len, itemsize;
    int readonly, ndim;
    char *format;
    ptrdiff_t *shape, *strides, *suboffsets;
    void *internal;
} Py_buffer;

typedef struct {
    const char *name;
    PyObject *(*function)(PyObject *self, PyObject *arguments);
    int flags;
    const char *doc;
} PyMethodDef;

enum { PyBUF_WRITABLE = 1, PyBUF_STRIDES = 0x18, PyBUF_READ = 0x100, METH_VARARGS = 1 };

extern PyObject _Py_NoneStruct, PyTuple_Type, PyList_Type, *PyExc_ValueError;
#define Py_None (&_Py_NoneStruct)

void Py_IncRef(PyObject *);
void Py_DecRef(PyObject *);
int PyArg_ParseTuple(PyObject *, const char *, ...);
PyObject *Py_BuildValue(const char *, ...);
PyObject *PyErr_Occurred(void);
PyObject *PyErr_NoMemory(void);
void PyErr_SetString(PyObject *, const char *);
PyThreadState *PyEval_SaveThread(void);
void PyEval_RestoreThread(PyThreadState *);

int PyObject_GetBuffer(PyObject *, Py_buffer *, int);
int PyObject_CheckBuffer(PyObject *);
void PyBuffer_Release(Py_buffer *);
PyObject *PyObject_CallFunctionObjArgs(PyObject *, ...);
PyObject *PyMemoryView_FromMemory(char *, ptrdiff_t, int);
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *);
PyObject *PyCapsule_New(void *, const char *, void (*)(PyObject *));
void *PyCapsule_GetPointer(PyObject *, const char *);

PyObject *PyBytes_FromStringAndSize(const char *, ptrdiff_t);
int PyBytes_AsStringAndSize(PyObject *, char **, ptrdiff_t *);
PyObject *PyDict_New(void);
PyObject *PyDict_GetItemString(PyObject *, const char *);
int PyDict_SetItemString(PyObject *, const char *, PyObject *);
PyObject *PyList_New(ptrdiff_t);
ptrdiff_t PyList_Size(PyObject *);
PyObject *PyList_GetItem(PyObject *, ptrdiff_t);
int PyList_Append(PyObject *, PyObject *);
long long PyLong_AsLongLong(PyObject *);
void *PyLong_AsVoidPtr(PyObject *);
PyObject *PyLong_FromSsize_t(ptrdiff_t);
ptrdiff_t PyTuple_Size(PyObject *);
PyObject *PyTuple_GetItem(PyObject *, ptrdiff_t);

#endif
