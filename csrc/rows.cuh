// Two ways to share the rows of a matrix among threads, each with several loads in flight.
#pragma once

#include "pack.cuh"

namespace kernelwright {

// For elementwise work. A thread takes kCount packs of one row, spaced so that neighbouring
// threads touch neighbouring packs.
template <int kCount>
struct Spread {
  int64_t row, first, step, packs;

  __host__ __device__ static int64_t threads_per_row(int64_t packs) {
    return ceil_div(packs, kCount);
  }

  __device__ explicit Spread(int64_t packs) : step(threads_per_row(packs)), packs(packs) {
    row = thread_index() / step;
    first = thread_index() - row * step;
  }

  // Calls `visit(k, column)` for each of this thread's packs.
  template <typename F>
  __device__ void for_each(F visit) const {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (k == 0 || first + k * step < packs) visit(k, first + k * step);
    }
  }
};

// For work that reduces a row and then goes over it again. A thread holds this many packs in
// registers, and the threads with one threadIdx.y together hold a tile of the row.
template <typename P>
constexpr int kHeld = P::size == 1 ? 16 : 4;

// Just enough threads to hold a row, and several rows to a block when they are short.
template <typename P>
dim3 block_for_rows(int64_t packs) {
  constexpr int kMinThreads = 128;
  constexpr int kMinLanes = 8;  // a whole cache line at each access
  const int64_t tiles = ceil_div(packs, kHeld<P> * kMaxThreads);
  const int64_t wanted = ceil_div(packs, kHeld<P> * tiles);
  int threads = 1;
  while (threads < wanted || (threads < kMinLanes && threads < packs)) {
    threads += threads < kWarpSize ? threads : kWarpSize;
  }
  return dim3(threads, ceil_div(kMinThreads, threads));
}

template <typename P>
class HeldRow {
 public:
  // Threads past the last row have nothing to read, but must still take part in the reduction.
  __device__ HeldRow(int64_t rows, int64_t width)
      : row(int64_t{blockIdx.x} * blockDim.y + threadIdx.y),
        start(row * (width / P::size)),
        packs_(row < rows ? width / P::size : 0) {}

  // Calls `visit(read(column), column)` for each of this thread's packs.
  template <typename Read, typename Visit>
  __device__ void first_pass(Read read, Visit visit) {
#pragma unroll 1
    for (tile_ = 0;; tile_ += tile_size()) {
      for_each([&](P& pack, int64_t column) { pack = read(column); });
      for_each(visit);
      if (tile_ + tile_size() >= packs_) return;
    }
  }

  // Goes backwards, because the last tile is still held and those before it are the likeliest to
  // be cached. A row of one tile is never read again.
  template <typename Read, typename Visit>
  __device__ void second_pass(Read read, Visit visit) {
#pragma unroll 1
    while (true) {
      for_each(visit);
      if ((tile_ -= tile_size()) < 0) return;
      for_each([&](P& pack, int64_t column) { pack = read(column); });
    }
  }

  const int64_t row;
  const int64_t start;  // the index of the row's first pack

 private:
  __device__ static int tile_size() { return kHeld<P> * blockDim.x; }

  template <typename F>
  __device__ void for_each(F visit) {
    const int left = min(packs_ - tile_, int64_t{tile_size()});
#pragma unroll
    for (int k = 0; k < kHeld<P>; ++k) {
      const int offset = threadIdx.x + k * blockDim.x;
      if (offset < left) visit(held_[k], tile_ + offset);
    }
  }

  const int64_t packs_;
  int64_t tile_;
  P held_[kHeld<P>];
};

template <typename T, typename F>
__device__ T reduce_lanes(T value, int lanes, F combine) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    if (step < lanes) value = combine(value, __shfl_xor_sync(0xffffffffu, value, step));
  }
  return value;
}

// Combines the values of the threads that share this threadIdx.y; zero must change no value.
// The block comes from block_for_rows, and each of its threads calls this exactly once.
template <typename T, typename F>
__device__ T reduce_row(T value, F combine) {
  value = reduce_lanes(value, blockDim.x, combine);
  if (blockDim.x <= kWarpSize) return value;

  __shared__ T of_warps[kMaxThreads / kWarpSize];
  const int warps = blockDim.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  T* of_row = of_warps + threadIdx.y * warps;
  if (lane == 0) of_row[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return reduce_lanes(lane < warps ? of_row[lane] : T{0}, kWarpSize, combine);
}

}  // namespace kernelwright
