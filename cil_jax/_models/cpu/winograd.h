// 3x3 convolutions of stride 1 in few multiplications (Lavin and Gray, CVPR 2016).
//
// A tile of outputs is y = A'[(G w G') * (B' x B)]A. A scheme gives the three matrices as rules
// along one axis, and the adjoints that the weights' gradient needs.

#pragma once

#include "shape.h"

namespace {
// F(4x4, 3x3): 36 products for 16 outputs, where patches take 144.
struct FourByFour {
  static constexpr int kSide = 4, kPoints = 36;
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
};

// A whole map of 2x2, most of whose patches are padding: 9 products where they take 36. Along an
// axis, y0 = w1 (x0 + x1) + (w2 - w1) x1, and y1 = w1 (x0 + x1) + (w0 - w1) x0.
struct TwoByTwo {
  static constexpr int kSide = 2, kPoints = 9;
  struct InputRule {
    static constexpr int kFrom = 2, kTo = 3;
    static INLINE void Apply(const vec* x, vec* t) { t[0] = x[0], t[1] = x[0] + x[1], t[2] = x[1]; }
  };
  struct WeightRule {
    static constexpr int kFrom = 3, kTo = 3;
    static INLINE void Apply(const vec* w, vec* t) {
      t[0] = w[0] - w[1], t[1] = w[1], t[2] = w[2] - w[1];
    }
  };
  struct OutputRule {
    static constexpr int kFrom = 3, kTo = 2;
    static INLINE void Apply(const vec* m, vec* y) { y[0] = m[1] + m[2], y[1] = m[0] + m[1]; }
  };
  struct OutputAdjoint {
    static constexpr int kFrom = 2, kTo = 3;
    static INLINE void Apply(const vec* g, vec* t) { t[0] = g[1], t[1] = g[0] + g[1], t[2] = g[0]; }
  };
  struct WeightAdjoint {
    static constexpr int kFrom = 3, kTo = 3;
    static INLINE void Apply(const vec* u, vec* w) {
      w[0] = u[0], w[1] = u[1] - u[0] - u[2], w[2] = u[2];
    }
  };
};

// Applies a rule down the columns of load(i, j), then along the rows, into store(i, j, value).
// Columns outside [first, last) are zeros, and aren't loaded.
template <class Rule, class Load, class Store>
INLINE void Transform(Load load, Store store, long first = 0, long last = Rule::kFrom) {
  vec half[Rule::kTo][Rule::kFrom], from[Rule::kFrom], to[Rule::kTo];
#pragma GCC unroll 6
  for (int j = 0; j < Rule::kFrom; ++j) {
    if (j < first || j >= last) {
      for (int i = 0; i < Rule::kTo; ++i) half[i][j] = vec{};
      continue;
    }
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

template <class Scheme>
struct Winograd {
  static constexpr long kSide = Scheme::kSide, kPoints = Scheme::kPoints;
  static constexpr long kBlock = 72;  // Tiles at a time.
  static constexpr long kAcross = Scheme::InputRule::kTo;  // Points along one axis.

  static long Across(long pixels) { return Covering(pixels, kSide); }
  static long Tiles(const Shape& s) { return s.batch * Across(s.height) * Across(s.width); }

  // A block of tiles in Winograd's domain: [kPoints][tile][channel].
  struct Block {
    Block(long tiles, long channels)
        : row(Stagger(channels)), point(Stagger(tiles * row)), memory(kPoints * point) {}
    float* operator()(long p, long tile = 0) const { return memory.data + p * point + tile * row; }
    long row, point;
    Scratch memory;
  };

  // Walks the tiles in order, without a division at each.
  struct Corner {
    Corner(const Shape& s, long tile)
        : image(tile / Across(s.width) / Across(s.height)),
          top(tile / Across(s.width) % Across(s.height) * kSide),
          left(tile % Across(s.width) * kSide) {}
    void Advance(const Shape& s) {
      if ((left += kSide) >= s.width) left = 0, top += kSide;
      if (top >= s.height) top = 0, ++image;
    }
    long image, top, left;
  };

  // The rows of pixels that some tiles complete, in kPoints shares: one to fetch with each product.
  static Wanted RowsOf(const Shape& s, const float* images, long channels, Span tiles, long halo) {
    const auto row = [&](long tile) {
      const Corner c(s, tile);
      return c.image * s.height + (c.top ? c.top + halo : 0);
    };
    const long line = s.width * channels, first = row(tiles.first + Across(s.width) - 1);
    const long floats = (row(tiles.first + tiles.count + Across(s.width) - 1) - first) * line;
    return {images + first * line, Covering(floats, kPoints)};
  }
  static Wanted Nth(Wanted share, long p) { return {share.data + p * share.floats, share.floats}; }

  // `zeros` is a row of them, which stands for the rows beyond an image.
  template <class Rule>
  static void Enter(const Shape& s, const float* images, long channels, const float* zeros,
                    Span tiles, Block& to) {
    constexpr long kHalo = (Rule::kFrom - kSide) / 2;
    const long point = to.point, line = s.width * channels;
    Corner corner(s, tiles.first);
    for (long t = 0; t < tiles.count; ++t, corner.Advance(s)) {
      const float* rows[Rule::kFrom];
      for (long i = 0, y = corner.top - kHalo; i < Rule::kFrom; ++i, ++y)
        rows[i] = y < 0 || y >= s.height ? zeros : images + (corner.image * s.height + y) * line;
      const long left = corner.left - kHalo, last = s.width - left;
      float* out = to(0, t);
      for (long c = 0; c < channels; c += kLanes)
        Transform<Rule>([&](int i, int j) { return at(rows[i] + ((left + j) * channels + c)); },
                        [&](int i, int j, vec v) { at(out + (i * kAcross + j) * point + c) = v; },
                        -left, last);
    }
  }

  static void Leave(const Shape& s, const Block& from, Span tiles, float* y) {
    const long point = from.point, channels = s.outputs, line = s.width * channels;
    Corner corner(s, tiles.first);
    for (long t = 0; t < tiles.count; ++t, corner.Advance(s)) {
      const long rows = s.height - corner.top, columns = s.width - corner.left;
      const float* in = from(0, t);
      float* out = y + (corner.image * s.height + corner.top) * line + corner.left * channels;
      const auto leave = [&](auto inside) {
        for (long c = 0; c < channels; c += kLanes)
          Transform<typename Scheme::OutputRule>(
              [&](int i, int j) { return at(in + (i * kAcross + j) * point + c); },
              [&](int i, int j, vec v) {
                if (inside(i, j)) at(out + i * line + j * channels + c) = v;
              });
      };
      if (rows >= kSide && columns >= kSide) leave([](int, int) { return true; });
      else leave([=](int i, int j) { return i < rows && j < columns; });
    }
  }

  static void Forward(ffi::ThreadPool& pool, const Shape& s, const float* x, const float* w,
                      float* y) {
    const long size = s.inputs * s.outputs, point = Stagger(size), panels = s.outputs / kPanel;
    const Scratch weights(kPoints * point);
    Parallel(pool, panels, Parts(pool, panels, 2), [&](long, long begin, long end) {
      for (long n = begin * kPanel; n < end * kPanel; n += kPanel)
        for (long e = 0; e < s.inputs * kPanel; e += kLanes) {
          const float* from = w + e / kPanel * s.outputs + n + e % kPanel;
          float* to = weights.data + n * s.inputs + e;
          Transform<typename Scheme::WeightRule>(
              [&](int i, int j) { return at(from + (i * 3 + j) * size); },
              [&](int i, int j, vec v) { at(to + (i * kAcross + j) * point) = v; });
        }
    });
    const std::vector<float> zeros(s.width * s.inputs);
    Share(pool, Tiles(s), kBlock, [&](Blocks& blocks) {
      Block in(kBlock, s.inputs), out(kBlock, s.outputs);
      for (Span tiles = blocks.Claim(), next; tiles; tiles = next ? next : blocks.Claim()) {
        next = blocks.ClaimEarly();
        Enter<typename Scheme::InputRule>(s, x, s.inputs, zeros.data(), tiles, in);
        const Wanted read = RowsOf(s, x, s.inputs, next, 1);
        const Wanted written = RowsOf(s, y, s.outputs, tiles, 0);
        for (long p = 0; p < kPoints; ++p)
          Product(tiles.count, s.outputs, s.inputs, {in(p), in.row, 1},
                  {weights.data + p * point, kPanel, s.inputs * kPanel}, out(p), out.row, false,
                  Nth(read, p), Nth(written, p));
        Leave(s, out, tiles, y);
      }
    });
  }

  static void WeightGradient(ffi::ThreadPool& pool, const Shape& s, const float* x, const float* g,
                             float* dw) {
    const long row = Stagger(s.outputs), point = Stagger(s.inputs * row);
    const long parts = SummedParts(pool, Tiles(s), 48, kPoints * point);
    const Scratch sums(parts * kPoints * point);
    const std::vector<float> zeros(s.width * std::max(s.inputs, s.outputs));
    Parallel(pool, Tiles(s), parts, [&](long part, long begin, long end) {
      Block in(kBlock, s.inputs), out(kBlock, s.outputs);
      for (long first = begin; first < end; first += kBlock) {
        const Span tiles{first, std::min(kBlock, end - first)}, next{first + kBlock, kBlock};
        Enter<typename Scheme::InputRule>(s, x, s.inputs, zeros.data(), tiles, in);
        Enter<typename Scheme::OutputAdjoint>(s, g, s.outputs, zeros.data(), tiles, out);
        const Wanted of_x = RowsOf(s, x, s.inputs, next, 1);
        const Wanted of_g = RowsOf(s, g, s.outputs, next, 0);
        for (long p = 0; p < kPoints; ++p)
          for (long c = 0; c < s.inputs; c += 48)
            Product(std::min(48L, s.inputs - c), s.outputs, tiles.count, {in(p) + c, 1, in.row},
                    {out(p), out.row, kPanel}, sums.data + (part * kPoints + p) * point + c * row,
                    row, first > begin, c ? Wanted{} : Nth(of_x, p), c ? Wanted{} : Nth(of_g, p));
      }
    });
    Parallel(pool, s.inputs, Parts(pool, s.inputs, 32), [&](long, long begin, long end) {
      for (long c = begin; c < end; ++c)
        for (long n = 0; n < s.outputs; n += kLanes)
          Transform<typename Scheme::WeightAdjoint>(
              [&](int i, int j) {
                vec total = {};
                for (long part = 0; part < parts; ++part)
                  total += at(sums.data + (part * kPoints + i * kAcross + j) * point + c * row + n);
                return total;
              },
              [&](int i, int j, vec v) {
                at(dw + ((i * 3 + j) * s.inputs + c) * s.outputs + n) = v;
              });
    });
  }
};
}  // namespace
