// Any convolution, as a product of image patches that are gathered a few at a time.

#pragma once

#include "shape.h"

namespace {
constexpr long kPixels = 96;

// Walks the output pixels in order, without a division at each.
struct Pixel {
  Pixel(const Shape& s, long index)
      : image(index / s.area()), row(index % s.area() / s.out_width), column(index % s.out_width) {}
  void Advance(const Shape& s) {
    if (++column == s.out_width) column = 0, ++row;
    if (row == s.out_height) row = 0, ++image;
  }
  long image, row, column;
};

// For spans too short to repay a call to memcpy.
INLINE void Copy(float* to, const float* from, long n) {
  if (n < 8) return void(std::memcpy(to, from, n * sizeof(float)));
  if (n < kLanes) return std::memcpy(to, from, 32), void(std::memcpy(to + n - 8, from + n - 8, 32));
  for (long i = 0; i < n - kLanes; i += kLanes) at(to + i) = at(from + i);
  at(to + n - kLanes) = at(from + n - kLanes);
}

// Calls span(offset in the patch, offset in the images, floats) for each row of a pixel's
// window that lies inside its image.
template <class F>
INLINE void Window(const Shape s, const Pixel& pixel, F span) {
  const long image = pixel.image, pad = s.size / 2;
  const long top = pixel.row * s.stride - pad, left = pixel.column * s.stride - pad;
  const long first = std::max(0L, -left), last = std::min(s.size, s.width - left);
  for (long i = std::max(0L, -top); i < std::min(s.size, s.height - top); ++i)
    span((i * s.size + first) * s.inputs,
         ((image * s.height + top + i) * s.width + left + first) * s.inputs,
         (last - first) * s.inputs);
}

void GatherPatches(const Shape s, const float* x, long first, long count, float* patches) {
  const long stride = Stagger(s.patch());
  std::fill_n(patches, count * stride, 0.f);
  Pixel pixel(s, first);
  for (long p = 0; p < count; ++p, patches += stride, pixel.Advance(s))
    Window(s, pixel, [&](long to, long from, long n) { Copy(patches + to, x + from, n); });
}

Scratch Panels(const float* matrix, long depth, long columns) {
  Scratch packed(depth * columns);
  for (long k = 0; k < depth; ++k)
    for (long n = 0; n < columns; n += kPanel)
      std::memcpy(packed.data + n * depth + k * kPanel, matrix + k * columns + n, 64);
  return packed;
}

void PatchForward(ffi::ThreadPool& pool, const Shape& s, const float* x, const float* w, float* y) {
  const long depth = s.patch(), pixels = s.batch * s.area();
  const Scratch panels = Panels(w, depth, s.outputs);
  Share(pool, pixels, kPixels, [&](Blocks& blocks) {
    Scratch patches(kPixels * Stagger(depth));
    while (const Span block = blocks.Claim()) {
      const auto [p, count] = block;
      GatherPatches(s, x, p, count, patches.data);
      Product(count, s.outputs, depth, {patches.data, Stagger(depth), 1},
              {panels.data, kPanel, depth * kPanel}, y + p * s.outputs, s.outputs, false);
    }
  });
}

// `w` is [outputs, patch]. Split by image, since neighbouring windows overlap.
void PatchInputGradient(ffi::ThreadPool& pool, const Shape& s, const float* g, const float* w,
                        float* dx) {
  const long stride = Stagger(s.patch()), each = s.height * s.width * s.inputs;
  const Scratch panels = Panels(w, s.outputs, s.patch());
  // A part is small where it can be, so that its images stay in cache once they are cleared.
  const long blocks = Covering(s.batch * s.area(), kPixels);
  const long parts = std::max(std::min(blocks / 2, s.batch), Parts(pool, s.batch, 1));
  Parallel(pool, s.batch, parts, [&](long, long begin, long end) {
    Scratch patches(kPixels * stride);
    std::fill(dx + begin * each, dx + end * each, 0.f);
    for (long p = begin * s.area(); p < end * s.area(); p += kPixels) {
      const long count = std::min(kPixels, end * s.area() - p);
      Product(count, s.patch(), s.outputs, {g + p * s.outputs, s.outputs, 1},
              {panels.data, kPanel, s.outputs * kPanel}, patches.data, stride, false);
      Pixel pixel(s, p);
      for (long q = 0; q < count; ++q, pixel.Advance(s))
        Window(s, pixel, [&](long from, long to, long n) {
          const float* source = patches.data + q * stride + from;
          for (long i = 0; i < n; i += kLanes) at(dx + to + i) += at(source + i);
        });
    }
  });
}

void PatchWeightGradient(ffi::ThreadPool& pool, const Shape& s, const float* x, const float* g,
                         float* dw) {
  const long depth = s.patch(), pixels = s.batch * s.area(), size = depth * s.outputs;
  const long parts = SummedParts(pool, pixels, kPixels, size);
  const Scratch sums((parts - 1) * size);
  Parallel(pool, pixels, parts, [&](long part, long begin, long end) {
    Scratch patches(kPixels * Stagger(depth));
    float* sum = part ? sums.data + (part - 1) * size : dw;
    for (long p = begin; p < end; p += kPixels) {
      const long count = std::min(kPixels, end - p);
      GatherPatches(s, x, p, count, patches.data);
      const Scratch panels = Panels(g + p * s.outputs, count, s.outputs);
      for (long k = 0; k < depth; k += 48)
        Product(std::min(48L, depth - k), s.outputs, count, {patches.data + k, 1, Stagger(depth)},
                {panels.data, kPanel, count * kPanel}, sum + k * s.outputs, s.outputs, p > begin);
    }
  });
  for (long part = 1; part < parts; ++part)
    for (long i = 0; i < size; i += kLanes) at(dw + i) += at(sums.data + (part - 1) * size + i);
}
}  // namespace
