// Passes that treat each channel alone: BatchNorm's sums, and the 3x3, stride-2 max-pool.
//
// A "line" is an array [2, channels] of slopes and intercepts. Channels come in panels.

#pragma once

#include "shape.h"

namespace {
// Each channel's sums of g and of g x, over the pixels where the line `gate` is positive at x.
ffi::Error Sums(ffi::ThreadPool pool, In g, In x, In gate, Out sums) {
  const long channels = gate.dimensions()[1], pixels = x.element_count() / channels;
  const long run = std::max(8L, 1024 / channels);  // Pixels at a time: about a page.
  const long parts = std::clamp(pixels / (32 * run), 1L, 64L);
  const Scratch partial(parts * 2 * channels);
  Parallel(pool, pixels, parts, [&](long part, long begin, long end) {
    const float *gs = g.typed_data(), *xs = x.typed_data(), *line = gate.typed_data();
    float* total = partial.data + part * 2 * channels;
    std::fill_n(total, 2 * channels, 0.f);
    for (long first = begin; first < end; first += run) {
      const long stop = std::min(first + run, end) * channels;
      for (long c = 0; c < channels; c += kPanel) {
        vec plain[kPanel / kLanes] = {}, weighted[kPanel / kLanes] = {};
        for (long i = first * channels + c; i < stop; i += channels) {
          __builtin_prefetch(gs + i + run * channels), __builtin_prefetch(xs + i + run * channels);
          for (long v = 0, lane = 0; lane < kPanel; ++v, lane += kLanes) {
            const vec value = at(xs + i + lane);
            const vec level = value * at(line + c + lane) + at(line + channels + c + lane);
            const vec passed = level <= 0 ? vec{} : at(gs + i + lane);
            plain[v] += passed, weighted[v] += passed * value;
          }
        }
        for (long v = 0, lane = c; lane < c + kPanel; ++v, lane += kLanes)
          at(total + lane) += plain[v], at(total + channels + lane) += weighted[v];
      }
    }
  });
  for (long c = 0; c < 2 * channels; ++c) {
    double total = 0;
    for (long part = 0; part < parts; ++part) total += partial.data[part * 2 * channels + c];
    sums->typed_data()[c] = total;
  }
  return ffi::Error::Success();
}

// The offsets in an image of a pooled pixel's window. At an edge it repeats a pixel, which changes
// neither the maximum nor which pixel is the first to reach it.
INLINE void PoolWindow(const Shape& s, long row, long column, long (&offsets)[9]) {
  for (long i = 0; i < 3; ++i)
    for (long j = 0; j < 3; ++j)
      offsets[3 * i + j] = (std::clamp(2 * row + i - 1, 0L, s.height - 1) * s.width +
                            std::clamp(2 * column + j - 1, 0L, s.width - 1)) * s.inputs;
}

// Each window's largest value, or its smallest in the channels whose `slopes` are negative.
ffi::Error Pool(ffi::ThreadPool pool, In x, In slopes, Out picked) {
  const Shape s(x.dimensions(), picked->dimensions(), 3, 2);
  const long channels = s.inputs, line = s.width * channels;
  Parallel(pool, s.batch, s.batch, [&, s, channels, line](long image, long, long) {
    const float *in = x.typed_data() + image * s.height * line, *slope = slopes.typed_data();
    float* out = picked->typed_data() + image * s.area() * channels;
    for (long row = 0; row < s.out_height; ++row)
      for (long column = 0; column < s.out_width; ++column, out += channels) {
        long window[9];
        PoolWindow(s, row, column, window);
        Fetch({in + 2 * (row + 1) * line + 4 * column * channels, 4 * channels});
        for (long c = 0; c < channels; c += kLanes) {
          const vec sign = at(slope + c) < 0 ? vec{} - 1 : vec{} + 1;
          vec best = sign * at(in + window[0] + c), sum = best;
          for (long i = 1; i < 9; ++i) {
            const vec value = sign * at(in + window[i] + c);
            best = value > best ? value : best, sum += value;
          }
          at(out + c) = sum == sum ? sign * best : sum;  // A comparison alone would hide a NaN.
        }
      }
  });
  return ffi::Error::Success();
}

// dx is the line `rest` at x, plus each pooled pixel's g at the first pixel of its window that
// equals `picked`, as in XLA and PyTorch.
ffi::Error PoolGradient(ffi::ThreadPool pool, In x, In picked, In g, In rest, Out dx) {
  const Shape s(x.dimensions(), g.dimensions(), 3, 2);
  const long channels = s.inputs, line = s.width * channels;
  Parallel(pool, s.batch, s.batch, [&, s, channels, line](long image, long, long) {
    const float *in = x.typed_data() + image * s.height * line, *slope = rest.typed_data();
    const float *chosen = picked.typed_data(), *gradient = g.typed_data();
    float* out = dx->typed_data() + image * s.height * line;
    for (long row = 0, p = image * s.area() * channels; row < s.out_height; ++row) {
      for (long i = 2 * row * line; i < std::min(2 * row + 2, s.height) * line; i += channels)
        for (long c = 0; c < channels; c += kLanes)
          at(out + i + c) = at(in + i + c) * at(slope + c) + at(slope + channels + c);
      for (long column = 0; column < s.out_width; ++column, p += channels) {
        long window[9];
        PoolWindow(s, row, column, window);
        const long ahead = 2 * (row + 1) * line + 4 * column * channels;
        Fetch({in + ahead, 4 * channels}), Fetch({out + ahead, 4 * channels});
        for (long c = 0; c < channels; c += kLanes) {
          const vec best = at(chosen + p + c);
          vec unspent = at(gradient + p + c);
          for (long i : window) {
            const auto wins = at(in + i + c) == best;
            at(out + i + c) += wins ? unspent : vec{};
            unspent = wins ? vec{} : unspent;
          }
        }
      }
    }
  });
  return ffi::Error::Success();
}
}  // namespace
