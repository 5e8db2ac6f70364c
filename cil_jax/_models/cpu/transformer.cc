// A transformer's float32 attention and dense layer for the CPU, called through XLA's FFI.
//
// XLA writes each product to memory and reads it back, the scores several times. Here a few rows
// stay in cache until all is done with them.

#include <cmath>

#include "products.h"

namespace {
typedef int whole __attribute__((vector_size(4 * kLanes)));
constexpr long kQueries = 24, kRows = 96, kColumns = 384;  // At a time.
constexpr float kLowest = -80.f;  // exp of this is still a normal float.

// exp(x) for x <= 0: 2^n times Taylor's series on the remainder, which is within ln(2) / 2 of 0.
INLINE vec Exp(vec x) {
  x = x < kLowest ? vec{} + kLowest : x;
  const whole n = __builtin_convertvector(x * 1.44269504f - .5f, whole);
  const vec twos = __builtin_convertvector(n, vec);
  const vec r = x - twos * .693359375f + twos * 2.12194440e-4f;
  vec series = vec{} + 1.f / 720;
  for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f}) series = series * r + term;
  return series * reinterpret_cast<vec>((n + 127) << 23);
}

// Replaces scores by exp(score - the largest), and returns their sum.
INLINE float Exponentiate(float* scores, long padded) {
  vec most = at(scores), sums = {};
  for (long t = kLanes; t < padded; t += kLanes) most = at(scores + t) > most ? at(scores + t) : most;
  float largest = most[0], sum = 0;
  for (long lane = 1; lane < kLanes; ++lane) largest = std::max(largest, most[lane]);
  for (long t = 0; t < padded; t += kLanes) sums += at(scores + t) = Exp(at(scores + t) - largest);
  for (long lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum;
}

// `qkv` is [batch, tokens, 3 * width], and `mixed` [batch, queries, width] for the first tokens.
// A head's size must be a multiple of kPanel.
ffi::Error Attention(ffi::ThreadPool pool, In qkv, Out mixed, int64_t heads) {
  const long tokens = qkv.dimensions()[1], queries = mixed->dimensions()[1];
  const long width = mixed->dimensions()[2], each = width / heads, row = 3 * width;
  const long padded = (tokens + kPanel - 1) / kPanel * kPanel, stride = Stagger(padded);
  const long items = qkv.dimensions()[0] * heads;
  const float scale = 1 / std::sqrt(static_cast<float>(each));
  Parallel(pool, items, items, [&](long, long begin, long end) {
    Scratch keys(each * padded), values(tokens * each), scores(kQueries * stride);
    std::fill_n(keys.data, each * padded, 0.f);
    float sums[kQueries];
    for (long item = begin; item < end; ++item) {
      const float* q = qkv.typed_data() + item / heads * tokens * row + item % heads * each;
      for (long t = 0; t < tokens; ++t) {
        const float *key = q + t * row + width, *value = key + width;
        float* column = keys.data + t / kPanel * each * kPanel + t % kPanel;
        for (long d = 0; d < each; ++d) column[d * kPanel] = scale * key[d];
        for (long d = 0; d < each; d += kPanel)
          std::memcpy(values.data + d * tokens + t * kPanel, value + d, kPanel * sizeof(float));
      }
      for (long first = 0; first < queries; first += kQueries) {
        const long count = std::min(kQueries, queries - first);
        float* out = mixed->typed_data() + (item / heads * queries + first) * width + item % heads * each;
        Product(count, padded, each, {q + first * row, row, 1}, {keys.data, kPanel, each * kPanel},
                scores.data, stride, false);
        for (long i = 0; i < count; ++i) {
          std::fill(scores.data + i * stride + tokens, scores.data + i * stride + padded, -INFINITY);
          sums[i] = Exponentiate(scores.data + i * stride, padded);
        }
        Product(count, each, tokens, {scores.data, stride, 1},
                {values.data, kPanel, tokens * kPanel}, out, width, false);
        for (long i = 0; i < count; ++i)
          for (long d = 0; d < each; d += kLanes) at(out + i * width + d) *= 1 / sums[i];
      }
    }
  });
  return ffi::Error::Success();
}

// x (1 + erf(x / sqrt 2)) / 2, by Abramowitz and Stegun's 7.1.26, which is within 1.5e-7 of erf.
INLINE vec Gelu(vec x) {
  const vec z = (x < 0 ? -x : x) * .70710678f, t = 1 / (1 + .3275911f * z);
  vec series = vec{} + 1.061405429f;
  for (const float term : {-1.453152027f, 1.421413741f, -.284496736f, .254829592f})
    series = series * t + term;
  const vec tail = .5f * series * t * Exp(-z * z);
  return x * (x < 0 ? tail : 1 - tail);
}

// y = x w + bias, and then GELU if asked. The columns of w must be a multiple of kPanel.
ffi::Error Dense(ffi::ThreadPool pool, In x, In w, In bias, Out y, bool gelu) {
  const long depth = w.dimensions()[0], columns = w.dimensions()[1];
  const long rows = x.element_count() / depth, panels = columns / kPanel;
  const Scratch packed(depth * columns);
  Parallel(pool, panels, Parts(pool, panels, 4), [&](long, long begin, long end) {
    for (long k = 0; k < depth; ++k)
      for (long n = begin * kPanel; n < end * kPanel; n += kPanel)
        std::memcpy(packed.data + n * depth + k * kPanel, w.typed_data() + k * columns + n, 64);
  });
  // A part for each block of rows, so that a thread that is held up takes fewer.
  Parallel(pool, rows, (rows + kRows - 1) / kRows, [&](long, long begin, long end) {
    for (long first = 0; first < columns; first += kColumns) {
      const long count = std::min(kColumns, columns - first);
      float* out = y->typed_data() + begin * columns + first;
      Product(end - begin, count, depth, {x.typed_data() + begin * depth, depth, 1},
              {packed.data + first * depth, kPanel, depth * kPanel}, out, columns, false);
      for (long i = begin; i < end; ++i, out += columns)
        for (long n = 0; n < count; n += kLanes) {
          const vec sum = at(out + n) + at(bias.typed_data() + first + n);
          at(out + n) = gelu ? Gelu(sum) : sum;
        }
    }
  });
  return ffi::Error::Success();
}
}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    cil_attention, Attention,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<In>().Ret<In>().Attr<int64_t>("heads"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    cil_dense, Dense,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<In>().Arg<In>().Arg<In>().Ret<In>()
        .Attr<bool>("gelu"));
