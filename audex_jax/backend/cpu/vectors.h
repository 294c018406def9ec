// The processor's vectors, and the few operations on them that C++ has no operator for.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#if defined(__AVX512BW__)
constexpr int kLanes = 16;
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
constexpr int kLanes = 8;
#else
#error "the processor has neither AVX2 nor AVX-512"
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef long long Bytes __attribute__((vector_size(2 * kLanes)));  // as many as a `Shorts` holds

template <class T>
inline T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

inline Floats ToFloats(Ints values) { return __builtin_convertvector(values, Floats); }

#ifdef __AVX512BW__

inline Shorts WidenBytes(Bytes bytes) { return (Shorts)_mm512_cvtepi8_epi16(bytes); }

inline Ints MultiplyPairs(Shorts a, Shorts b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

template <int kHalf>
inline Floats FromHalves(Shorts halves) {
  return _mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)halves, kHalf));
}

inline __m256 Fold(Floats sums) {
  return _mm512_castps512_ps256(sums) + _mm512_extractf32x8_ps(sums, 1);
}

#else

inline Shorts WidenBytes(Bytes bytes) { return (Shorts)_mm256_cvtepi8_epi16(bytes); }

inline Ints MultiplyPairs(Shorts a, Shorts b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

template <int kHalf>
inline Floats FromHalves(Shorts halves) {
  return _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)halves, kHalf));
}

inline __m256 Fold(Floats sums) { return sums; }

#endif

// The sums of four vectors, each across its lanes.
inline __m128 Totals(const Floats (&sums)[4]) {
  auto merge = [](__m256 a, __m256 b) { return _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b); };
  __m256 ab = merge(Fold(sums[0]), Fold(sums[1])), cd = merge(Fold(sums[2]), Fold(sums[3]));
  __m256 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}
