/* bpe.c as a Python module. Python owns all the memory, and this checks its sizes. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "bpe.h"

enum { RULES, CHARACTERS, RANKS, TRIE, MERGED, ADDED, CACHE, TEXT, STARTS, IDS, ENDS, BUFFERS };

static const size_t ALIGNMENTS[BUFFERS] = {4, 8, 8, 8, 4, 4, 8, 1, 8, 4, 8};

static Map map_of(const Py_buffer *buffer) { return (Map){buffer->buf, buffer->len / 8 - 1}; }

/* Return what is wrong with the buffers, or NULL. */
static const char *fault_of(const Py_buffer *buffers, const Tables *tables) {
    for (int i = 0; i < BUFFERS; i++)
        if (buffers[i].len && (uintptr_t)buffers[i].buf % ALIGNMENTS[i]) return "a buffer is not aligned";
    if (buffers[RULES].len != sizeof(Rules) || buffers[CACHE].len != sizeof(Cache))
        return "the rules or the cache have the wrong size";
    if (buffers[CHARACTERS].len < 8 || buffers[RANKS].len < 8 || buffers[TRIE].len < 8) return "a map is empty";
    if (buffers[STARTS].len < 8 || buffers[ENDS].len != buffers[STARTS].len)
        return "the starts and the ends differ in number";
    const int64_t *starts = buffers[STARTS].buf;
    for (Py_ssize_t i = 0; i < buffers[STARTS].len / 8; i++)
        if (starts[i] < (i ? starts[i - 1] : 0) || starts[i] > buffers[TEXT].len)
            return "a document lies outside the text";
    if ((size_t)buffers[IDS].len / 4 < bpe_room(tables, buffers[TEXT].len)) return "the ids have too little room";
    return NULL;
}

static PyObject *encode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer b[BUFFERS];
    if (!PyArg_ParseTuple(arguments, "y*y*y*y*y*y*w*y*y*w*w*", b + RULES, b + CHARACTERS, b + RANKS, b + TRIE,
                          b + MERGED, b + ADDED, b + CACHE, b + TEXT, b + STARTS, b + IDS, b + ENDS))
        return NULL;
    Tables tables = {
        .rules = b[RULES].buf,
        .characters = map_of(b + CHARACTERS),
        .ranks = map_of(b + RANKS),
        .trie = map_of(b + TRIE),
        .merged = b[MERGED].buf,
        .added = b[ADDED].buf,
        .merge_count = Py_MIN(b[MERGED].len / 4, NONE),
        .node_count = Py_MIN(b[ADDED].len / 4, NONE),
    };
    const char *fault;
    int status = 0;
    Py_BEGIN_ALLOW_THREADS
    if (!(fault = fault_of(b, &tables)))
        status = bpe_encode(&tables, b[CACHE].buf, b[TEXT].buf, b[STARTS].buf, b[STARTS].len / 8 - 1, b[IDS].buf,
                            b[ENDS].buf);
    Py_END_ALLOW_THREADS
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(b + i);
    if (fault) return PyErr_Format(PyExc_ValueError, "%s", fault);
    if (status) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"encode", encode, METH_VARARGS, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_bpe", .m_methods = methods};

PyMODINIT_FUNC PyInit__bpe(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, LAYOUT) ||
                   PyModule_AddIntConstant(module, "CACHE_BYTES", sizeof(Cache)) ||
                   PyModule_AddIntConstant(module, "SPARE_IDS", LONG_IDS)))
        Py_CLEAR(module);
    return module;
}
