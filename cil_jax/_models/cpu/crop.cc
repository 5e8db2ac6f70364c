// Crops and resizes uint8 RGB canvases for the CPU, called through XLA's FFI.
//
// In plain JAX each axis is a product with a dense matrix, nearly all of whose weights are 0.

#include <cmath>

#include "products.h"

namespace {
constexpr long kColours = 3;
typedef float pixel __attribute__((vector_size(16), aligned(4), may_alias));  // One lane is spare.

// Antialiased bilinear weights along one axis: `taps` of them for each output, from its `first`.
struct Sampling {
  Sampling(float start, float extent, long canvas, long size, bool zero_outside) : first(size) {
    const float stride = extent * canvas / size, reach = std::fmax(stride, 1);
    const long span = std::ceil(std::fmin(2 * reach, 3 * canvas));
    taps = std::min(span, canvas);
    weights.resize(size * taps);
    for (long i = 0; i < size; ++i) {
      const float centre = start * canvas + (i + .5f) * stride;
      const auto weight = [&](long p) {
        return std::max(0.f, 1 - std::abs(centre - (p + .5f)) / reach);
      };
      const float edge = std::floor(centre + .5f - reach);
      const long lowest = edge > -canvas ? std::min<float>(edge, 2 * canvas) : -canvas;
      first[i] = std::clamp(lowest, 0L, canvas - taps);
      float *own = &weights[i * taps], total = 0;
      for (long k = 0; k < taps; ++k) total += own[k] = weight(first[i] + k);
      if (zero_outside && size == canvas) continue;
      if (zero_outside) {
        total = 0;
        for (long p = lowest; p < std::min(lowest + span, 2 * canvas); ++p) total += weight(p);
      }
      for (long k = 0; k < taps; ++k) own[k] /= std::max(total, 1e-12f);
    }
  }
  long taps;
  std::vector<long> first;
  std::vector<float> weights;
};

// A box is [top, left, height, width], as fractions of its canvas.
ffi::Error Crop(ffi::ThreadPool pool, ffi::Buffer<ffi::U8> canvases, In boxes, Out crops,
                int64_t zero_outside) {
  const long batch = crops->dimensions()[0], size = crops->dimensions()[1];
  const long height = canvases.dimensions()[1], width = canvases.dimensions()[2];
  Parallel(pool, batch, batch, [&, size](long image, long, long) {
    const float* box = boxes.typed_data() + 4 * image;
    const Sampling down(box[0], box[2], height, size, zero_outside);
    const Sampling across(box[1], box[3], width, size, zero_outside);
    const long line = width * kColours, taps = across.taps;
    std::vector<float> mixed(line + 1), resized(size * kColours + 1);
    float *__restrict row = mixed.data(), *__restrict out = resized.data();
    for (long i = 0; i < size; ++i) {
      const uint8_t* in = canvases.typed_data() + (image * height + down.first[i]) * line;
      std::fill_n(row, line, 0.f);
      for (long k = 0; k < down.taps; ++k, in += line) {
        const float weight = down.weights[i * down.taps + k];
        for (long n = 0; n < line; ++n) row[n] += weight * in[n];
      }
      const long* first = across.first.data();
      const float* weights = across.weights.data();
      for (long j = 0; j < size; ++j, weights += taps) {
        const float* from = row + first[j] * kColours;
        pixel sum = {};
        for (long k = 0; k < taps; ++k)
          sum += weights[k] * *reinterpret_cast<const pixel*>(from + k * kColours);
        *reinterpret_cast<pixel*>(out + j * kColours) = sum;
      }
      std::copy_n(out, size * kColours, crops->typed_data() + (image * size + i) * size * kColours);
    }
  });
  return ffi::Error::Success();
}
}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    cil_crop, Crop,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::Buffer<ffi::U8>>().Arg<In>().Ret<In>()
        .Attr<int64_t>("zero_outside"));
