// Ways to compute a tile of a 3x3 convolution in few multiplications (Lavin and Gray, CVPR 2016).
//
// A tile of kSide by kSide outputs is y = A'[(G w G') * (B' x B)]A, where x starts kHalo pixels
// before the tile. A scheme gives the three matrices as rules along one axis, and the adjoints
// that the gradients need. kBlock tiles are computed at a time.

#pragma once

#include "products.h"

namespace {
// F(4x4, 3x3): 36 products for 16 outputs, where patches take 144.
struct FourByFour {
  static constexpr int kSide = 4, kStride = 1, kHalo = 1, kBlock = 72;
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
  static constexpr int kSide = 2, kStride = 1, kHalo = 0, kBlock = 72;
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

// Stride 2, in 81 products for 16 outputs, where patches take 144. Along an axis, the middle tap
// meets four pixels of its own, and the outer taps share the five around them by F(4, 2).
struct StridedFourByFour {
  static constexpr int kSide = 4, kStride = 2, kHalo = 1, kBlock = 36;
  struct InputRule {
    static constexpr int kFrom = 9, kTo = 9;
    static INLINE void Apply(const vec* x, vec* t) {
      const vec a = x[6] - x[2], b = x[6] - x[4], c = 2 * (x[2] - x[4]);
      t[0] = 2 * (x[0] - x[4]) + a, t[1] = b - 2 * x[2], t[2] = b + c, t[3] = a;
      t[4] = x[8] - x[4] - 2 * a;
      for (int i = 0; i < 4; ++i) t[5 + i] = x[2 * i + 1];
    }
  };
  struct WeightRule {
    static constexpr int kFrom = 3, kTo = 9;
    static INLINE void Apply(const vec* w, vec* t) {
      t[0] = w[0] * .5f, t[1] = (w[0] + w[2]) * -.5f, t[2] = (w[2] - w[0]) * (1.f / 6);
      t[3] = (w[0] + 2 * w[2]) * (1.f / 6), t[4] = w[2], t[5] = t[6] = t[7] = t[8] = w[1];
    }
  };
  struct OutputRule {
    static constexpr int kFrom = 9, kTo = 4;
    static INLINE void Apply(const vec* m, vec* y) {
      const vec a = m[1] + m[2], b = m[1] - m[2];
      y[0] = m[0] + a + m[3] + m[5], y[1] = b + 2 * m[3] + m[6];
      y[2] = a + 4 * m[3] + m[7], y[3] = b + 8 * m[3] + m[4] + m[8];
    }
  };
  struct OutputAdjoint {
    static constexpr int kFrom = 4, kTo = 9;
    static INLINE void Apply(const vec* g, vec* t) {
      const vec a = g[0] + g[2], b = g[1] + g[3];
      t[0] = g[0], t[1] = a + b, t[2] = a - b, t[3] = g[0] + 2 * g[1] + 4 * g[2] + 8 * g[3];
      t[4] = g[3];
      for (int i = 0; i < 4; ++i) t[5 + i] = g[i];
    }
  };
  struct WeightAdjoint {
    static constexpr int kFrom = 9, kTo = 3;
    static INLINE void Apply(const vec* u, vec* w) {
      w[0] = (u[0] - u[1]) * .5f + (u[3] - u[2]) * (1.f / 6), w[1] = u[5] + u[6] + u[7] + u[8];
      w[2] = (u[2] + 2 * u[3]) * (1.f / 6) - u[1] * .5f + u[4];
    }
  };
  struct InputAdjoint {  // B
    static constexpr int kFrom = 9, kTo = 9;
    static INLINE void Apply(const vec* t, vec* x) {
      const vec a = t[0] + t[3] - 2 * t[4], b = t[1] + t[2];
      x[0] = 2 * t[0], x[2] = 2 * (t[2] - t[1]) - a, x[4] = -2 * (t[0] + t[2]) - b - t[4];
      x[6] = a + b, x[8] = t[4];
      for (int i = 0; i < 4; ++i) x[2 * i + 1] = t[5 + i];
    }
  };
};

// A whole map of 4x4 at stride 2. It only leaves out the padding: 25 products of the 36.
struct StridedTwoByTwo {
  static constexpr int kSide = 2, kStride = 2, kHalo = 0, kBlock = 72;
  struct InputRule {
    static constexpr int kFrom = 4, kTo = 5;
    static INLINE void Apply(const vec* x, vec* t) {
      t[0] = x[0], t[1] = t[2] = x[1], t[3] = x[2], t[4] = x[3];
    }
  };
  struct WeightRule {
    static constexpr int kFrom = 3, kTo = 5;
    static INLINE void Apply(const vec* w, vec* t) {
      t[0] = t[3] = w[1], t[1] = t[4] = w[2], t[2] = w[0];
    }
  };
  struct OutputRule {
    static constexpr int kFrom = 5, kTo = 2;
    static INLINE void Apply(const vec* m, vec* y) {
      y[0] = m[0] + m[1], y[1] = m[2] + m[3] + m[4];
    }
  };
  struct OutputAdjoint {
    static constexpr int kFrom = 2, kTo = 5;
    static INLINE void Apply(const vec* g, vec* t) {
      t[0] = t[1] = g[0], t[2] = t[3] = t[4] = g[1];
    }
  };
  struct WeightAdjoint {
    static constexpr int kFrom = 5, kTo = 3;
    static INLINE void Apply(const vec* u, vec* w) {
      w[0] = u[2], w[1] = u[0] + u[3], w[2] = u[1] + u[4];
    }
  };
  struct InputAdjoint {
    static constexpr int kFrom = 5, kTo = 4;
    static INLINE void Apply(const vec* t, vec* x) {
      x[0] = t[0], x[1] = t[1] + t[2], x[2] = t[3], x[3] = t[4];
    }
  };
};
}  // namespace
