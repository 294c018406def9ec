// The ids of a row's greatest logits in one pass, in the order that XLA's top-k gives.
#pragma once
#include <algorithm>
#include <functional>
#include <vector>

#include "vectors.h"

// Whole numbers that are ordered as the floats with these bits are.
template <class Bits>
inline Bits Ordered(Bits bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

inline void TopK(const float* logits, int64_t size, int64_t count, int32_t* ids) {
  constexpr int kBlock = 32;
  thread_local std::vector<int64_t> buffer;
  buffer.resize(3 * count + kBlock);
  // A candidate has its value above its inverted id, so the lower id wins a tie.
  int64_t* candidates = buffer.data();
  int64_t used = 0;
  int32_t threshold = INT32_MIN;  // the least of the best `count` when they were last selected
  for (int64_t start = 0; start < size; start += kBlock) {
    // A bit for each logit of the block that may be among the greatest.
    uint32_t mask = ~0u >> (kBlock - std::min<int64_t>(kBlock, size - start));
    if (used >= count && mask == ~0u) {
      mask = 0;
      for (int at = 0; at < kBlock; at += 8) {
        mask |= uint32_t(_mm256_movemask_ps((__m256)(Ordered(Load<__v8si>(logits + start + at)) > threshold))) << at;
      }
    }
    for (; mask; mask &= mask - 1) {
      const int64_t id = start + __builtin_ctz(mask);
      candidates[used++] = int64_t(uint64_t(Ordered(Load<int32_t>(logits + id))) << 32 | uint32_t(~id));
    }
    if (used >= 3 * count) {
      std::nth_element(candidates, candidates + count - 1, candidates + used, std::greater<>());
      used = count;
      threshold = candidates[count - 1] >> 32;
    }
  }
  std::sort(candidates, candidates + used, std::greater<>());
  for (int64_t place = 0; place < count; ++place) ids[place] = ~int32_t(candidates[place]);
}
