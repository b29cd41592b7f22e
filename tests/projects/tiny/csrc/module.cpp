#include <Python.h>

static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", __FILE__};

PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&module); }
