#include "kernels.h"
#include "pack.cuh"

namespace kernelwright {

constexpr int kThreads = 256;

// A thread takes two packs of one head, which hold as many pairs as one pack has items.
template <typename P>
__global__ void __launch_bounds__(kThreads) rope_kernel(const Rope args) {
  constexpr int N = P::size;
  const int64_t threads_per_head = args.width / (2 * N);
  const int64_t head = thread_index() / threads_per_head;
  const int64_t token = head / args.heads;
  if (token >= args.tokens) return;

  const int64_t column = thread_index() - head * threads_per_head;
  const int64_t half = args.rotated / (2 * N);
  const bool adjacent = args.interleaved || column >= half;
  const int64_t first = 2 * head * threads_per_head + (adjacent ? 2 * column : column);
  const int64_t second = first + (adjacent ? 1 : half);
  const int64_t position = args.positions[token];
  P a = P::load(args.x, first), b = P::load(args.x, second);

  if (column < half) {
    const bool in_table = 0 <= position && position < args.table_rows;
    assert(in_table && "rope: a position is not a row of cos_sin");
    const auto cos = Pack<float, N>::load(args.cos_sin, 2 * half * position + column);
    const auto sin = Pack<float, N>::load(args.cos_sin, 2 * half * position + half + column);
    const auto rotate = [&](int angle, auto& u, auto& v) {
      const float old_u = widen(u), old_v = widen(v);
      narrow(old_u * cos[angle] - old_v * sin[angle], u);
      narrow(old_v * cos[angle] + old_u * sin[angle], v);
    };
    if (args.interleaved) {
      const auto item = [&](int i) -> auto& { return i < N ? a.items[i % N] : b.items[i % N]; };
#pragma unroll
      for (int i = 0; i < N; ++i) rotate(i, item(2 * i), item(2 * i + 1));
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) rotate(i, a.items[i], b.items[i]);
    }
  }
  a.store(args.y, first);
  b.store(args.y, second);
}

void launch(const Rope& args, cudaStream_t stream) {
  const int64_t halves = (args.width | args.rotated) / 2;  // both must be whole packs
  with_pack(args.dtype, halves, {args.x, args.cos_sin, args.y}, [&](auto pack) {
    using P = decltype(pack);
    const int64_t threads = args.tokens * args.heads * (args.width / (2 * P::size));
    rope_kernel<P><<<blocks_for(threads, kThreads), kThreads, 0, stream>>>(args);
  });
}

}  // namespace kernelwright
