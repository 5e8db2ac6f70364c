// A convolution over an image's three colours, whose patches are too short to copy one by one.
//
// The rows under one row of outputs are interleaved into a strip [column][row][colour]. A patch
// is then one unbroken run of the strip, and its neighbours overlap it.

#pragma once

#include "shape.h"

namespace {
constexpr long kColours = 3;

struct Strip {
  explicit Strip(const Shape& s)
      : s(s), column(s.size * kColours), step(s.stride * column),
        floats((s.width + s.size) * column) {}

  // `row` counts the output's rows through the whole batch. The margins are never written.
  void Fill(const float* x, long row) {
    const long pad = s.size / 2, top = row % s.out_height * s.stride - pad;
    const long width = s.width, apart = column, bytes = kColours * sizeof(float);
    const float* image = x + row / s.out_height * s.height * width * kColours;
    for (long y = top; y < top + s.size; ++y) {
      float* to = floats.data() + pad * apart + (y - top) * kColours;
      if (y < 0 || y >= s.height)
        for (long j = 0; j < width; ++j) std::memset(to + j * apart, 0, bytes);
      else
#pragma GCC unroll 4
        for (long j = 0; j < width; ++j)
          std::memcpy(to + j * apart, image + (y * width + j) * kColours, bytes);
    }
  }

  const Shape s;
  const long column, step;
  std::vector<float> floats;
};

// The row of a kernel [size * size * colours, outputs] that meets element k of a strip's patch.
long KernelRow(const Shape& s, long k) {
  const long tap = k / kColours;
  return (tap % s.size * s.size + tap / s.size) * kColours + k % kColours;
}

void StemForward(ffi::ThreadPool& pool, const Shape& s, const float* x, const float* w, float* y) {
  const long depth = s.patch();
  const Scratch panels(depth * s.outputs);
  for (long k = 0; k < depth; ++k)
    for (long n = 0; n < s.outputs; n += kPanel)
      std::memcpy(panels.data + n * depth + k * kPanel, w + KernelRow(s, k) * s.outputs + n, 64);
  Share(pool, s.batch * s.out_height, 64, [&](Blocks& blocks) {
    Strip strip(s);
    while (const Span block = blocks.Claim())
      for (long row = block.first; row < block.first + block.count; ++row) {
        strip.Fill(x, row);
        Product(s.out_width, s.outputs, depth, {strip.floats.data(), strip.step, 1},
                {panels.data, kPanel, depth * kPanel}, y + row * s.out_width * s.outputs, s.outputs,
                false);
      }
  });
}

void StemWeightGradient(ffi::ThreadPool& pool, const Shape& s, const float* x, const float* g,
                        float* dw) {
  const long depth = s.patch(), size = depth * s.outputs, rows = s.batch * s.out_height;
  const long parts = SummedParts(pool, rows, 8, size), line = s.out_width * s.outputs;
  const Scratch sums(parts * size);
  Parallel(pool, rows, parts, [&](long part, long begin, long end) {
    Strip strip(s);
    for (long row = begin; row < end; ++row) {
      strip.Fill(x, row);
      Product(depth, s.outputs, s.out_width, {strip.floats.data(), 1, strip.step},
              {g + row * line, s.outputs, kPanel}, sums.data + part * size, s.outputs, row > begin,
              {g + (row + 1) * line, line});
    }
  });
  for (long k = 0; k < depth; ++k)
    for (long n = 0; n < s.outputs; n += kLanes) {
      vec total = {};
      for (long part = 0; part < parts; ++part)
        total += at(sums.data + part * size + k * s.outputs + n);
      at(dw + KernelRow(s, k) * s.outputs + n) = total;
    }
}
}  // namespace
