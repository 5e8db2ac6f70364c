// 3x3 convolutions and their gradients, as one matrix product for each point of a Winograd scheme.

#pragma once

#include "shape.h"
#include "winograd_schemes.h"

namespace {
// Applies a rule down the columns of load(i, j), then along the rows, into store(i, j, value).
// Columns outside [first, last) are zeros, and aren't loaded.
template <class Rule, class Load, class Store>
INLINE void Transform(Load load, Store store, long first = 0, long last = Rule::kFrom) {
  vec half[Rule::kTo][Rule::kFrom], from[Rule::kFrom], to[Rule::kTo];
#pragma GCC unroll 9
  for (int j = 0; j < Rule::kFrom; ++j) {
    if (j < first || j >= last) {
      for (int i = 0; i < Rule::kTo; ++i) half[i][j] = vec{};
      continue;
    }
    for (int i = 0; i < Rule::kFrom; ++i) from[i] = load(i, j);
    Rule::Apply(from, to);
    for (int i = 0; i < Rule::kTo; ++i) half[i][j] = to[i];
  }
#pragma GCC unroll 9
  for (int i = 0; i < Rule::kTo; ++i) {
    Rule::Apply(half[i], to);
    for (int j = 0; j < Rule::kTo; ++j) store(i, j, to[j]);
  }
}

template <class Scheme>
struct Winograd {
  static constexpr long kSide = Scheme::kSide, kStride = Scheme::kStride, kBlock = Scheme::kBlock;
  static constexpr long kAcross = Scheme::InputRule::kTo, kPoints = kAcross * kAcross;

  static long Across(long pixels) { return Covering(pixels, kSide); }
  static long Tiles(const Shape& s) { return s.batch * Across(s.out_height) * Across(s.out_width); }

  // The images on one side of the convolution. A tile whose outputs start at pixel p starts at
  // p * scale - halo in them.
  struct Side { long height, width, channels, scale, halo; };
  static Side Inputs(const Shape& s) {
    return {s.height, s.width, s.inputs, kStride, Scheme::kHalo};
  }
  static Side Outputs(const Shape& s) { return {s.out_height, s.out_width, s.outputs, 1, 0}; }

  // A block of tiles in Winograd's domain: [kPoints][tile][channel].
  struct Block {
    Block(long tiles, long channels)
        : row(Stagger(channels)), point(Stagger(tiles * row)), memory(kPoints * point) {}
    float* operator()(long p, long tile = 0) const { return memory.data + p * point + tile * row; }
    long row, point;
    Scratch memory;
  };

  // Walks the tiles of outputs in order, without a division at each.
  struct Corner {
    Corner(const Shape& s, long tile)
        : image(tile / Across(s.out_width) / Across(s.out_height)),
          top(tile / Across(s.out_width) % Across(s.out_height) * kSide),
          left(tile % Across(s.out_width) * kSide) {}
    void Advance(const Shape& s) {
      if ((left += kSide) >= s.out_width) left = 0, top += kSide;
      if (top >= s.out_height) top = 0, ++image;
    }
    long image, top, left;
  };

  // The rows of pixels that some tiles complete, in kPoints shares: one to fetch with each product.
  static Wanted RowsOf(const Shape& s, const float* images, Side side, Span tiles) {
    const auto row = [&](long tile) {
      const Corner c(s, tile + Across(s.out_width) - 1);
      return c.image * side.height + (c.top ? c.top * side.scale + side.halo : 0);
    };
    const long line = side.width * side.channels, first = row(tiles.first);
    const long floats = (row(tiles.first + tiles.count) - first) * line;
    return {images + first * line, Covering(floats, kPoints)};
  }
  static Wanted Nth(Wanted share, long p) { return {share.data + p * share.floats, share.floats}; }

  // `zeros` is a row of them, which stands for the rows beyond an image.
  template <class Rule>
  static void Enter(const Shape& s, const float* images, const Side side, const float* zeros,
                    Span tiles, Block& to) {
    const long point = to.point, channels = side.channels, line = side.width * channels;
    Corner corner(s, tiles.first);
    for (long t = 0; t < tiles.count; ++t, corner.Advance(s)) {
      const float *image = images + corner.image * side.height * line, *rows[Rule::kFrom];
      for (long i = 0, y = corner.top * side.scale - side.halo; i < Rule::kFrom; ++i, ++y)
        rows[i] = y < 0 || y >= side.height ? zeros : image + y * line;
      const long left = corner.left * side.scale - side.halo, last = side.width - left;
      float* out = to(0, t);
      for (long c = 0; c < channels; c += kLanes)
        Transform<Rule>([&](int i, int j) { return at(rows[i] + ((left + j) * channels + c)); },
                        [&](int i, int j, vec v) { at(out + (i * kAcross + j) * point + c) = v; },
                        -left, last);
    }
  }

  static void Leave(const Shape& s, const Block& from, Span tiles, float* y) {
    const long point = from.point, channels = s.outputs, line = s.out_width * channels;
    Corner corner(s, tiles.first);
    for (long t = 0; t < tiles.count; ++t, corner.Advance(s)) {
      const long rows = s.out_height - corner.top, columns = s.out_width - corner.left;
      const float* in = from(0, t);
      float* out = y + (corner.image * s.out_height + corner.top) * line + corner.left * channels;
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

  // The adjoint of entering the inputs. A tile's halo is added to what earlier tiles wrote there.
  static void LeaveToInputs(const Shape& s, const Block& from, Span tiles, float* dx) {
    constexpr long kHalo = Scheme::kHalo;
    const long point = from.point, channels = s.inputs, line = s.width * channels;
    const long height = s.height, width = s.width;
    Corner corner(s, tiles.first);
    for (long t = 0; t < tiles.count; ++t, corner.Advance(s)) {
      const long top = corner.top * kStride - kHalo, left = corner.left * kStride - kHalo;
      const float* in = from(0, t);
      float* image = dx + corner.image * height * line;
      for (long c = 0; c < channels; c += kLanes)
        Transform<typename Scheme::InputAdjoint>(
            [&](int i, int j) { return at(in + (i * kAcross + j) * point + c); },
            [&](int i, int j, vec v) {
              if (top + i < 0 || top + i >= height || left + j < 0 || left + j >= width) return;
              vec& pixel = at(image + (top + i) * line + (left + j) * channels + c);
              pixel = i < kHalo || j < kHalo ? pixel + v : v;
            });
    }
  }

  // Weights in Winograd's domain, as a packed matrix [depth, columns] for each point. In `w`, the
  // nine taps lie `tap` floats apart, and the rows `row`.
  struct Weights {
    Weights(ffi::ThreadPool& pool, const float* w, long depth, long columns, long tap, long row)
        : depth(depth), point(Stagger(depth * columns)), memory(kPoints * point) {
      const long panels = columns / kPanel, point = this->point;
      Parallel(pool, panels, Parts(pool, panels, 2), [&](long, long begin, long end) {
        for (long n = begin * kPanel; n < end * kPanel; n += kPanel)
          for (long e = 0; e < depth * kPanel; e += kLanes) {
            const float* from = w + e / kPanel * row + n + e % kPanel;
            float* to = memory.data + n * depth + e;
            Transform<typename Scheme::WeightRule>(
                [&](int i, int j) { return at(from + (i * 3 + j) * tap); },
                [&](int i, int j, vec v) { at(to + (i * kAcross + j) * point) = v; });
          }
      });
    }
    Right operator()(long p) const { return {memory.data + p * point, kPanel, depth * kPanel}; }
    long depth, point;
    Scratch memory;
  };

  static void Forward(ffi::ThreadPool& pool, const Shape& s, const float* x, const float* w,
                      float* y) {
    const Weights weights(pool, w, s.inputs, s.outputs, s.inputs * s.outputs, s.outputs);
    const std::vector<float> zeros(s.width * s.inputs);
    Share(pool, Tiles(s), kBlock, [&](Blocks& blocks) {
      Block in(kBlock, s.inputs), out(kBlock, s.outputs);
      for (Span tiles = blocks.Claim(), next; tiles; tiles = next ? next : blocks.Claim()) {
        next = blocks.ClaimEarly();
        Enter<typename Scheme::InputRule>(s, x, Inputs(s), zeros.data(), tiles, in);
        const Wanted read = RowsOf(s, x, Inputs(s), next);
        const Wanted written = RowsOf(s, y, Outputs(s), tiles);
        for (long p = 0; p < kPoints; ++p)
          Product(tiles.count, s.outputs, s.inputs, {in(p), in.row, 1}, weights(p), out(p), out.row,
                  false, Nth(read, p), Nth(written, p));
        Leave(s, out, tiles, y);
      }
    });
  }

  // `w` is [outputs, patch]. It is split by image, since neighbouring tiles overlap.
  static void InputGradient(ffi::ThreadPool& pool, const Shape& s, const float* g, const float* w,
                            float* dx) {
    const Weights weights(pool, w, s.outputs, s.inputs, s.inputs, s.patch());
    const std::vector<float> zeros(s.out_width * s.outputs);
    const long each = Tiles(s) / s.batch;
    Share(pool, s.batch, Covering(kBlock, each), [&](Blocks& blocks) {
      Block in(kBlock, s.inputs), out(kBlock, s.outputs);
      while (const Span images = blocks.Claim()) {
        const long end = (images.first + images.count) * each;
        for (long first = images.first * each; first < end; first += kBlock) {
          const Span tiles{first, std::min(kBlock, end - first)};
          Enter<typename Scheme::OutputAdjoint>(s, g, Outputs(s), zeros.data(), tiles, out);
          const Wanted read = RowsOf(s, g, Outputs(s), {first + tiles.count, kBlock});
          const Wanted written = RowsOf(s, dx, Inputs(s), tiles);
          for (long p = 0; p < kPoints; ++p)
            Product(tiles.count, s.inputs, s.outputs, {out(p), out.row, 1}, weights(p), in(p),
                    in.row, false, Nth(read, p), Nth(written, p));
          LeaveToInputs(s, in, tiles, dx);
        }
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
        Enter<typename Scheme::InputRule>(s, x, Inputs(s), zeros.data(), tiles, in);
        Enter<typename Scheme::OutputAdjoint>(s, g, Outputs(s), zeros.data(), tiles, out);
        const Wanted of_x = RowsOf(s, x, Inputs(s), next);
        const Wanted of_g = RowsOf(s, g, Outputs(s), next);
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
