// The 7x7, stride-2 stem over three colours, with Winograd's F(3, 4) down the image.
//
// Taken in pairs, the rows meet four taps at stride 1. Three rows of outputs then need six
// products of depth 42, where patches need three of depth 147. Across, it reads patches in place,
// as stem.h does.

#pragma once

#include "winograd.h"

namespace {
class LargeStem {
 public:
  static void Forward(ffi::ThreadPool& pool, const Shape& s, const float* x, const float* w,
                      float* y) {
    const long size = kPatch * s.outputs, line = s.out_width * s.outputs;
    const Scratch panels(kPoints * size);
    for (long k = 0; k < kPatch; ++k)
      for (long n = 0; n < s.outputs; n += kLanes) {
        float* to = panels.data + n / kPanel * kPanel * kPatch + k * kPanel + n % kPanel;
        for (long p = 0; p < kPoints; ++p) {
          vec sum = {};
          for (long tap = 0; tap < Taps(k); ++tap)
            sum += kWeightRule[p][tap] * at(w + KernelRow(k, tap) * s.outputs + n);
          at(to + p * size) = sum;
        }
      }
    Share(pool, s.batch, 1, [&, line](Blocks& images) {
      LargeStem stem(s);
      const long point = stem.point_;
      float* m = stem.outputs_.data;
      while (const Span image = images.Claim()) {
        stem.Pair(x, image.first);
        for (long row = 0; row < s.out_height; row += kRows) {
          float* out = y + (image.first * s.out_height + row) * line;
          const long rows = std::min(kRows, s.out_height - row);
          stem.Enter(row);
          for (long p = 0; p < kPoints; ++p)
            Product(s.out_width, s.outputs, kPatch, {stem.Strip(p), kStep, 1},
                    {panels.data + p * size, kPanel, kPatch * kPanel}, m + p * point, s.outputs,
                    false, {out + p * line / 2, line / 2});
          for (long i = 0; i < line; i += kLanes) {
            const auto of = [&](long p) { return at(m + p * point + i); };
            const vec a = of(1) + of(2), b = of(1) - of(2), c = of(3) + of(4), d = of(3) - of(4);
            at(out + i) = of(0) + a + c;
            if (rows > 1) at(out + line + i) = b + 2 * d;
            if (rows > 2) at(out + 2 * line + i) = a + 4 * c + of(5);
          }
        }
      }
    });
  }

  static void WeightGradient(ffi::ThreadPool& pool, const Shape& s, const float* x, const float* g,
                             float* dw) {
    const long size = kPatch * s.outputs, line = s.out_width * s.outputs;
    const long parts = SummedParts(pool, s.batch, 1, kPoints * size);
    const Scratch sums(parts * kPoints * size);
    Parallel(pool, s.batch, parts, [&, line](long part, long begin, long end) {
      LargeStem stem(s);
      const long point = stem.point_;
      float* m = stem.outputs_.data;
      for (long image = begin; image < end; ++image) {
        stem.Pair(x, image);
        for (long row = 0; row < s.out_height; row += kRows) {
          const float* in = g + (image * s.out_height + row) * line;
          const long rows = std::min(kRows, s.out_height - row);
          stem.Enter(row);
          for (long i = 0; i < line; i += kLanes) {
            const auto of = [&](long r) { return r < rows ? at(in + r * line + i) : vec{}; };
            const vec first = of(0), middle = of(1), last = of(2);
            const vec a = first + last, c = first + 4 * last, d = 2 * middle;
            const vec t[kPoints] = {first, a + middle, a - middle, c + d, c - d, last};
            for (long p = 0; p < kPoints; ++p) at(m + p * point + i) = t[p];
          }
          for (long p = 0; p < kPoints; ++p)
            Product(kPatch, s.outputs, s.out_width, {stem.Strip(p), 1, kStep},
                    {m + p * point, s.outputs, kPanel}, sums.data + (part * kPoints + p) * size,
                    s.outputs, image > begin || row > 0,
                    {in + rows * line + p * line / 2, line / 2});
        }
      }
    });
    for (long part = 1; part < parts; ++part)
      for (long i = 0; i < kPoints * size; i += kLanes)
        at(sums.data + i) += at(sums.data + part * kPoints * size + i);
    for (long k = 0; k < kPatch; ++k)
      for (long tap = 0; tap < Taps(k); ++tap)
        for (long n = 0; n < s.outputs; n += kLanes) {
          vec total = {};
          for (long p = 0; p < kPoints; ++p)
            total += kWeightRule[p][tap] * at(sums.data + p * size + k * s.outputs + n);
          at(dw + KernelRow(k, tap) * s.outputs + n) = total;
        }
  }

 private:
  // A pair of rows is stored as [column][row][colour], with a margin of zeros.
  static constexpr long kSize = 7, kPad = 3, kColours = 3, kRows = 3, kPoints = 6;
  static constexpr long kColumn = 2 * kColours, kStep = 2 * kColumn, kPatch = kSize * kColumn;
  static constexpr float kWeightRule[kPoints][4] = {
      {.25f, 0, 0, 0},
      {-1.f / 6, -1.f / 6, -1.f / 6, -1.f / 6},
      {-1.f / 6, 1.f / 6, -1.f / 6, 1.f / 6},
      {1.f / 24, 1.f / 12, 1.f / 6, 1.f / 3},
      {1.f / 24, -1.f / 12, 1.f / 6, -1.f / 3},
      {0, 0, 0, 1}};

  // Element k of a patch belongs to a pair's first row, which meets four taps, or to its second.
  static long Second(long k) { return k / kColours % 2; }
  static long Taps(long k) { return 4 - Second(k); }
  static long KernelRow(long k, long tap) {
    return ((2 * tap + Second(k)) * kSize + k / kColumn) * kColours + k % kColours;
  }

  explicit LargeStem(const Shape& s)
      : s_(s), pair_(Stagger(Covering((s.width + kSize) * kColumn, kPanel) * kPanel)),
        point_(Stagger(s.out_width * s.outputs)), pairs_((s.out_height + kPoints) * pair_),
        strips_(kPoints * pair_), outputs_(kPoints * point_) {}

  void Pair(const float* x, long image) {
    const long width = s_.width;
    for (long y = 0; y < s_.height; ++y) {
      const float* from = x + (image * s_.height + y) * width * kColours;
      float* to = &pairs_[(y + kPad) / 2 * pair_ + kPad * kColumn + (y + kPad) % 2 * kColours];
#pragma GCC unroll 4
      for (long j = 0; j < width; ++j)
        std::memcpy(to + j * kColumn, from + j * kColours, kColours * sizeof(float));
    }
  }

  // Fills the strips for three rows of outputs. F(3, 4) has the input rule of F(4, 3).
  void Enter(long row) {
    const long pair = pair_;
    const float* in = &pairs_[row * pair];
    float* out = strips_.data;
    for (long i = 0; i < pair; i += kLanes) {
      vec from[kPoints], to[kPoints];
      for (long p = 0; p < kPoints; ++p) from[p] = at(in + p * pair + i);
      FourByFour::InputRule::Apply(from, to);
      for (long p = 0; p < kPoints; ++p) at(out + p * pair + i) = to[p];
    }
  }

  const float* Strip(long p) const { return strips_.data + p * pair_; }

  const Shape s_;
  const long pair_, point_;
  std::vector<float> pairs_;
  const Scratch strips_, outputs_;
};
}  // namespace
