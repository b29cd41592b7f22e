// Only the functions marked with a target hold AVX code, so the library loads on any processor.
#include "ternary_dot.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kernelwright {
namespace {

int32_t dot_from(int64_t first, const uint8_t* weights, const int8_t* codes, int64_t bytes) {
  int32_t sum = 0;
  for (int64_t j = first; j < bytes; ++j) {
    for (int q = 0; q < 4; ++q) sum += (weights[j] >> 2 * q & 3) * codes[q * bytes + j];
  }
  return sum;
}

int32_t dot_portable(const uint8_t* weights, const int8_t* codes, int64_t bytes) {
  return dot_from(0, weights, codes, bytes);
}

#ifdef __x86_64__

// In both, a 16-bit lane gathers eight products of at most 3 * 127, so none saturates.
__attribute__((target("avx2"))) int32_t dot_avx2(const uint8_t* weights, const int8_t* codes,
                                                 int64_t bytes) {
  __m256i sums = _mm256_setzero_si256();
  int64_t j = 0;
  for (; j + 32 <= bytes; j += 32) {
    __m256i fields = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(weights + j));
    __m256i products = _mm256_setzero_si256();
#pragma GCC unroll 4
    for (int q = 0; q < 4; ++q, fields = _mm256_srli_epi16(fields, 2)) {
      const __m256i x = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes + q * bytes + j));
      const __m256i field = _mm256_and_si256(fields, _mm256_set1_epi8(3));
      products = _mm256_add_epi16(products, _mm256_maddubs_epi16(field, x));
    }
    sums = _mm256_add_epi32(sums, _mm256_madd_epi16(products, _mm256_set1_epi16(1)));
  }
  __m128i sum = _mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
  sum = _mm_hadd_epi32(sum, sum);
  return _mm_cvtsi128_si32(_mm_hadd_epi32(sum, sum)) + dot_from(j, weights, codes, bytes);
}

__attribute__((target("avx512f,avx512bw"))) int32_t dot_avx512(const uint8_t* weights,
                                                               const int8_t* codes, int64_t bytes) {
  __m512i sums = _mm512_setzero_si512();
  for (int64_t j = 0; j < bytes; j += 64) {
    const __mmask64 in_row = bytes - j >= 64 ? ~0ull : (1ull << (bytes - j)) - 1;
    __m512i fields = _mm512_maskz_loadu_epi8(in_row, weights + j);
    __m512i products = _mm512_setzero_si512();
#pragma GCC unroll 4
    for (int q = 0; q < 4; ++q, fields = _mm512_srli_epi16(fields, 2)) {
      const __m512i x = _mm512_maskz_loadu_epi8(in_row, codes + q * bytes + j);
      const __m512i field = _mm512_and_si512(fields, _mm512_set1_epi8(3));
      products = _mm512_add_epi16(products, _mm512_maddubs_epi16(field, x));
    }
    sums = _mm512_add_epi32(sums, _mm512_madd_epi16(products, _mm512_set1_epi16(1)));
  }
  return _mm512_reduce_add_epi32(sums);
}

#endif

std::vector<Isa> find_isas() {
  std::vector<Isa> isas;
#ifdef __x86_64__
  // These also ask whether the operating system saves the wide registers.
  if (__builtin_cpu_supports("avx512bw")) isas.push_back({"avx512", dot_avx512});
  if (__builtin_cpu_supports("avx2")) isas.push_back({"avx2", dot_avx2});
#endif
  isas.push_back({"portable", dot_portable});
  return isas;
}

}  // namespace

const std::vector<Isa>& usable_isas() {
  static const std::vector<Isa> isas = find_isas();
  return isas;
}

}  // namespace kernelwright
