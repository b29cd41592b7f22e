#include <cublas_v2.h>
#include <cuda.h>
#include <curand.h>
#include <cusolverDn.h>
#include <cusparse.h>

#include <filesystem>

extern "C" int start(const char* path) { return std::filesystem::exists(path) + cuInit(0); }
