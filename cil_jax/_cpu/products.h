// What the CPU's kernels share: vectors, threads, and a blocked float32 matrix product.
// Work is split statically, so a result depends on the thread count but never on timing.

#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace {
namespace ffi = xla::ffi;
using In = ffi::Buffer<ffi::F32>;
using Out = ffi::ResultBuffer<ffi::F32>;
using Floats = std::unique_ptr<float[]>;
#ifdef __AVX512F__
constexpr long kLanes = 16, kTallest = 12;  // Rows of a tile: as many as the registers hold.
#else
constexpr long kLanes = 8, kTallest = 6;
#endif
typedef float vec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
constexpr long kPanel = 16, kDepth = 2048 / kLanes;

#define INLINE inline __attribute__((always_inline))
INLINE vec& at(float* p) { return *reinterpret_cast<vec*>(p); }
INLINE vec at(const float* p) { return *reinterpret_cast<const vec*>(p); }

// Strides that are multiples of a large power of two would share a few cache sets.
long Stagger(long n) { return n % 64 == 0 ? n + kPanel : n; }

// An uninitialised buffer that starts on a cache line.
struct Scratch {
  explicit Scratch(long n) : owner(new float[n + kPanel]) {
    data = owner.get() + (-reinterpret_cast<uintptr_t>(owner.get()) % 64) / sizeof(float);
  }
  Floats owner;
  float* data;
};

long Parts(ffi::ThreadPool& pool, long items, long least) {
  return std::max(1L, std::min<long>(pool.num_threads(), items / least));
}

// Calls work(part, begin, end) over [0, items). The caller claims parts too and waits only
// for parts already running, so a pool whose threads are all busy cannot deadlock it.
void Parallel(ffi::ThreadPool& pool, long items, long parts,
              const std::function<void(long, long, long)>& work) {
  struct Counts { std::atomic<long> claimed{0}, finished{0}; };
  auto counts = std::make_shared<Counts>();
  auto drain = [counts, items, parts, work = &work] {
    for (long part; (part = counts->claimed++) < parts; counts->finished++)
      (*work)(part, items * part / parts, items * (part + 1) / parts);
  };
  const long threads = std::min<long>(parts, pool.num_threads());
  for (long helper = 1; helper < threads; ++helper) pool.Schedule(decltype(drain)(drain));
  drain();
  while (counts->finished < parts) std::this_thread::yield();
}

struct Left { const float* data; long row, depth; };     // a[m, k] = data[m * row + k * depth]
struct Right { const float* data; long depth, panel; };  // columns come in panels of kPanel

// kRows rows of kVectors vectors. The second vector lies `b.panel` after the first.
template <int kRows, int kVectors>
INLINE void Tile(long depth, Left a, Right b, float* c, long stride, bool add) {
  vec sums[kRows][kVectors] = {};
#pragma GCC unroll 4
  for (long k = 0; k < depth; ++k, a.data += a.depth, b.data += b.depth) {
    const vec b0 = at(b.data), b1 = at(b.data + (kVectors - 1) * b.panel);
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) {
      sums[r][0] += a.data[r * a.row] * b0;
      if constexpr (kVectors == 2) sums[r][1] += a.data[r * a.row] * b1;
    }
  }
#pragma GCC unroll 12
  for (int r = 0; r < kRows; ++r, c += stride)
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v)
      at(c + v * kLanes) = add ? at(c + v * kLanes) + sums[r][v] : sums[r][v];
}

template <int kVectors>
INLINE void Column(long rows, long depth, Left a, Right b, float* c, long stride, bool add) {
  for (long done; rows > 0; rows -= done, a.data += done * a.row, c += done * stride) {
    if (rows >= kTallest && rows != 8)
      Tile<kTallest, kVectors>(depth, a, b, c, stride, add), done = kTallest;
    else if (rows >= 4) Tile<4, kVectors>(depth, a, b, c, stride, add), done = 4;
    else Tile<1, kVectors>(depth, a, b, c, stride, add), done = 1;
  }
}

// c[rows, columns] (+)= a[rows, depth] b[depth, columns]
__attribute__((noinline)) void Product(long rows, long columns, long depth, Left a, Right b,
                                       float* c, long stride, bool add) {
  for (long k = 0; k < depth; k += kDepth, add = true) {
    const long run = std::min(kDepth, depth - k);
    const Left strip{a.data + k * a.depth, a.row, a.depth};
    for (long n = 0; n < columns; n += 2 * kLanes) {
      const Right panel{b.data + k * b.depth + n / kPanel * b.panel, b.depth,
                        kLanes < kPanel ? kLanes : b.panel};
      if (n + kLanes < columns) Column<2>(rows, run, strip, panel, c + n, stride, add);
      else Column<1>(rows, run, strip, panel, c + n, stride, add);
    }
  }
}
}  // namespace
