"""Leave a source's kernels to be compiled when one of them is first called.

- `deferring` makes the object. Its host code is real. Its fatbin has only kernels that trap, and is
  never shown to CUDA. After that fatbin comes the job: the preprocessed text and nvcc's steps.
- `runtime.cpp` is linked into the library. It stands between the library and each call that names
  a kernel to CUDA, and first has that kernel's job done.
- `job` is the program that does it, with the cache and the budget of any other compile.
"""
