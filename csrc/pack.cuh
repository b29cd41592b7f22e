// Elements that move as one memory access, and the choice of how many.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <initializer_list>

#include "kernels.h"

namespace kernelwright {

// Spelled out, because torch's flags turn off the implicit conversions.
__device__ inline float widen(float value) { return value; }
__device__ inline float widen(__half value) { return __half2float(value); }
__device__ inline float widen(__nv_bfloat16 value) { return __bfloat162float(value); }
__device__ inline void narrow(float value, float& to) { to = value; }
__device__ inline void narrow(float value, __half& to) { to = __float2half_rn(value); }
__device__ inline void narrow(float value, __nv_bfloat16& to) { to = __float2bfloat16_rn(value); }

constexpr int kWidestAccess = 16;

template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
  static constexpr int size = N;
  T items[N];

  __device__ float operator[](int i) const { return widen(items[i]); }

  // The pack whose item i is `item(i)`, rounded once.
  template <typename F>
  __device__ static Pack of(F item) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < N; ++i) narrow(item(i), pack.items[i]);
    return pack;
  }

  // A plain copy of the struct may be split into one access per item; these never are.
  __device__ static Pack load(const void* array, int64_t index) {
    Pack pack;
    if constexpr (sizeof(Pack) == kWidestAccess) {
      *reinterpret_cast<uint4*>(&pack) = static_cast<const uint4*>(array)[index];
    } else {
      pack = static_cast<const Pack*>(array)[index];
    }
    return pack;
  }

  __device__ void store(void* array, int64_t index) const {
    if constexpr (sizeof(Pack) == kWidestAccess) {
      static_cast<uint4*>(array)[index] = *reinterpret_cast<const uint4*>(this);
    } else {
      static_cast<Pack*>(array)[index] = *this;
    }
  }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

using Arrays = std::initializer_list<const void*>;

template <typename T, typename F>
void with_pack_of(int64_t width, Arrays arrays, F body) {
  uintptr_t offsets = width * sizeof(T);
  for (const void* array : arrays) offsets |= reinterpret_cast<uintptr_t>(array);
  if (offsets % kWidestAccess == 0) {
    body(Pack<T, kWidestAccess / sizeof(T)>{});
  } else {
    body(Pack<T, 1>{});
  }
}

// Calls `body` with a 16-byte pack if every row of every array is aligned for one, and with a
// pack of a single item if not.
template <typename F>
void with_pack(Dtype dtype, int64_t width, Arrays arrays, F body) {
  switch (dtype) {
    case Dtype::Float32:
      return with_pack_of<float>(width, arrays, body);
    case Dtype::Float16:
      return with_pack_of<__half>(width, arrays, body);
    case Dtype::BFloat16:
      return with_pack_of<__nv_bfloat16>(width, arrays, body);
  }
}

}  // namespace kernelwright
