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
INLINE void Exp2(vec (&x)[kTogether]) {
  constexpr float kLowest = -100.f;  // 2 to this power is still a normal float.
  constexpr float kRounding = 0x1.8p23f + 127;  // Adding it leaves n + 127 in the low bits.
  vec rounded[kTogether], series[kTogether];
  for (long i = 0; i < kTogether; ++i) {
    x[i] = x[i] < kLowest ? vec{} + kLowest : x[i];
    rounded[i] = x[i] + kRounding;
    x[i] -= rounded[i] - kRounding;
    series[i] = vec{} + 1.5403530e-4f;
  }
#pragma GCC unroll 6
  for (const float term : {1.3333558e-3f, 9.6181291e-3f, .055504109f, .24022651f, .69314718f, 1.f})
    for (long i = 0; i < kTogether; ++i) series[i] = series[i] * x[i] + term;
  for (long i = 0; i < kTogether; ++i)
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

// GELU and its slope, Phi(x) + x phi(x), for a number of elements that kPanel divides.
ffi::Error GeluWithSlope(ffi::ThreadPool pool, In in, Out y, Out slope) {
  constexpr float kPeak = .39894228f;  // phi(0).
  const long vectors = in.element_count() / kLanes, groups = Covering(vectors, kTogether);
  Parallel(pool, groups, Covering(groups, 4096), [&](long, long begin, long end) {
    for (long group = begin; group < end; ++group) {
      vec x[kTogether], z[kTogether], series[kTogether], bell[kTogether];
      long places[kTogether];  // A last group that is short repeats its last vector.
      for (long i = 0; i < kTogether; ++i) {
        places[i] = std::min(group * kTogether + i, vectors - 1) * kLanes;
        x[i] = at(in.typed_data() + places[i]);
      }
      InverseTail(x, z, series);
      for (long i = 0; i < kTogether; ++i) bell[i] = -kLog2E * z[i] * z[i];
      Exp2(bell);
      for (long i = 0; i < kTogether; ++i) {
        const vec tail = .5f / series[i], below = x[i] > 0 ? 1.f - tail : tail;
        at(y->typed_data() + places[i]) = x[i] * below;
        at(slope->typed_data() + places[i]) = below + kPeak * x[i] * bell[i];
      }
    }
  });
  return ffi::Error::Success();
}

// A dense layer's tile. Its inputs are packed as [depth / kGroup][kTallest][kGroup], so that they
// come in one stream, as the weights do. `bias` is null until the sums are whole.
template <int kVectors>
INLINE void DenseTile(long rows, long depth, const float* x, const float* w, long panel, float* y,
                      long stride, bool add, const float* bias, bool gelu) {
  vec sums[kTallest][kVectors] = {};
  for (long r = 0; r < rows; ++r) Fetch({y + r * stride, kVectors * kLanes});
  for (long k = 0; k < depth; k += kGroup, x += kTallest * kGroup, w += kGroup * kPanel) {
#pragma GCC unroll 4
    for (long i = 0; i < kGroup; ++i) {
      const vec w0 = at(w + i * kPanel), w1 = at(w + i * kPanel + (kVectors - 1) * panel);
#pragma GCC unroll 12
      for (long r = 0; r < kTallest; ++r) {
        sums[r][0] += x[r * kGroup + i] * w0;
        if constexpr (kVectors == 2) sums[r][1] += x[r * kGroup + i] * w1;
      }
    }
  }
#pragma GCC unroll 4
  for (long first = 0; first < kTallest; first += 3) {
    vec some[3 * kVectors];
    const auto each = [&](auto work) {
#pragma GCC unroll 6
      for (long i = 0; i < 3 * kVectors; ++i)
        work(some[i], first + i / kVectors, i % kVectors);
    };
    each([&](vec& sum, long r, long v) {
      sum = sums[r][v];
      if (add && r < rows) sum += at(y + r * stride + v * kLanes);
      if (bias) sum += at(bias + v * kLanes);
    });
    if (bias && gelu) Gelu(some);
    each([&](vec& sum, long r, long v) {
      if (r < rows) at(y + r * stride + v * kLanes) = sum;
    });
  }
}

template <int kVectors>
void DenseColumn(long rows, long depth, const float* x, const float* w, float* y, long stride,
                 bool add, const float* bias, bool gelu) {
  Fetcher next_weights({w + 2 * kLanes * depth, 2 * kLanes * depth}, Covering(rows, kTallest));
  for (long r = 0; r < rows; r += kTallest) {
    next_weights();
    DenseTile<kVectors>(std::min(kTallest, rows - r), depth, x + r * depth, w,
                        kLanes < kPanel ? kLanes : depth * kPanel, y + r * stride, stride, add, bias,
                        gelu);
  }
}

// Rows beyond `rows` repeat the last, and columns beyond `depth` are zeros.
void PackInputs(const float* x, long stride, long rows, long depth, long padded, float* packed) {
  for (long first = 0; first < rows; first += kTallest, packed += kTallest * padded)
    for (long r = 0; r < kTallest; ++r) {
      const float* from = x + std::min(first + r, rows - 1) * stride;
      float* to = packed + r * kGroup;
      Fetch({from + 2 * stride, depth});
      long k = 0;
#pragma GCC unroll 4
      for (; k + kGroup <= depth; k += kGroup)
        std::memcpy(to + k * kTallest, from + k, kGroup * sizeof(float));
      for (long i = 0; k + i < padded; ++i) to[k * kTallest + i] = k + i < depth ? from[k + i] : 0;
    }
}

// y = x w + bias, and then GELU if asked. The columns of w must be a multiple of kPanel.
ffi::Error Dense(ffi::ThreadPool pool, In x, In w, In bias, Out y, bool gelu) {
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
  Share(pool, rows, kRows, [&](Blocks& blocks) {
    const Scratch inputs(kRows * longest);
    while (const Span block = blocks.Claim())
      for (long k = 0; k < depth; k += longest) {
        const long run = std::min(longest, padded - k);
        PackInputs(x.typed_data() + block.first * depth + k, depth, block.count,
                   std::min(run, depth - k), run, inputs.data);
        for (long n = 0; n < columns; n += 2 * kLanes) {
          const auto column = n + kLanes < columns ? DenseColumn<2> : DenseColumn<1>;
          column(block.count, run, inputs.data, weights.data + k * columns + n * run,
                 y->typed_data() + block.first * columns + n, columns, k > 0,
                 k + run == padded ? bias.typed_data() + n : nullptr, gelu);
        }
      }
  });
  return ffi::Error::Success();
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
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_gelu, GeluWithSlope, OneArray().Ret<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_layer_norm_gradient, LayerNormGradient,
                              ThreeArrays().Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_dense, Dense, ThreeArrays().Attr<bool>("gelu"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(cil_layer_norm, LayerNorm, ThreeArrays().Attr<float>("epsilon"));
