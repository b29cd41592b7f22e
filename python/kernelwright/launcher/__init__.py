"""One compiler call, made fast and safe. It imports only the standard library.

A build calls a shim (`shims`) in place of nvcc, gcc or g++, and the shim starts `main`. From there:

1. `job` adjusts the command (`adjust`), and tells a link (`linking`) from a compile.
2. `object_cache` returns the stored object if nothing that it was made from has changed.
3. Otherwise a recipe makes it: `gcc/` for C and C++, and `nvcc/` for CUDA. Both preprocess the
   source, and have `trim/` remove the declarations of torch that it can't reach.
4. A recipe works in `steps`, each of which is cached (`cache/`) and waits for a core (`budget`).
5. With --self-check, `self_check/` compares the object with that of the plain compile.

Whatever a part doesn't fully understand, it answers with CannotSplit, and the command then runs
just as it was given. All that happens is noted in the `journal`, for whoever started the build.
"""
