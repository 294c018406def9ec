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
  thread_local std::vector<int64_t> room;
  room.resize(3 * count + kBlock);
  int64_t *kept = room.data(), used = 0;  // a value above its inverted id: the lower id wins a tie
  int32_t least = INT32_MIN;
  for (int64_t start = 0; start < size; start += kBlock) {
    uint32_t wanted = ~0u >> (kBlock - std::min<int64_t>(kBlock, size - start));
    if (used >= count && wanted == ~0u) {
      wanted = 0;
      for (int at = 0; at < kBlock; at += 8) {
        wanted |= uint32_t(_mm256_movemask_ps((__m256)(Ordered(Load<__v8si>(logits + start + at)) > least))) << at;
      }
    }
    for (; wanted; wanted &= wanted - 1) {
      const int64_t id = start + __builtin_ctz(wanted);
      kept[used++] = int64_t(uint64_t(Ordered(Load<int32_t>(logits + id))) << 32 | uint32_t(~id));
    }
    if (used >= 3 * count) {
      std::nth_element(kept, kept + count - 1, kept + used, std::greater<>());
      used = count, least = kept[count - 1] >> 32;
    }
  }
  std::sort(kept, kept + used, std::greater<>());
  for (int64_t place = 0; place < count; ++place) ids[place] = ~int32_t(kept[place]);
}
