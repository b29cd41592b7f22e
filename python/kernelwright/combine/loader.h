/* What the loader knows of its wheel. kernelwright writes the definitions for each library. */

#pragma GCC visibility push(hidden)

struct build {
    const char *label;
    int torch_major, torch_minor;
    /* Whether it uses the stable ABI, and so serves later releases too. */
    int or_newer;
    /* Both are 0 for a build without device code. */
    int cuda_major, cuda_minor;
    /* 1 or 0, or -1 if either string ABI will do. */
    int cxx11_abi;
    /* Paths from the loader's folder. Each is empty if this build has no such file. */
    const char *library, *kernels;
};

/* The list ends with a build that has no label. */
extern const struct build kernelwright_builds[];
extern const char kernelwright_wheel[], kernelwright_advice[];

/* Every forwarded symbol has this address until the library is loaded. It calls the next. */
void kernelwright_unforwarded(void);
void kernelwright_abort(void);
/* Runs the library's PyInit or PyModExport function of that name. */
void *kernelwright_init_module(const char *name);

#pragma GCC visibility pop
