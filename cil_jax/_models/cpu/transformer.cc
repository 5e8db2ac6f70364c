// A transformer's float32 attention, dense layer and LayerNorm for the CPU, and their gradients,
// called through XLA's FFI.
//
// XLA writes each product to memory and reads it back, the scores several times. Here a few rows
// stay in cache until all is done with them. Exp2 and Gelu take several vectors at once, since the
// operations on any one of them wait for each other.

#include <cmath>

#include "products.h"

namespace {
typedef int whole __attribute__((vector_size(4 * kLanes)));
constexpr long kQueries = 24, kTogether = 4, kRows = 192, kRun = 384, kGroup = 4;  // At a time.
constexpr float kLog2E = 1.44269504f, kRootHalf = .70710678f;

INLINE float Total(vec v) {
  float sum = 0;
  for (long lane = 0; lane < kLanes; ++lane) sum += v[lane];
  return sum;
}

// 2^x for x <= 0: 2^n times Taylor's series on the remainder, which is within 1/2 of 0.
template <int kCount>
INLINE void Exp2(vec (&x)[kCount]) {
  constexpr float kLowest = -100.f;  // 2 to this power is still a normal float.
  constexpr float kRounding = 0x1.8p23f + 127;  // Adding it leaves n + 127 in the low bits.
  vec rounded[kCount], series[kCount];
  for (long i = 0; i < kCount; ++i) {
    x[i] = x[i] < kLowest ? vec{} + kLowest : x[i];
    rounded[i] = x[i] + kRounding;
    x[i] -= rounded[i] - kRounding;
    series[i] = vec{} + 1.5403530e-4f;
  }
#pragma GCC unroll 6
  for (const float term : {1.3333558e-3f, 9.6181291e-3f, .055504109f, .24022651f, .69314718f, 1.f})
    for (long i = 0; i < kCount; ++i) series[i] = series[i] * x[i] + term;
  for (long i = 0; i < kCount; ++i)
    x[i] = series[i] * reinterpret_cast<vec>(reinterpret_cast<whole>(rounded[i]) << 23);
}

// Replaces kTogether rows of scores by 2^(score - the row's largest), and gives their sums.
INLINE void Exponentiate(float* scores, long stride, long padded, float* totals) {
  vec most[kTogether], sums[kTogether] = {}, x[kTogether];
  float largest[kTogether];
  for (long i = 0; i < kTogether; ++i) most[i] = at(scores + i * stride);
  for (long t = kLanes; t < padded; t += kLanes)
    for (long i = 0; i < kTogether; ++i) {
      const vec score = at(scores + i * stride + t);
      most[i] = score > most[i] ? score : most[i];
    }
  for (long i = 0; i < kTogether; ++i) {
    largest[i] = most[i][0];
    for (long lane = 1; lane < kLanes; ++lane) largest[i] = std::max(largest[i], most[i][lane]);
  }
  for (long t = 0; t < padded; t += kLanes) {
    for (long i = 0; i < kTogether; ++i) x[i] = at(scores + i * stride + t) - largest[i];
    Exp2(x);
    for (long i = 0; i < kTogether; ++i) sums[i] += at(scores + i * stride + t) = x[i];
  }
  for (long i = 0; i < kTogether; ++i) totals[i] = Total(sums[i]);
}

// `qkv` is [batch, tokens, 3 * width], and `mixed` [batch, queries, width] for the first tokens.
// A head's size must be a multiple of kPanel.
ffi::Error Attention(ffi::ThreadPool pool, In qkv, Out mixed, int64_t heads) {
  const long tokens = qkv.dimensions()[1], queries = mixed->dimensions()[1];
  const long width = mixed->dimensions()[2], each = width / heads, row = 3 * width;
  const long padded = Covering(tokens, kPanel) * kPanel, stride = Stagger(padded);
  const float scale = kLog2E / std::sqrt(static_cast<float>(each));  // For powers of 2.
  const auto queries_of = [&](long item) {
    return qkv.typed_data() + item / heads * tokens * row + item % heads * each;
  };
  Share(pool, qkv.dimensions()[0] * heads, 1, [&, tokens, each, width, scale](Blocks& blocks) {
    Scratch keys(each * padded), values(tokens * each), scores(kQueries * stride);
    std::fill_n(keys.data, each * padded, 0.f);
    std::fill_n(scores.data, kQueries * stride, 0.f);
    float sums[kQueries];
    for (Span head = blocks.Claim(), next; head; head = next ? next : blocks.Claim()) {
      next = blocks.ClaimEarly();
      const float *q = queries_of(head.first), *coming = queries_of(next.first);
      float* out = mixed->typed_data() + head.first / heads * queries * width;
      out += head.first % heads * each;
      for (long t = 0; t < tokens; ++t) {
        const float *key = q + t * row + width, *value = key + width;
        float* column = keys.data + t / kPanel * each * kPanel + t % kPanel;
        for (long d = 0; d < each; d += kPanel) {
#pragma GCC unroll 16
          for (long i = 0; i < kPanel; ++i) column[(d + i) * kPanel] = scale * key[d + i];
          std::memcpy(values.data + d * tokens + t * kPanel, value + d, kPanel * sizeof(float));
        }
      }
      for (long first = 0; first < queries; first += kQueries, out += kQueries * width) {
        const long count = std::min(kQueries, queries - first);
        Product(count, padded, each, {q + first * row, row, 1}, {keys.data, kPanel, each * kPanel},
                scores.data, stride, false);
        for (long i = 0; i < count; ++i)
          std::fill_n(scores.data + i * stride + tokens, padded - tokens, -INFINITY);
        for (long i = 0; i < count; i += kTogether) {
          // A head's rows lie far apart, where the processor wouldn't look for them.
          for (long j = i; j < i + kTogether; ++j) {
            Fetch({q + (first + kQueries + j) * row, each}), Fetch({out + j * width, each});
            for (long part = 1; part < 3 && next; ++part)
              Fetch({coming + (first + j) * row + part * width, each});
          }
          Exponentiate(scores.data + i * stride, stride, padded, sums + i);
        }
        Product(count, each, tokens, {scores.data, stride, 1},
                {values.data, kPanel, tokens * kPanel}, out, width, false);
        for (long i = 0; i < count; ++i) {
          const float inverse = 1 / sums[i];
          for (long d = 0; d < each; d += kLanes) at(out + i * width + d) *= inverse;
        }
      }
    }
  });
  return ffi::Error::Success();
}

// `dqkv` is the gradient of Attention's `qkv`, given `g`, that of its `mixed`. A head's scores are
// computed again, so the forward pass keeps none.
ffi::Error AttentionGradient(ffi::ThreadPool pool, In qkv, In g, Out dqkv, int64_t heads) {
  const long tokens = qkv.dimensions()[1], queries = g.dimensions()[1];
  const long width = g.dimensions()[2], each = width / heads, row = 3 * width;
  const long padded = Covering(tokens, kPanel) * kPanel, stride = Stagger(padded);
  const long tall = Covering(queries, kTogether) * kTogether;
  const float scale = 1 / std::sqrt(static_cast<float>(each));
  Share(pool, qkv.dimensions()[0] * heads, 1, [&, tokens, each, width, scale](Blocks& blocks) {
    Scratch keys(each * padded), values(each * padded), shares(tall * stride), slopes(tall * stride);
    std::fill_n(keys.data, each * padded, 0.f);
    std::fill_n(values.data, each * padded, 0.f);
    std::fill_n(shares.data, tall * stride, 0.f);
    while (const Span head = blocks.Claim()) {
      const long image = head.first / heads, offset = head.first % heads * each;
      const float* q = qkv.typed_data() + image * tokens * row + offset;
      const float* dout = g.typed_data() + image * queries * width + offset;
      float* dq = dqkv->typed_data() + image * tokens * row + offset;
      for (long t = 0; t < tokens; ++t) {
        const long column = t / kPanel * each * kPanel + t % kPanel;
        for (long d = 0; d < each; ++d) {
          keys.data[column + d * kPanel] = kLog2E * scale * q[t * row + width + d];
          values.data[column + d * kPanel] = q[t * row + 2 * width + d];
        }
      }
      Product(queries, padded, each, {q, row, 1}, {keys.data, kPanel, each * kPanel}, shares.data,
              stride, false);
      Product(queries, padded, each, {dout, width, 1}, {values.data, kPanel, each * kPanel},
              slopes.data, stride, false);
      for (long first = 0; first < queries; first += kTogether) {
        const long count = std::min(kTogether, queries - first);
        float *p = shares.data + first * stride, *ds = slopes.data + first * stride, sums[kTogether];
        for (long i = 0; i < count; ++i)
          std::fill_n(p + i * stride + tokens, padded - tokens, -INFINITY);
        Exponentiate(p, stride, padded, sums);
        // The softmax's gradient is p (ds - p . ds).
        for (long i = 0; i < count; ++i, p += stride, ds += stride) {
          const float inverse = 1 / sums[i];
          vec products = {};
          for (long t = 0; t < padded; t += kLanes) products += (at(p + t) *= inverse) * at(ds + t);
          const float mean = Total(products);
          for (long t = 0; t < padded; t += kLanes)
            at(ds + t) = scale * at(p + t) * (at(ds + t) - mean);
        }
      }
      Product(queries, each, tokens, {slopes.data, stride, 1}, {q + width, row, kPanel}, dq, row,
              false);
      for (long t = queries; t < tokens; ++t) std::fill_n(dq + t * row, each, 0.f);
      Product(tokens, each, queries, {slopes.data, 1, stride}, {q, row, kPanel}, dq + width, row,
              false);
      Product(tokens, each, queries, {shares.data, 1, stride}, {dout, width, kPanel},
              dq + 2 * width, row, false);
    }
  });
  return ffi::Error::Success();
}

// z = |x| / sqrt 2, and series = 1 / (1 - erf z) by Abramowitz and Stegun's 7.1.28, which is within
// 3e-7 of erf.
template <int kCount>
INLINE void InverseTail(const vec (&x)[kCount], vec (&z)[kCount], vec (&series)[kCount]) {
  for (int i = 0; i < kCount; ++i) {
    z[i] = kRootHalf * reinterpret_cast<vec>(reinterpret_cast<whole>(x[i]) & 0x7fffffff);
    series[i] = vec{} + 4.30638e-5f;
  }
#pragma GCC unroll 6
  for (const float term : {2.765672e-4f, 1.520143e-4f, .0092705272f, .042282012f, .070523078f, 1.f})
    for (int i = 0; i < kCount; ++i) series[i] = series[i] * z[i] + term;
#pragma GCC unroll 4
  for (int squaring = 0; squaring < 4; ++squaring)
    for (int i = 0; i < kCount; ++i) series[i] *= series[i];
}

// x (1 + erf(x / sqrt 2)) / 2.
template <int kCount>
INLINE void Gelu(vec (&x)[kCount]) {
  vec z[kCount], series[kCount];
  InverseTail(x, z, series);
  for (int i = 0; i < kCount; ++i)
    x[i] = (x[i] > 0 ? x[i] : vec{}) - kRootHalf * (z[i] / series[i]);
}

// The same, with its slope, Phi(x) + x phi(x).
template <int kCount>
INLINE void GeluWithSlope(vec (&x)[kCount], vec (&slope)[kCount]) {
  constexpr float kPeak = .39894228f;  // phi(0).
  vec z[kCount], series[kCount];
  InverseTail(x, z, series);
  for (int i = 0; i < kCount; ++i) slope[i] = -kLog2E * z[i] * z[i];
  Exp2(slope);
  for (int i = 0; i < kCount; ++i) {
    const vec tail = .5f / series[i], below = x[i] > 0 ? 1.f - tail : tail;
    slope[i] = below + kPeak * x[i] * slope[i];
    x[i] *= below;
  }
}

// Where a part of a dense layer's output goes, and what is done with it once its sums are whole.
struct Output {
  float* y;
  long stride;
  bool add;           // Whether y has the sums so far.
  const float* bias;  // Null until the sums are whole.
  bool gelu;
  float* slopes;  // GELU's, laid out as y is, or null.

  Output From(long row, long column) const {
    const long offset = row * stride + column;
    return {y + offset, stride, add, bias ? bias + column : nullptr, gelu,
            slopes ? slopes + offset : nullptr};
  }
};

// sum += a * b, in the order written. Left to itself, GCC gathers the terms of one sum from several
// turns of an unrolled loop, so that they wait for each other and the other sums spill.
INLINE void Accumulate(vec& sum, float a, vec b) {
  vec total = sum + a * b;
#ifdef __AVX2__
  asm volatile("" : "+v"(total));
#endif
  sum = total;
}

// A dense layer's tile. Its inputs are packed as [depth / kGroup][kTallest][kGroup], so that they
// come in one stream, as the weights do.
template <int kVectors>
INLINE void DenseTile(long rows, long depth, const float* x, const float* w, long panel,
                      Output output) {
  float *const y = output.y, *const slopes = output.slopes;
  const float* const bias = output.bias;
  const long stride = output.stride;
  vec sums[kTallest][kVectors] = {};
  for (long r = 0; r < rows; ++r) {
    Fetch({y + r * stride, kVectors * kLanes});
    if (slopes) Fetch({slopes + r * stride, kVectors * kLanes});
  }
  for (long k = 0; k < depth; k += kGroup, x += kTallest * kGroup, w += kGroup * kPanel) {
#pragma GCC unroll 4
    for (long i = 0; i < kGroup; ++i) {
      const vec w0 = at(w + i * kPanel), w1 = at(w + i * kPanel + (kVectors - 1) * panel);
#pragma GCC unroll 12
      for (long r = 0; r < kTallest; ++r) {
        const float input = x[r * kGroup + i];
        Accumulate(sums[r][0], input, w0);
        if constexpr (kVectors == 2) Accumulate(sums[r][1], input, w1);
      }
    }
  }
#pragma GCC unroll 4
  for (long first = 0; first < kTallest; first += 3) {
    vec some[3 * kVectors], their_slopes[3 * kVectors];
    const auto each = [&](auto work) {
#pragma GCC unroll 6
      for (long i = 0; i < 3 * kVectors; ++i) work(i, first + i / kVectors, i % kVectors);
    };
    const auto store = [&](const vec* values, float* to) {
      each([&](long i, long r, long v) {
        if (r < rows) at(to + r * stride + v * kLanes) = values[i];
      });
    };
    each([&](long i, long r, long v) {
      some[i] = sums[r][v];
      if (output.add && r < rows) some[i] += at(y + r * stride + v * kLanes);
      if (bias) some[i] += at(bias + v * kLanes);
    });
    if (bias && slopes) GeluWithSlope(some, their_slopes), store(their_slopes, slopes);
    else if (bias && output.gelu) Gelu(some);
    store(some, y);
  }
}

template <int kVectors>
void DenseColumn(long rows, long depth, const float* x, const float* w, Output output) {
  Fetcher next_weights({w + 2 * kLanes * depth, 2 * kLanes * depth}, Covering(rows, kTallest));
  for (long r = 0; r < rows; r += kTallest) {
    next_weights();
    DenseTile<kVectors>(std::min(kTallest, rows - r), depth, x + r * depth, w,
                        kLanes < kPanel ? kLanes : depth * kPanel, output.From(r, 0));
  }
}

// Rows beyond `rows` repeat the last, and columns beyond `depth` are zeros. With kScaled, each
// input is multiplied by its element of `factors`.
template <bool kScaled>
void PackInputs(const float* x, const float* factors, long stride, long rows, long depth,
                long padded, float* packed) {
  typedef float group __attribute__((vector_size(4 * kGroup), aligned(4), may_alias));
  for (long first = 0; first < rows; first += kTallest, packed += kTallest * padded)
    for (long r = 0; r < kTallest; ++r) {
      const long offset = std::min(first + r, rows - 1) * stride;
      const float *from = x + offset, *by = factors + offset;
      float* to = packed + r * kGroup;
      Fetch({from + 2 * stride, depth});
      if constexpr (kScaled) Fetch({by + 2 * stride, depth});
      long k = 0;
#pragma GCC unroll 4
      for (; k + kGroup <= depth; k += kGroup) {
        group inputs = *reinterpret_cast<const group*>(from + k);
        if constexpr (kScaled) inputs *= *reinterpret_cast<const group*>(by + k);
        *reinterpret_cast<group*>(to + k * kTallest) = inputs;
      }
      for (long i = 0; k + i < padded; ++i)
        to[k * kTallest + i] = k + i < depth ? from[k + i] * (kScaled ? by[k + i] : 1) : 0;
    }
}

// The output is made from (x * factors) w, where `factors` may be null. The columns of w must be a
// multiple of kPanel.
ffi::Error Multiply(ffi::ThreadPool& pool, In x, const float* factors, In w, Output output) {
  const long depth = w.dimensions()[0], columns = w.dimensions()[1];
  const long rows = x.element_count() / depth, padded = Covering(depth, kGroup) * kGroup;
  const long longest = Covering(depth, Covering(depth, kRun) * kGroup) * kGroup;
  // [run][panel][k][kPanel], which is the order in which the weights are read.
  const Scratch weights(padded * columns);
  Parallel(pool, padded / kGroup, Covering(depth, 32), [&](long, long begin, long end) {
    for (long k = begin * kGroup; k < end * kGroup; k += kGroup) {
      const long first = k / longest * longest, run = std::min(longest, padded - first);
      for (long n = 0; n < columns; n += kPanel)
        for (long i = k; i < k + kGroup; ++i) {
          float* to = weights.data + first * columns + n * run + (i - first) * kPanel;
          if (i < depth) std::memcpy(to, w.typed_data() + i * columns + n, kPanel * sizeof(float));
          else std::fill_n(to, kPanel, 0.f);
        }
    }
  });
  const auto pack = factors ? PackInputs<true> : PackInputs<false>;
  Share(pool, rows, kRows, [&](Blocks& blocks) {
    const Scratch inputs(kRows * longest);
    while (const Span block = blocks.Claim())
      for (long k = 0; k < depth; k += longest) {
        const long run = std::min(longest, padded - k), first = block.first * depth + k;
        pack(x.typed_data() + first, (factors ? factors : x.typed_data()) + first, depth,
             block.count, std::min(run, depth - k), run, inputs.data);
        Output part = output;
        part.add = k > 0;
        if (k + run < padded) part.bias = part.slopes = nullptr;
        for (long n = 0; n < columns; n += 2 * kLanes) {
          const auto column = n + kLanes < columns ? DenseColumn<2> : DenseColumn<1>;
          column(block.count, run, inputs.data, weights.data + k * columns + n * run,
                 part.From(block.first, n));
        }
      }
  });
  return ffi::Error::Success();
}

// y = x w + bias, and then GELU if asked.
ffi::Error Dense(ffi::ThreadPool pool, In x, In w, In bias, Out y, bool gelu) {
  const long columns = w.dimensions()[1];
  return Multiply(pool, x, nullptr, w, {y->typed_data(), columns, false, bias.typed_data(), gelu});
}

// The same with GELU, whose slopes a backward pass will need.
ffi::Error DenseWithSlopes(ffi::ThreadPool pool, In x, In w, In bias, Out y, Out slopes) {
  const long columns = w.dimensions()[1];
  return Multiply(pool, x, nullptr, w,
                  {y->typed_data(), columns, false, bias.typed_data(), true, slopes->typed_data()});
}

// dx = (g * slopes) w, where w is that layer's transposed.
ffi::Error DenseGradient(ffi::ThreadPool pool, In g, In slopes, In w, Out dx) {
  return Multiply(pool, g, slopes.typed_data(), w, {dx->typed_data(), w.dimensions()[1]});
}

struct Spread { float mean, inverse_deviation; };

INLINE Spread SpreadOf(const float* in, long width, float epsilon) {
  vec sums = {}, squares = {};
  for (long i = 0; i < width; i += kLanes) sums += at(in + i);
  const float mean = Total(sums) / width;
  for (long i = 0; i < width; i += kLanes) squares += (at(in + i) - mean) * (at(in + i) - mean);
  return {mean, 1 / std::sqrt(Total(squares) / width + epsilon)};
}

// Over the last axis, which must be a multiple of kPanel.
ffi::Error LayerNorm(ffi::ThreadPool pool, In x, In scale, In bias, Out y, float epsilon) {
  const long width = scale.element_count(), rows = x.element_count() / width;
  Parallel(pool, rows, Covering(rows, 128), [&, width](long, long begin, long end) {
    const float *gain = scale.typed_data(), *shift = bias.typed_data();
    for (long row = begin; row < end; ++row) {
      const float* in = x.typed_data() + row * width;
      float* out = y->typed_data() + row * width;
      const auto [mean, inverse] = SpreadOf(in, width, epsilon);
      for (long i = 0; i < width; i += kLanes)
        at(out + i) = (at(in + i) - mean) * inverse * at(gain + i) + at(shift + i);
    }
  });
  return ffi::Error::Success();
}

// The gradient of LayerNorm's x, given `g`, that of its y.
ffi::Error LayerNormGradient(ffi::ThreadPool pool, In x, In scale, In g, Out dx, float epsilon) {
  const long width = scale.element_count(), rows = x.element_count() / width;
  Parallel(pool, rows, Covering(rows, 128), [&, width](long, long begin, long end) {
    const float* gain = scale.typed_data();
    for (long row = begin; row < end; ++row) {
      const float *in = x.typed_data() + row * width, *dy = g.typed_data() + row * width;
      float* out = dx->typed_data() + row * width;
      const auto [mean, inverse] = SpreadOf(in, width, epsilon);
      vec sums = {}, products = {};
      for (long i = 0; i < width; i += kLanes) {
        const vec scaled = at(dy + i) * at(gain + i);
        sums += scaled, products += scaled * (at(in + i) - mean);
      }
      const float level = Total(sums) / width, tilt = Total(products) / width * inverse * inverse;
      for (long i = 0; i < width; i += kLanes)
        at(out + i) = inverse * (at(dy + i) * at(gain + i) - level - tilt * (at(in + i) - mean));
    }
  });
  return ffi::Error::Success();
}

auto OneArray() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<In>(); }
auto ThreeArrays() { return OneArray().Arg<In>().Arg<In>().Ret<In>(); }
}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_attention, Attention,
                              OneArray().Ret<In>().Attr<int64_t>("heads"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_attention_gradient, AttentionGradient,
                              OneArray().Arg<In>().Ret<In>().Attr<int64_t>("heads"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_dense_with_slopes, DenseWithSlopes, ThreeArrays().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_dense_gradient, DenseGradient, ThreeArrays());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_layer_norm_gradient, LayerNormGradient,
                              ThreeArrays().Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_dense, Dense, ThreeArrays().Attr<bool>("gelu"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_layer_norm, LayerNorm, ThreeArrays().Attr<float>("epsilon"));
