// How each kind of weight becomes vector registers, `kStep` columns at a time.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
constexpr int kLanes = 8;
#else
#error "the kernel needs AVX2 or AVX-512"
#endif
constexpr int kStep = 2 * kLanes;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));

template <class T>
inline T Load(const void* from, size_t size = sizeof(T)) {
  T value{};
  std::memcpy(&value, from, size);
  return value;
}

#ifdef __AVX512F__
inline Ints WidenSigned(const void* from) { return (Ints)_mm512_cvtepi8_epi32(Load<__m128i>(from)); }
#else
inline Ints WidenSigned(const void* from) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
}
#endif

inline Floats ToFloats(Ints values) { return __builtin_convertvector(values, Floats); }

struct Pair {
  Floats first, second;
};

inline Floats Accumulate(Floats sums, Pair weights, Pair inputs) {
  return sums + weights.first * inputs.first + weights.second * inputs.second;
}

// A format says how many bits a weight takes, and in which format its inputs come.
struct Float32 {
  using Inputs = Float32;
  static constexpr int kBits = 32;
  static constexpr bool kScaled = false;
  static Pair Read(const uint8_t* from, float = 1, float = 0) {
    return {Load<Floats>(from), Load<Floats>(from + sizeof(Floats))};
  }
};

#ifdef __AVX512BF16__
inline Floats Accumulate(Floats sums, Ints weights, Ints inputs) {
  return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)inputs);
}
#endif

struct BFloat16 {
  using Inputs = BFloat16;
  static constexpr int kBits = 16;
  static constexpr bool kScaled = false;
  static auto Read(const uint8_t* from, float = 1, float = 0) {
    Ints pairs = Load<Ints>(from);
#ifdef __AVX512BF16__
    return pairs;
#else
    return Pair{(Floats)(pairs << 16), (Floats)(pairs & ~0xffff)};  // even columns, then odd
#endif
  }
};

struct Scaled {
  using Inputs = Float32;
  static constexpr bool kScaled = true;
};

struct Int8 : Scaled {
  static constexpr int kBits = 8;
  static Pair Read(const uint8_t* from, float scale, float) {
    return {ToFloats(WidenSigned(from)) * scale, ToFloats(WidenSigned(from + kLanes)) * scale};
  }
};

// The even column's code is in the low half of a byte.
struct Int4 : Scaled {
  static constexpr int kBits = 4;
  static Pair Read(const uint8_t* from, float scale, float minimum) {
    __m128i bytes = Load<__m128i>(from, kLanes), mask = _mm_set1_epi8(15);
    __m128i even = bytes & mask, odd = _mm_srli_epi16(bytes, 4) & mask;
    __m128i codes[] = {_mm_unpacklo_epi8(even, odd), _mm_unpackhi_epi8(even, odd)};
    return {ToFloats(WidenSigned(codes)) * scale + minimum,
            ToFloats(WidenSigned((uint8_t*)codes + kLanes)) * scale + minimum};
  }
};

// E4M3. Moved into a half float's fields, its subnormals stay exact and it is 256 times too small.
// Its NaN is all ones, which alone carries into the half float's top exponent bit.
struct Float8 : Scaled {
  static constexpr int kBits = 8;
  static Shorts ToHalves(Shorts wide) { return (wide & 0xbfff) | (((wide & 0x3fff) + 0x80) & 0x4000); }
  static Floats Convert(const uint8_t* from) {
#ifdef __AVX512F__
    __m256i wide = _mm256_slli_epi16(_mm256_cvtepi8_epi16(Load<__m128i>(from)), 7);
    return _mm512_cvtph_ps((__m256i)ToHalves((Shorts)wide));
#else
    __m128i wide = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from)), 7);
    return _mm256_cvtph_ps((__m128i)ToHalves((Shorts)wide));
#endif
  }
  static Pair Read(const uint8_t* from, float scale, float) {
    return {Convert(from) * (256 * scale), Convert(from + kLanes) * (256 * scale)};
  }
};

// The sums of four vectors, each across its lanes.
inline __m128 Totals(const Floats (&sums)[4]) {
#ifdef __AVX512F__
  auto fold = [](Floats a, Floats b) { return _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b); };
  __m512 ab = fold(sums[0], sums[1]), cd = fold(sums[2], sums[3]);
  __m512 all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  __m256 half = _mm512_castps512_ps256(all + _mm512_shuffle_f32x4(all, all, 0xee));
#else
  __m256 half = _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
#endif
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}
