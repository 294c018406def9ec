// Products of a few rows with a matrix, reading each weight once as it is stored.
// `modeling/ops/cpu.py` says which shapes come here.
#include <algorithm>
#include <cmath>
#include <type_traits>
#include <vector>

#include "formats.h"
#include "top_k.h"
#include "workers.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

constexpr int kOuts = 4;  // rows of a matrix that are read together
constexpr int kMaxRows = kLanes / 4;  // rows of input whose sums fit in the registers
constexpr int kPrefetchBytes = 512;  // bytes between a read and its prefetch
constexpr int kMemoryBoundRows = 8;  // with more, arithmetic is the limit
constexpr int64_t kMinPartWork = 1 << 15;  // the least work that is worth another thread

Workers* workers;

// `out[t] = inputs[t] @ weights[matrix_ids[t]].T`, for each tile `t`.
struct Matmul {
  const uint8_t *inputs, *weights;
  float* out;
  int64_t tiles = 1, rows, matrices = 1, outs, columns;
  const int32_t* matrix_ids = nullptr;
  const float* input_scales = nullptr;
  // Scales, and minimums if there are any, with one for each block.
  ffi::DataType grid_type;
  const void *scales = nullptr, *minimums = nullptr;
  int64_t grid_rows = 0, grid_columns = 0, block_rows = 1, block_shift = 0;
};

// Four rows of a matrix, `gap` apart. Past its end the last row is repeated, and is not counted.
struct Strip {
  const uint8_t* weights[kOuts];
  float *scales[kOuts], *minimums[kOuts];
  int64_t count, gap, prefetch_offset;
};

// Converts one row of scales or minimums to floats. It writes whole vectors, so `to` needs room to
// spare.
void ReadGrid(const Matmul& p, const void* grid, int64_t row, float* to) {
  const int64_t count = p.grid_columns;
  if (p.grid_type == ffi::F32) return (void)std::copy_n((const float*)grid + row * count, count, to);
  const uint16_t* from = (const uint16_t*)grid + row * count;
  const uint16_t* end = (const uint16_t*)grid + p.matrices * p.grid_rows * count;
  for (int64_t i = 0; i < count; i += 8) {
    __m128i halves = {};
    if (from + i + 8 <= end) halves = Load<__m128i>(from + i);
    else std::memcpy(&halves, from + i, 2 * (end - from - i));
    __m256 shifted = (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
    _mm256_storeu_ps(to + i, p.grid_type == ffi::F16 ? _mm256_cvtph_ps(halves) : shifted);
  }
}

// Multiplies `kRows` rows of input, from `row` on, by one strip.
template <class Format, int kRows>
inline void Multiply(const Matmul& p, const Strip& strip, int64_t row, float* out) {
  using Inputs = typename Format::Inputs;
  constexpr bool kScaled = Format::kBits <= 8;
  constexpr int kBytes = Format::kStep * Format::kBits / 8;
  const int64_t row_bytes = p.columns * Inputs::kBits / 8;
  const uint8_t* inputs = p.inputs + row * row_bytes;
  Floats sums[kRows][kOuts] = {};
  for (int64_t column = 0, at = 0; column < p.columns; column += Format::kStep, at += kBytes) {
    const int64_t block = column >> p.block_shift;
#pragma GCC unroll 4
    for (int o = 0; o < kOuts; ++o) {
      for (int line = 0; line < kBytes; line += 64) __builtin_prefetch(strip.weights[o] + strip.prefetch_offset + at + line);
      float scale = kScaled ? strip.scales[o][block] : 1;
      auto weights = Format::Read(strip.weights[o] + at, scale, kScaled ? strip.minimums[o][block] : 0);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        sums[r][o] = Accumulate(sums[r][o], weights, Inputs::Read(inputs + r * row_bytes));
      }
    }
    inputs += Format::kStep * Inputs::kBits / 8;
  }
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
    __m128 totals = Totals(sums[r]) * (p.input_scales ? p.input_scales[row + r] : 1);
    float* to = out + (row + r) * p.outs;
    if (strip.gap == 1 && strip.count == kOuts) _mm_storeu_ps(to, totals);
    else for (int o = 0; o < strip.count; ++o) to[o * strip.gap] = totals[o];
  }
}

// Computes the outputs of strips `first` to `end`, which are numbered through all tiles.
template <class Format>
void MultiplyStrips(const Matmul& p, int64_t first, int64_t end) {
  thread_local std::vector<float> grids;
  const int64_t grid_stride = p.grid_columns + 8, strips = (p.outs + kOuts - 1) / kOuts;
  grids.resize(2 * kOuts * grid_stride);
  Strip strip;
  for (int o = 0; o < kOuts; ++o) {
    strip.scales[o] = grids.data() + 2 * o * grid_stride;
    strip.minimums[o] = strip.scales[o] + grid_stride;
  }
  // Memory is half as fast again when it is read in four streams that lie far apart.
  const int64_t row_bytes = p.columns * Format::kBits / 8;
  strip.gap = p.rows <= kMemoryBoundRows ? strips : 1;
  const int64_t advance = strip.gap == 1 ? kOuts : 1;
  strip.prefetch_offset = p.rows <= kMaxRows ? kPrefetchBytes : advance * row_bytes;
  int64_t tile = first / strips, first_out = first % strips * advance;
  for (int64_t index = first; index < end; ++index, first_out += advance) {
    if (first_out == strips * advance) first_out = 0, ++tile;
    const int64_t matrix = p.matrix_ids ? std::clamp<int64_t>(p.matrix_ids[tile], 0, p.matrices - 1) : 0;
    strip.count = 0;
    for (int o = 0; o < kOuts; ++o) {
      strip.count += first_out + o * strip.gap < p.outs;
      const int64_t weight_row = std::min(first_out + o * strip.gap, p.outs - 1);
      strip.weights[o] = p.weights + (matrix * p.outs + weight_row) * row_bytes;
      if (Format::kBits > 8) continue;
      const int64_t grid_row = matrix * p.grid_rows + (p.block_rows == 1 ? weight_row : weight_row / p.block_rows);
      ReadGrid(p, p.scales, grid_row, strip.scales[o]);
      if (p.minimums) ReadGrid(p, p.minimums, grid_row, strip.minimums[o]);
    }
    int64_t row = tile * p.rows;
    const int64_t last = row + p.rows;
    for (; row + kMaxRows <= last; row += kMaxRows) Multiply<Format, kMaxRows>(p, strip, row, p.out + first_out);
    for (; row + 2 <= last; row += 2) Multiply<Format, 2>(p, strip, row, p.out + first_out);
    if (row < last) Multiply<Format, 1>(p, strip, row, p.out + first_out);
  }
}

// Calls `run(first, end)` for parts of `count` items, on as many threads as the work is worth.
template <class Run>
void ParallelFor(int64_t count, int64_t work, Run run) {
  const int64_t parts = std::clamp<int64_t>(work / kMinPartWork, 1, 4 * workers->threads());
  workers->Run(parts, [&](int64_t part) { run(count * part / parts, count * (part + 1) / parts); });
}

// Scales floats to 16-bit integers, and returns the scale. If an input is not finite, neither is
// the scale.
float ScaleToWords(const float* from, int64_t count, int16_t* to) {
  Ints peaks = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    Ints magnitudes = Load<Ints>(from + i) & 0x7fffffff;
    peaks = magnitudes > peaks ? magnitudes : peaks;
  }
  int32_t peak = 0;
  for (int lane = 0; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
  const float scale = Load<float>(&peak) / 32767, inverse = scale > 0 ? 1 / scale : 0;
  for (int64_t i = 0; i < count; i += 8) {
    __m256i whole = _mm256_cvtps_epi32(_mm256_loadu_ps(from + i) * inverse);
    __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    std::memcpy(to + i, &words, sizeof(words));
  }
  return scale;
}

template <class Format>
ffi::Error RunMatmul(Matmul p) {
  if constexpr (std::is_same_v<typename Format::Inputs, Int16>) {
    thread_local std::vector<int16_t> words;
    thread_local std::vector<float> scales;
    scales.resize(p.tiles * p.rows);
    words.resize(scales.size() * p.columns);
    for (size_t row = 0; row < scales.size(); ++row) {
      const int64_t at = row * p.columns;
      scales[row] = ScaleToWords((const float*)p.inputs + at, p.columns, words.data() + at);
    }
    p.inputs = (const uint8_t*)words.data();
    p.input_scales = scales.data();
  }
  const int64_t strips = p.tiles * ((p.outs + kOuts - 1) / kOuts);
  ParallelFor(strips, strips * kOuts * p.columns * (1 + p.rows / kMaxRows),
              [&](int64_t first, int64_t end) { MultiplyStrips<Format>(p, first, end); });
  return ffi::Error::Success();
}

// Multiplies rows by a matrix, or each tile of rows by its matrix in a stack. The optional
// arguments are the tiles' matrix ids, if there is a stack, and then scales and minimums.
ffi::Error Product(ffi::AnyBuffer rows, ffi::AnyBuffer stack, ffi::RemainingArgs optional,
                   ffi::Result<ffi::AnyBuffer> out, int64_t block_rows, int64_t block_columns) {
  auto shape = out->dimensions();
  Matmul p{(uint8_t*)rows.untyped_data(), (uint8_t*)stack.untyped_data(), (float*)out->untyped_data()};
  p.rows = shape[shape.size() - 2];
  p.outs = shape.back();
  p.columns = rows.dimensions().back();
  size_t next = 0;
  if (shape.size() == 3) {
    p.tiles = shape[0];
    p.matrices = stack.dimensions()[0];
    p.matrix_ids = (const int32_t*)optional.get<ffi::AnyBuffer>(next++)->untyped_data();
  }
  if (next < optional.size()) {
    ffi::AnyBuffer scales = *optional.get<ffi::AnyBuffer>(next++);
    auto grid = scales.dimensions();
    p.scales = scales.untyped_data();
    p.grid_type = scales.element_type();
    p.grid_rows = grid[grid.size() - 2];
    p.grid_columns = grid.back();
    p.block_rows = block_rows;
    p.block_shift = __builtin_ctzll(block_columns);
  }
  if (next < optional.size()) p.minimums = optional.get<ffi::AnyBuffer>(next)->untyped_data();
  switch (stack.element_type()) {
    case ffi::F32: return RunMatmul<Float32>(p);
    case ffi::BF16: return RunMatmul<BFloat16>(p);
    case ffi::F8E4M3FN: return RunMatmul<Float8>(p);
    case ffi::S8: return RunMatmul<Int8>(p);
    case ffi::U8: return RunMatmul<Int4>(p);
    default: return ffi::Error::InvalidArgument("the kernel does not know this type of weight");
  }
}

// One row of `shares @ cache`, `kVectors` vectors wide.
template <int kVectors>
void Mix(const float* shares, const float* cache, int64_t filled, int64_t width, float* out) {
  Floats sums[kVectors] = {};
  for (int64_t entry = 0; entry < filled; ++entry) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) sums[v] += shares[entry] * Load<Floats>(cache + entry * width + v * kLanes);
  }
  std::memcpy(out, sums, sizeof(sums));
}

// `rows[t] @ caches[t].T` or, if it `mixes`, `rows[t] @ caches[t]`. Entries past `filled[t]`
// count as zeros, and are never read.
ffi::Error CacheProduct(ffi::BufferR3<ffi::F32> rows, ffi::BufferR3<ffi::F32> caches,
                        ffi::BufferR1<ffi::S32> filled, ffi::ResultBufferR3<ffi::F32> out, bool mixes) {
  const int64_t tiles = caches.dimensions()[0], capacity = caches.dimensions()[1];
  const int64_t width = caches.dimensions()[2], count = rows.dimensions()[1];
  ParallelFor(tiles, caches.element_count() * count / 4, [&](int64_t first, int64_t end) {
    for (int64_t tile = first; tile < end; ++tile) {
      const int64_t used = std::clamp<int64_t>(filled.typed_data()[tile], 0, capacity);
      const float* cache = caches.typed_data() + tile * capacity * width;
      for (int64_t row = tile * count; row < (tile + 1) * count; ++row) {
        const float* from = rows.typed_data() + row * (mixes ? capacity : width);
        float* to = out->typed_data() + row * (mixes ? width : capacity);
        if (mixes) {
          int64_t at = 0;
          for (; at + 4 * kLanes <= width; at += 4 * kLanes) Mix<4>(from, cache + at, used, width, to + at);
          for (; at < width; at += kLanes) Mix<1>(from, cache + at, used, width, to + at);
          continue;
        }
        for (int64_t entry = 0; entry < used; entry += kOuts) {
          Floats sums[kOuts] = {};
          for (int64_t at = 0; at < width; at += kLanes) {
#pragma GCC unroll 4
            for (int o = 0; o < kOuts; ++o) sums[o] += Load<Floats>(from + at) * Load<Floats>(cache + (entry + o) * width + at);
          }
          _mm_storeu_ps(to + entry, Totals(sums));
        }
        std::fill(to + used, to + capacity, 0.f);
      }
    }
  });
  return ffi::Error::Success();
}

ffi::Error TopKIds(ffi::Buffer<ffi::F32> logits, ffi::ResultBuffer<ffi::S32> ids) {
  const int64_t size = logits.dimensions().back(), count = ids->dimensions().back();
  ParallelFor(logits.element_count() / size, logits.element_count() / 2, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      TopK(logits.typed_data() + row * size, size, count, ids->typed_data() + row * count);
    }
  });
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(top_k, TopKIds,
                              ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::S32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(product, Product,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<int64_t>("block_rows")
                                  .Attr<int64_t>("block_columns"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(cache_product, CacheProduct,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Ret<ffi::BufferR3<ffi::F32>>()
                                  .Attr<bool>("mixes"));

// Starts the workers, which live as long as the process, and names the instructions in use.
extern "C" const char* Start(int threads) {
  if (!workers) workers = new Workers(threads);
#ifdef __AVX512BF16__
  return "AVX-512 with BF16";
#else
  return kLanes == 16 ? "AVX-512" : "AVX2";
#endif
}
