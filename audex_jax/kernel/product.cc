// `out[t] = rows[t] @ stack[owners[t]].T` for a few rows, reading each weight once as it is stored.
// `modeling/native.py` says which shapes come here.
#include <algorithm>
#include <vector>

#include "formats.h"
#include "workers.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

constexpr int kOuts = 4;                // rows of the matrix that are read together
constexpr int kMaxRows = kLanes / 4;    // rows of input whose sums fit in the registers
constexpr int kAhead = 4096;            // bytes to prefetch ahead
constexpr int64_t kLeastWork = 1 << 15; // of a part that is worth another thread

Workers* workers;

struct Problem {
  const uint8_t *inputs, *weights;
  const int32_t* owners;
  float* out;
  int64_t tiles, rows, matrices, outs, columns;
  // Scales, and minimums if there are any, with one for each block.
  ffi::DataType grid_type;
  const void *scales, *minimums;
  int64_t grid_rows, grid_columns, block_rows, block_shift;
};

void ReadGrid(const Problem& p, const void* grid, int64_t row, float* to) {
  const int64_t count = p.grid_columns;
  const uint16_t* halves = (const uint16_t*)grid + row * count;
  if (p.grid_type == ffi::F32) {
    std::copy_n((const float*)grid + row * count, count, to);
  } else if (p.grid_type == ffi::F16) {
    for (int64_t i = 0; i < count; ++i) to[i] = _cvtsh_ss(halves[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = __builtin_bit_cast(float, uint32_t(halves[i]) << 16);
  }
}

// Four rows of a matrix. At its end the last row is repeated, and `count` is less than four.
struct Strip {
  const uint8_t* weights[kOuts];
  float *scales[kOuts], *minimums[kOuts];
  int64_t count;
};

template <class Format, int kRows>
inline void Multiply(const Problem& p, const Strip& strip, const uint8_t* inputs, float* out) {
  using Inputs = typename Format::Inputs;
  Floats sums[kRows][kOuts] = {};
  for (int64_t column = 0; column < p.columns; column += kStep) {
    const int64_t at = column * Format::kBits / 8, block = column >> p.block_shift;
#pragma GCC unroll 4
    for (int o = 0; o < kOuts; ++o) {
      __builtin_prefetch(strip.weights[kOuts - 1] + kAhead + kOuts * at + o * kStep * Format::kBits / 8);
      auto weights = Format::kScaled ? Format::Read(strip.weights[o] + at, strip.scales[o][block], strip.minimums[o][block])
                                     : Format::Read(strip.weights[o] + at, 1, 0);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        auto row = Inputs::Read(inputs + (r * p.columns + column) * Inputs::kBits / 8);
        sums[r][o] = Accumulate(sums[r][o], weights, row);
      }
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
    __m128 totals = Totals(sums[r]);
    if (strip.count == kOuts) _mm_storeu_ps(out + r * p.outs, totals);
    else std::memcpy(out + r * p.outs, &totals, strip.count * sizeof(float));
  }
}

// Strips are numbered through all tiles.
template <class Format>
void MultiplyStrips(const Problem& p, int64_t first, int64_t end) {
  thread_local std::vector<float> grids;
  grids.resize(2 * kOuts * p.grid_columns);
  Strip strip;
  for (int o = 0; o < kOuts; ++o) {
    strip.scales[o] = grids.data() + 2 * o * p.grid_columns;
    strip.minimums[o] = strip.scales[o] + p.grid_columns;
  }
  const int64_t row_bytes = p.columns * Format::Inputs::kBits / 8;
  const int64_t strips = (p.outs + kOuts - 1) / kOuts;
  int64_t tile = first / strips, top = first % strips * kOuts;
  for (int64_t index = first; index < end; ++index, top += kOuts) {
    if (top >= p.outs) top = 0, ++tile;
    const int64_t matrix = p.owners ? std::clamp<int64_t>(p.owners[tile], 0, p.matrices - 1) : 0;
    strip.count = std::min<int64_t>(kOuts, p.outs - top);
    for (int o = 0; o < kOuts; ++o) {
      const int64_t own = std::min(top + o, p.outs - 1);
      strip.weights[o] = p.weights + (matrix * p.outs + own) * p.columns * Format::kBits / 8;
      if (!Format::kScaled) continue;
      const int64_t grid_row = matrix * p.grid_rows + (p.block_rows == 1 ? own : own / p.block_rows);
      ReadGrid(p, p.scales, grid_row, strip.scales[o]);
      if (p.minimums) ReadGrid(p, p.minimums, grid_row, strip.minimums[o]);
    }
    for (int64_t row = tile * p.rows, last = row + p.rows; row < last;) {
      const uint8_t* inputs = p.inputs + row * row_bytes;
      float* out = p.out + row * p.outs + top;
      if (last - row >= kMaxRows) Multiply<Format, kMaxRows>(p, strip, inputs, out), row += kMaxRows;
      else if (last - row >= 2) Multiply<Format, 2>(p, strip, inputs, out), row += 2;
      else Multiply<Format, 1>(p, strip, inputs, out), row += 1;
    }
  }
}

template <class Format>
ffi::Error Solve(const Problem& p) {
  const int64_t strips = p.tiles * ((p.outs + kOuts - 1) / kOuts);
  const int64_t work = p.tiles * p.outs * p.columns * (1 + p.rows / kMaxRows);
  const int64_t parts = std::clamp<int64_t>(work / kLeastWork, 1, 4 * workers->threads());
  workers->Run(parts, [&](int64_t part) {
    MultiplyStrips<Format>(p, strips * part / parts, strips * (part + 1) / parts);
  });
  return ffi::Error::Success();
}

// After the rows and the stack come the owners, if there is a choice, then scales and minimums.
ffi::Error Product(ffi::AnyBuffer rows, ffi::AnyBuffer stack, ffi::RemainingArgs more,
                   ffi::Result<ffi::AnyBuffer> out, int64_t block_rows, int64_t block_columns) {
  auto shape = out->dimensions();
  Problem p{(const uint8_t*)rows.untyped_data(), (const uint8_t*)stack.untyped_data()};
  p.out = (float*)out->untyped_data();
  p.rows = shape[shape.size() - 2], p.outs = shape.back(), p.columns = rows.dimensions().back();
  p.tiles = p.matrices = 1;
  size_t next = 0;
  if (shape.size() == 3) {
    p.tiles = shape[0], p.matrices = stack.dimensions()[0];
    p.owners = (const int32_t*)more.get<ffi::AnyBuffer>(next++)->untyped_data();
  }
  if (next < more.size()) {
    ffi::AnyBuffer scales = *more.get<ffi::AnyBuffer>(next++);
    auto grid = scales.dimensions();
    p.scales = scales.untyped_data(), p.grid_type = scales.element_type();
    p.grid_rows = grid[grid.size() - 2], p.grid_columns = grid.back();
    p.block_rows = block_rows, p.block_shift = __builtin_ctzll(block_columns);
  }
  if (next < more.size()) p.minimums = more.get<ffi::AnyBuffer>(next)->untyped_data();
  switch (stack.element_type()) {
    case ffi::F32: return Solve<Float32>(p);
    case ffi::BF16: return Solve<BFloat16>(p);
    case ffi::S8: return Solve<Int8>(p);
    case ffi::U8: return Solve<Int4>(p);
    case ffi::F8E4M3FN: return Solve<Float8>(p);
    default: return ffi::Error::InvalidArgument("the kernel does not know this type of weight");
  }
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(FewRowProduct, Product,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<int64_t>("block_rows")
                                  .Attr<int64_t>("block_columns"));

// Starts the workers, which live as long as the process, and names the instructions in use.
extern "C" const char* Start(int threads) {
  if (!workers) workers = new Workers(threads);
#ifdef __AVX512BF16__
  return "AVX-512 with BF16";
#else
  return kLanes == 16 ? "AVX-512" : "AVX2";
#endif
}
