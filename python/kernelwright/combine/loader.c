/* Stands in a library's place, and loads the build of it that suits the running torch.
 *
 * The constructor runs under the dynamic linker's lock. Python code could hand the GIL to a
 * thread that waits for that lock, so the choice only reads dictionaries and files.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "loader.h"

/* These are weak, so that one loader suits every Python and needs none of its headers. */
#define PYTHON extern __attribute__((weak))
typedef struct object object;
PYTHON object *PyExc_ImportError;
PYTHON int Py_IsInitialized(void);
PYTHON int Py_AddPendingCall(int (*)(void *), void *);
PYTHON void Py_DecRef(object *);
PYTHON object *PyDict_GetItemString(object *, const char *);
PYTHON void PyErr_Clear(void);
PYTHON object *PyErr_Format(object *, const char *, ...);
PYTHON int PyGILState_Ensure(void);
PYTHON void PyGILState_Release(int);
PYTHON object *PyImport_GetModuleDict(void);
PYTHON object *PyImport_ImportModule(const char *);
PYTHON object *PyList_GetItem(object *, ssize_t);
PYTHON ssize_t PyList_Size(object *);
PYTHON object *PyModule_GetDict(object *);
PYTHON int PyObject_IsTrue(object *);
PYTHON int PySys_AddAuditHook(int (*)(const char *, object *, void *), void *);
PYTHON object *PySys_GetObject(const char *);
PYTHON object *PyTuple_GetItem(object *, ssize_t);
PYTHON const char *PyUnicode_AsUTF8AndSize(object *, ssize_t *);

enum { WORD = 96, FILE_BYTES = 16384 };

struct torch {
    /* `cuda` and `hip` are empty for a torch that was built without them. */
    char version[WORD], cuda[WORD], hip[WORD];
    int cxx11_abi;
};

static struct link_map *self;
static void *library;
static char problem[4096];
static int import_reports_problem;

/* ---- Which torch is this? ---- */

static const char *text_of(object *value) {
    const char *text = value ? PyUnicode_AsUTF8AndSize(value, NULL) : NULL;
    if (!text) PyErr_Clear();
    return text;
}

/* Returns a name from a module that is imported already, or NULL. */
static object *imported(const char *module_name, const char *name) {
    object *module = PyDict_GetItemString(PyImport_GetModuleDict(), module_name);
    object *names = module ? PyModule_GetDict(module) : NULL;
    if (!names) PyErr_Clear();
    return names ? PyDict_GetItemString(names, name) : NULL;
}

static void copy_imported(const char *name, char *word) {
    const char *text = text_of(imported("torch.version", name));
    snprintf(word, WORD, "%s", text ? text : "");
}

/* Reads the start of a file, and puts a line break before it. */
static int read_file(const char *folder, const char *name, char *content) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", *folder ? folder : ".", name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    content[0] = '\n';
    content[1 + fread(content + 1, 1, FILE_BYTES - 2, file)] = '\0';
    fclose(file);
    return 1;
}

/* Copies the text from a line such as: cuda: Optional[str] = '13.0' */
static void copy_assigned(const char *source, const char *line_start, char *word) {
    const char *line = strstr(source, line_start);
    if (line) sscanf(line, "%*[^=]=%*[ ]%*['\"]%95[^'\"]", word);
}

static int find_torch(struct torch *torch) {
    object *abi = imported("torch._C", "_GLIBCXX_USE_CXX11_ABI");
    copy_imported("__version__", torch->version);
    if (*torch->version && abi) {
        copy_imported("cuda", torch->cuda);
        copy_imported("hip", torch->hip);
        torch->cxx11_abi = PyObject_IsTrue(abi);
        return 1;
    }
    object *folders = PySys_GetObject("path");
    char content[FILE_BYTES];
    for (ssize_t index = 0; folders && index < PyList_Size(folders); index++) {
        const char *folder = text_of(PyList_GetItem(folders, index));
        if (!folder || !read_file(folder, "torch/version.py", content)) continue;
        copy_assigned(content, "\n__version__", torch->version);
        copy_assigned(content, "\ncuda", torch->cuda);
        copy_assigned(content, "\nhip", torch->hip);
        int has_config = read_file(folder, "torch/share/cmake/Torch/TorchConfig.cmake", content);
        torch->cxx11_abi = !has_config || !strstr(content, "_GLIBCXX_USE_CXX11_ABI=0");
        return 1;
    }
    PyErr_Clear();
    return 0;
}

/* ---- Which build suits it? ---- */

static int is_pre_release(const char *version) {
    const char *rest = version + strspn(version, "0123456789.");
    return *rest && *rest != '+' && strncmp(rest, "post", 4) != 0;
}

static int loads_under(const struct build *build, const struct torch *torch) {
    int major = 0, minor = 0;
    sscanf(torch->version, "%d.%d", &major, &minor);
    if (build->cxx11_abi >= 0 && build->cxx11_abi != torch->cxx11_abi) return 0;
    /* Nightlies and vendors' containers carry a release's number, but not its symbols. */
    if (major == build->torch_major && minor == build->torch_minor)
        return !is_pre_release(torch->version);
    if (major == build->torch_major) return build->or_newer && minor > build->torch_minor;
    return build->or_newer && major > build->torch_major;
}

/* Prefers torch's own CUDA release, then its CUDA major, and then the build for the CPU. */
static const struct build *choose(const struct torch *torch) {
    int major = 0, minor = 0, has_gpu_builds = 0;
    const char *setting = getenv("KERNELWRIGHT_CPU_BUILD");
    int wants_cpu = setting && strcmp(setting, "1") == 0;
    sscanf(torch->cuda, "%d.%d", &major, &minor);
    const struct build *for_gpu = NULL, *for_cpu = NULL;
    for (const struct build *build = kernelwright_builds; build->label; build++) {
        has_gpu_builds |= build->cuda_major;
        if (!loads_under(build, torch)) continue;
        if (!build->cuda_major) for_cpu = build;
        else if (build->cuda_major == major && (!for_gpu || build->cuda_minor == minor))
            for_gpu = build;
    }
    if (wants_cpu && for_cpu) return for_cpu;
    if (for_gpu) return for_gpu;
    if (for_cpu && has_gpu_builds && (*torch->cuda || *torch->hip))
        fprintf(stderr, "warning: %s has no GPU build for torch %s, and uses its CPU build.\n",
                kernelwright_wheel, torch->version);
    return for_cpu;
}

static void describe_unserved(const struct torch *torch) {
    const char *platform = *torch->cuda ? "for CUDA " : *torch->hip ? "for ROCm " : "without CUDA";
    snprintf(problem, sizeof problem,
             "%s has no build for the installed torch %s %s%s%s%s.\n%s", kernelwright_wheel,
             torch->version, platform, *torch->cuda ? torch->cuda : torch->hip,
             torch->cxx11_abi ? "" : ", with the old C++ string ABI",
             is_pre_release(torch->version) ? ", which is a pre-release" : "", kernelwright_advice);
}

/* ---- Loading it ---- */

static void *open_beside(const char *name, int mode) {
    char path[PATH_MAX];
    int folder_length = strrchr(self->l_name, '/') - self->l_name;
    snprintf(path, sizeof path, "%.*s/%s", folder_length, self->l_name, name);
    void *handle = dlopen(path, RTLD_NOW | mode);
    if (!handle) snprintf(problem, sizeof problem, "%s", dlerror());
    return handle;
}

static void *dynamic_table(int tag) {
    const ElfW(Dyn) *entry = self->l_ld;
    while (entry->d_tag != tag) entry++;
    /* glibc has made the address absolute on most processors. */
    return (void *)(entry->d_un.d_ptr + (entry->d_un.d_ptr < self->l_addr ? self->l_addr : 0));
}

/* Points our exported symbols at the library's, in our own symbol table. Unlike a jump, this
 * serves variables too, and a symbol that this build lacks becomes one that is not found. */
static int forward_symbols(void *target) {
    ElfW(Sym) *symbols = dynamic_table(DT_SYMTAB);
    const char *names = dynamic_table(DT_STRTAB);
    Elf_Symndx count = ((Elf_Symndx *)dynamic_table(DT_HASH))[1];
    char *first_page = (char *)((uintptr_t)symbols & -(uintptr_t)getpagesize());
    size_t length = (char *)(symbols + count) - first_page;
    if (mprotect(first_page, length, PROT_READ | PROT_WRITE)) {
        snprintf(problem, sizeof problem, "%s can't forward its symbols: %m", self->l_name);
        return 0;
    }
    for (ElfW(Sym) *symbol = symbols; symbol < symbols + count; symbol++) {
        if (self->l_addr + symbol->st_value != (uintptr_t)kernelwright_unforwarded) continue;
        void *address = dlsym(target, names + symbol->st_name);
        symbol->st_value = address ? (uintptr_t)address - self->l_addr : 0;
    }
    mprotect(first_page, length, PROT_READ);
    return 1;
}

/* Returns whether the library is loaded. If not, `problem` says why. The caller has the GIL. */
static int load(void) {
    if (library) return 1;
    struct torch torch = {0};
    if (!find_torch(&torch)) {
        snprintf(problem, sizeof problem, "%s needs torch, and none is installed.\n%s",
                 kernelwright_wheel, kernelwright_advice);
        return 0;
    }
    const struct build *build = choose(&torch);
    if (!build) {
        describe_unserved(&torch);
        return 0;
    }
    if (!*build->library) {
        snprintf(problem, sizeof problem, "%s is not part of %s's build %s, which torch %s uses.",
                 self->l_name, kernelwright_wheel, build->label, torch.version);
        return 0;
    }
    /* The kernels' only symbol is named by a hash, so it can't clash with another's. */
    if (*build->kernels && !open_beside(build->kernels, RTLD_GLOBAL)) return 0;
    void *opened = open_beside(build->library, RTLD_LOCAL);
    if (opened && forward_symbols(opened)) library = opened;
    return library != NULL;
}

/* ---- Saying that it failed. A constructor can't make dlopen fail. ---- */

static int raise_problem(void) {
    PyErr_Format(PyExc_ImportError, "%s", problem);
    return -1;
}

static int raise_after_dlopen(void *unused) {
    return library || import_reports_problem ? 0 : raise_problem();
}

/* The constructor runs only once, so this audit hook answers any later attempt by ctypes. */
static int refuse_again(const char *event, object *arguments, void *unused) {
    if (library || strcmp(event, "ctypes.dlopen") != 0) return 0;
    const char *path = text_of(PyTuple_GetItem(arguments, 0));
    char asked[PATH_MAX], own[PATH_MAX];
    if (!path || !realpath(path, asked) || !realpath(self->l_name, own)) return 0;
    return strcmp(asked, own) != 0 || load() ? 0 : raise_problem();
}

void kernelwright_abort(void) {
    const char *too_early = "Load this library before any that links it from outside its wheel.";
    fprintf(stderr, "%s: %s\n", self ? self->l_name : kernelwright_wheel,
            *problem && !library ? problem : too_early);
    abort();
}

/* ---- The ways in ---- */

__attribute__((constructor)) static void on_dlopen(void) {
    Dl_info info;
    dladdr1(&self, &info, (void **)&self, RTLD_DL_LINKMAP);
    if (!Py_IsInitialized || !Py_IsInitialized()) {
        snprintf(problem, sizeof problem, "%s can be loaded only by Python.", self->l_name);
        fprintf(stderr, "%s\n", problem);
        return;
    }
    int gil = PyGILState_Ensure();
    if (!load()) {
        PySys_AddAuditHook(refuse_again, NULL);
        /* A pending call raises as soon as dlopen returns, but only in the main thread. In any
         * other, Python makes the error the cause of a SystemError. */
        int is_main_thread = syscall(SYS_gettid) == getpid();
        if (!is_main_thread || Py_AddPendingCall(raise_after_dlopen, NULL))
            raise_problem();
    }
    PyGILState_Release(gil);
}

void *kernelwright_init_module(const char *name) {
    import_reports_problem = 1;
    PyErr_Clear();
    if (!load()) {
        /* Only torch's import may know where it and its libraries are. */
        Py_DecRef(PyImport_ImportModule("torch"));
        PyErr_Clear();
    }
    if (!load()) return PyErr_Format(PyExc_ImportError, "%s", problem);
    void *(*init)(void) = (void *(*)(void))dlsym(library, name);
    if (init) return init();
    return PyErr_Format(PyExc_ImportError, "This build of %s is no Python module.", self->l_name);
}
