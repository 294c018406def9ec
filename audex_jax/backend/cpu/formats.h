// How each kind of weight reaches the registers. A format has the bits of a weight, the columns
// that one `Read` takes, and the format in which its inputs come.
#pragma once

#include "vectors.h"

struct Pair {
  Floats first, second;
};

inline Floats Accumulate(Floats sums, Pair weights, Pair inputs) {
  return sums + weights.first * inputs.first + weights.second * inputs.second;
}

struct Float32 {
  using Inputs = Float32;
  static constexpr int kBits = 32, kStep = 2 * kLanes;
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
  static constexpr int kBits = 16, kStep = 2 * kLanes;
  static auto Read(const uint8_t* from, float = 1, float = 0) {
    Ints pairs = Load<Ints>(from);
#ifdef __AVX512BF16__
    return pairs;
#else
    return Pair{(Floats)(pairs << 16), (Floats)(pairs & ~0xffff)};  // even columns, then odd
#endif
  }
};

// E4M3. Moved into a half float's fields, its subnormals stay exact and it is 256 times too small.
struct Float8 {
  using Inputs = Float32;
  static constexpr int kBits = 8, kStep = 2 * kLanes;
  static Pair Read(const uint8_t* from, float scale, float) {
    Shorts wide = WidenBytes(Load<Bytes>(from)) << 7;
    // Its NaN is all ones, which alone carries into the top bit of the half float's exponent.
    Shorts halves = (wide & 0xbfff) | (((wide & 0x3fff) + 0x80) & 0x4000);
    return {FromHalves<0>(halves) * (256 * scale), FromHalves<1>(halves) * (256 * scale)};
  }
};

// Whole codes meet inputs that are scaled to 16 bits, which is finer than bfloat16 for the large
// inputs that decide a sum, and far quicker than converting each code to a float.
struct Words {
  static constexpr int kVectors = 16 / kLanes;
  Shorts values[kVectors];
};

struct Int16 {
  static constexpr int kBits = 16;
  static Words Read(const uint8_t* from) {
    Words words;
    for (int i = 0; i < Words::kVectors; ++i) words.values[i] = Load<Shorts>(from + i * sizeof(Shorts));
    return words;
  }
};

template <bool kHasMinimum>
struct Codes : Words {
  float scale, minimum;
};

template <bool kHasMinimum>
inline Floats Accumulate(Floats sums, const Codes<kHasMinimum>& codes, const Words& inputs) {
  Ints products = {}, totals = {};
  for (int i = 0; i < Words::kVectors; ++i) {
    products += MultiplyPairs(codes.values[i], inputs.values[i]);
    if (kHasMinimum) totals += MultiplyPairs(Shorts{} + 1, inputs.values[i]);
  }
  sums += ToFloats(products) * codes.scale;
  return kHasMinimum ? sums + ToFloats(totals) * codes.minimum : sums;
}

struct Int8 {
  using Inputs = Int16;
  static constexpr int kBits = 8, kStep = 32;
  static Codes<false> Read(const uint8_t* from, float scale, float) {
    Codes<false> codes{{}, scale};
    for (int i = 0; i < Words::kVectors; ++i) codes.values[i] = WidenBytes(Load<Bytes>(from + i * sizeof(Bytes)));
    return codes;
  }
};

// The even column's code is in the low half of a byte.
struct Int4 {
  using Inputs = Int16;
  static constexpr int kBits = 4, kStep = 32;
  static Codes<true> Read(const uint8_t* from, float scale, float minimum) {
    __m128i bytes = Load<__m128i>(from), mask = _mm_set1_epi8(15);
    __m128i even = bytes & mask, odd = _mm_srli_epi16(bytes, 4) & mask;
    __m128i first = _mm_unpacklo_epi8(even, odd), second = _mm_unpackhi_epi8(even, odd);
#ifdef __AVX512BW__
    return {{WidenBytes(_mm256_set_m128i(second, first))}, scale, minimum};
#else
    return {{WidenBytes(first), WidenBytes(second)}, scale, minimum};
#endif
  }
};
