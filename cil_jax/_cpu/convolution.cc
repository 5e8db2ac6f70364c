// Float32 NHWC convolution and max-pool for the CPU, called through XLA's FFI.
//
// Every convolution is a blocked matrix product over data packed to stay in cache:
// Winograd's F(4x4, 3x3) (Lavin and Gray, CVPR 2016) for 3x3 stride-1 kernels, and image
// patches for the rest. Padding is k / 2. Output channels must be a multiple of kPanel.

#include "products.h"

namespace {
constexpr long kPixels = 96, kPoints = 36;

struct Shape {
  template <class Dims>
  Shape(Dims x, Dims y, long size, long stride)
      : batch(x[0]), height(x[1]), width(x[2]), inputs(x[3]), out_height(y[1]), out_width(y[2]),
        outputs(y[3]), size(size), stride(stride) {}
  long batch, height, width, inputs, out_height, out_width, outputs, size, stride;
  long patch() const { return size * size * inputs; }
  long area() const { return out_height * out_width; }
  long tiles_across() const { return (width + 3) / 4; }
  long tiles_each() const { return (height + 3) / 4 * tiles_across(); }
  // With few tiles, transforming the weights would cost more than it saves.
  bool winograd() const {
    return size == 3 && stride == 1 && inputs % kPanel == 0 && height >= 3 && width >= 3 &&
           batch * tiles_each() >= 24;
  }
  long tile_block() const { return std::max(inputs, outputs) <= 32 ? 24 : 72; }
};

// ---- Patches -------------------------------------------------------------------------------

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
  Parallel(pool, pixels, Parts(pool, pixels, 24), [&](long, long begin, long end) {
    Scratch patches(kPixels * Stagger(depth));
    for (long p = begin; p < end; p += kPixels) {
      const long count = std::min(kPixels, end - p);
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
  Parallel(pool, s.batch, Parts(pool, s.batch, 1), [&](long, long begin, long end) {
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
  const long parts = Parts(pool, pixels, kPixels);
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

// ---- Winograd: y = A'[(G w G') * (B' x B)]A, and its adjoints ----------------------------------

struct InputRule {  // B'
  static constexpr int kFrom = 6, kTo = 6;
  static INLINE void Apply(const vec* d, vec* t) {
    const vec a = d[4] - 4 * d[2], b = d[3] - 4 * d[1], c = d[4] - d[2], e = 2 * (d[3] - d[1]);
    t[0] = 4 * d[0] - 5 * d[2] + d[4], t[1] = a + b, t[2] = a - b;
    t[3] = c + e, t[4] = c - e, t[5] = 4 * d[1] - 5 * d[3] + d[5];
  }
};
struct WeightRule {  // G
  static constexpr int kFrom = 3, kTo = 6;
  static INLINE void Apply(const vec* w, vec* t) {
    const vec a = w[0] + w[2], b = w[0] * (1.f / 24) + w[2] * (1.f / 6), c = w[1] * (1.f / 12);
    t[0] = w[0] * .25f, t[1] = (a + w[1]) * (-1.f / 6), t[2] = (a - w[1]) * (-1.f / 6);
    t[3] = b + c, t[4] = b - c, t[5] = w[2];
  }
};
struct OutputRule {  // A'
  static constexpr int kFrom = 6, kTo = 4;
  static INLINE void Apply(const vec* m, vec* y) {
    const vec a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], d = m[3] - m[4];
    y[0] = m[0] + a + c, y[1] = b + 2 * d, y[2] = a + 4 * c, y[3] = b + 8 * d + m[5];
  }
};
struct OutputAdjoint {  // A
  static constexpr int kFrom = 4, kTo = 6;
  static INLINE void Apply(const vec* g, vec* t) {
    const vec a = g[0] + g[2], b = g[1] + g[3], c = g[0] + 4 * g[2], d = 2 * g[1] + 8 * g[3];
    t[0] = g[0], t[1] = a + b, t[2] = a - b, t[3] = c + d, t[4] = c - d, t[5] = g[3];
  }
};
struct WeightAdjoint {  // G'
  static constexpr int kFrom = 6, kTo = 3;
  static INLINE void Apply(const vec* u, vec* w) {
    const vec a = (u[1] + u[2]) * (1.f / 6), b = u[3] + u[4];
    w[0] = u[0] * .25f - a + b * (1.f / 24);
    w[1] = (u[2] - u[1]) * (1.f / 6) + (u[3] - u[4]) * (1.f / 12);
    w[2] = b * (1.f / 6) - a + u[5];
  }
};

// Applies a rule down the columns of load(i, j), then along the rows, into store(i, j, value).
template <class Rule, class Load, class Store>
INLINE void Transform(Load load, Store store) {
  vec half[Rule::kTo][Rule::kFrom], from[Rule::kFrom], to[Rule::kTo];
#pragma GCC unroll 6
  for (int j = 0; j < Rule::kFrom; ++j) {
    for (int i = 0; i < Rule::kFrom; ++i) from[i] = load(i, j);
    Rule::Apply(from, to);
    for (int i = 0; i < Rule::kTo; ++i) half[i][j] = to[i];
  }
#pragma GCC unroll 6
  for (int i = 0; i < Rule::kTo; ++i) {
    Rule::Apply(half[i], to);
    for (int j = 0; j < Rule::kTo; ++j) store(i, j, to[j]);
  }
}

// A block of tiles in Winograd's domain: [kPoints][tile][channel].
struct Block {
  Block(long tiles, long channels)
      : row(Stagger(channels)), point(Stagger(tiles * row)), memory(kPoints * point) {}
  float* operator()(long p, long tile = 0) const { return memory.data + p * point + tile * row; }
  long row, point;
  Scratch memory;
};

// Where each of a tile's kSide x kSide pixels lies; those outside the image point to `outside`.
template <int kSide, class T>
INLINE void Locate(const Shape& s, T* images, long channels, long tile, T* outside,
                   T* (&pixels)[kSide][kSide]) {
  const long halo = (kSide - 4) / 2, image = tile / s.tiles_each();
  const long top = tile % s.tiles_each() / s.tiles_across() * 4 - halo;
  const long left = tile % s.tiles_across() * 4 - halo;
  const long height = s.height, width = s.width;
  for (long i = 0; i < kSide; ++i) {
    const long y = top + i, row = ((image * height + y) * width + left) * channels;
    for (long j = 0; j < kSide; ++j) pixels[i][j] = outside;
    if (y < 0 || y >= height) continue;
    for (long j = std::max(0L, -left); j < std::min<long>(kSide, width - left); ++j)
      pixels[i][j] = images + (row + j * channels);
  }
}

template <class Rule>
void Enter(const Shape& s, const float* images, long channels, long first, long count, Block& to) {
  const std::vector<float> zeros(channels);
  const float* pixels[Rule::kFrom][Rule::kFrom];
  const long point = to.point;
  for (long t = 0; t < count; ++t) {
    Locate(s, images, channels, first + t, zeros.data(), pixels);
    float* out = to(0, t);
    for (long c = 0; c < channels; c += kLanes)
      Transform<Rule>([&](int i, int j) { return at(pixels[i][j] + c); },
                      [&](int i, int j, vec v) { at(out + (i * 6 + j) * point + c) = v; });
  }
}

void WinogradForward(ffi::ThreadPool& pool, const Shape& s, const float* x, const float* w,
                     float* y) {
  const long size = s.inputs * s.outputs, point = Stagger(size), panels = s.outputs / kPanel;
  const Scratch weights(kPoints * point);
  Parallel(pool, panels, Parts(pool, panels, 2), [&](long, long begin, long end) {
    for (long n = begin * kPanel; n < end * kPanel; n += kPanel)
      for (long e = 0; e < s.inputs * kPanel; e += kLanes) {
        const float* from = w + e / kPanel * s.outputs + n + e % kPanel;
        float* to = weights.data + n * s.inputs + e;
        Transform<WeightRule>([&](int i, int j) { return at(from + (i * 3 + j) * size); },
                              [&](int i, int j, vec v) { at(to + (i * 6 + j) * point) = v; });
      }
  });
  const long tiles = s.batch * s.tiles_each(), block = s.tile_block();
  Parallel(pool, tiles, Parts(pool, tiles, 12), [&](long, long begin, long end) {
    Block in(block, s.inputs), out(block, s.outputs);
    std::vector<float> discarded(s.outputs);
    float* pixels[4][4];
    for (long first = begin; first < end; first += block) {
      const long count = std::min(block, end - first), stride = out.point;
      Enter<InputRule>(s, x, s.inputs, first, count, in);
      for (long p = 0; p < kPoints; ++p)
        Product(count, s.outputs, s.inputs, {in(p), in.row, 1},
                {weights.data + p * point, kPanel, s.inputs * kPanel}, out(p), out.row, false);
      for (long t = 0; t < count; ++t) {
        Locate(s, y, s.outputs, first + t, discarded.data(), pixels);
        const float* from = out(0, t);
        for (long c = 0; c < s.outputs; c += kLanes)
          Transform<OutputRule>([&](int i, int j) { return at(from + (i * 6 + j) * stride + c); },
                                [&](int i, int j, vec v) { at(pixels[i][j] + c) = v; });
      }
    }
  });
}

void WinogradWeightGradient(ffi::ThreadPool& pool, const Shape& s, const float* x, const float* g,
                            float* dw) {
  const long row = Stagger(s.outputs), point = Stagger(s.inputs * row);
  const long tiles = s.batch * s.tiles_each(), block = s.tile_block();
  const long parts = Parts(pool, tiles, 48);
  const Scratch sums(parts * kPoints * point);
  Parallel(pool, tiles, parts, [&](long part, long begin, long end) {
    Block in(block, s.inputs), out(block, s.outputs);
    for (long first = begin; first < end; first += block) {
      const long count = std::min(block, end - first);
      Enter<InputRule>(s, x, s.inputs, first, count, in);
      Enter<OutputAdjoint>(s, g, s.outputs, first, count, out);
      for (long p = 0; p < kPoints; ++p)
        for (long c = 0; c < s.inputs; c += 48)
          Product(std::min(48L, s.inputs - c), s.outputs, count, {in(p) + c, 1, in.row},
                  {out(p), out.row, kPanel}, sums.data + (part * kPoints + p) * point + c * row,
                  row, first > begin);
    }
  });
  Parallel(pool, s.inputs, Parts(pool, s.inputs, 32), [&](long, long begin, long end) {
    for (long c = begin; c < end; ++c)
      for (long n = 0; n < s.outputs; n += kLanes)
        Transform<WeightAdjoint>(
            [&](int i, int j) {
              vec total = {};
              for (long part = 0; part < parts; ++part)
                total += at(sums.data + (part * kPoints + i * 6 + j) * point + c * row + n);
              return total;
            },
            [&](int i, int j, vec v) { at(dw + ((i * 3 + j) * s.inputs + c) * s.outputs + n) = v; });
  });
}

// ---- Entry points ----------------------------------------------------------------------------

ffi::Error Forward(ffi::ThreadPool pool, In x, In w, Out y, int64_t size, int64_t stride) {
  const Shape s(x.dimensions(), y->dimensions(), size, stride);
  (s.winograd() ? WinogradForward : PatchForward)(pool, s, x.typed_data(), w.typed_data(),
                                                  y->typed_data());
  return ffi::Error::Success();
}

ffi::Error InputGradient(ffi::ThreadPool pool, In g, In w, Out dx, int64_t size, int64_t stride) {
  const Shape s(dx->dimensions(), g.dimensions(), size, stride);
  PatchInputGradient(pool, s, g.typed_data(), w.typed_data(), dx->typed_data());
  return ffi::Error::Success();
}

ffi::Error WeightGradient(ffi::ThreadPool pool, In x, In g, Out dw, int64_t size, int64_t stride) {
  const Shape s(x.dimensions(), g.dimensions(), size, stride);
  (s.winograd() ? WinogradWeightGradient : PatchWeightGradient)(pool, s, x.typed_data(),
                                                                g.typed_data(), dw->typed_data());
  return ffi::Error::Success();
}

// Sends each pooled pixel's gradient to the first maximum of its window, as XLA and PyTorch do.
ffi::Error PoolGradient(ffi::ThreadPool pool, In x, In g, Out dx, int64_t size, int64_t stride) {
  const Shape s(x.dimensions(), g.dimensions(), size, stride);
  const long channels = s.inputs, each = s.height * s.width * channels;
  const float *input = x.typed_data(), *gradient = g.typed_data();
  float* out = dx->typed_data();
  Parallel(pool, s.batch, Parts(pool, s.batch, 1), [&](long, long begin, long end) {
    std::fill(out + begin * each, out + end * each, 0.f);
    std::vector<long> window;
    for (long p = begin * s.area(); p < end * s.area(); ++p) {
      window.clear();
      Window(s, Pixel(s, p), [&](long, long from, long n) {
        for (long i = 0; i < n; i += channels) window.push_back(from + i);
      });
      for (long c = 0; c < channels; c += kLanes) {
        vec best = at(input + window[0] + c), unspent = at(gradient + p * channels + c);
        for (long i : window) best = at(input + i + c) > best ? at(input + i + c) : best;
        for (long i : window) {
          const vec spent = at(input + i + c) == best ? unspent : vec{};
          at(out + i + c) += spent;
          unspent -= spent;
        }
      }
    }
  });
  return ffi::Error::Success();
}

auto Binding() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<In>().Arg<In>().Ret<In>()
      .Attr<int64_t>("size").Attr<int64_t>("stride");
}
}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_conv, Forward, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_conv_input_gradient, InputGradient, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_conv_weight_gradient, WeightGradient, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_pool_gradient, PoolGradient, Binding());
