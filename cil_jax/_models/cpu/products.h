// What the CPU's kernels share: vectors, threads, and a blocked float32 matrix product.
// Sums are split statically, so a result depends on the thread count but never on timing.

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

// How many pieces of this size cover n.
INLINE long Covering(long n, long size) { return (n + size - 1) / size; }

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

// For a sum in which each part has a total of its own, of so many floats. While the totals are
// small, there are several for each thread, so that one that is held up takes fewer.
long SummedParts(ffi::ThreadPool& pool, long items, long least, long floats) {
  const long each = std::clamp((1L << 18) / floats, 1L, 16L);
  const long threads = Parts(pool, items, least);
  return threads * std::clamp(items / (threads * least), 1L, each);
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

struct Span {
  long first = 0, count = 0;
  explicit operator bool() const { return count > 0; }
};

// Deals out [0, items) in blocks of at most `most`. Their number is about a multiple of the
// threads', so that all finish together.
class Blocks {
 public:
  Blocks(long items, long most, long threads) : items_(items), threads_(threads) {
    const long count = Covering(items, most * threads) * threads;
    size_ = std::min(most, Covering(items, count * kTallest) * kTallest);
  }
  Span Claim() {
    const long first = next_.fetch_add(size_);
    return {first, std::clamp(items_ - first, 0L, size_)};
  }
  // For a thread that is still busy. It gets none of the last blocks, which another could start.
  Span ClaimEarly() { return next_ + 2 * threads_ * size_ < items_ ? Claim() : Span{}; }

 private:
  long items_, threads_, size_;
  std::atomic<long> next_{0};
};

// Calls work(blocks) once on each thread. One that is held up then takes fewer blocks.
void Share(ffi::ThreadPool& pool, long items, long most, const std::function<void(Blocks&)>& work) {
  if (items == 0) return;
  const long threads = Parts(pool, items, std::min(most, 12L));
  Blocks blocks(items, most, threads);
  Parallel(pool, threads, threads, [&](long, long, long) { work(blocks); });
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

// Memory that will be wanted soon. Fetching it amid arithmetic hides the wait for it. It may run
// past its array's end, since a prefetch never faults.
struct Wanted { const float* data = nullptr; long floats = 0; };

INLINE void Fetch(Wanted wanted) {
  for (long i = 0; i < wanted.floats; i += kPanel) __builtin_prefetch(wanted.data + i, 0, 2);
}

// Fetches it in equal shares.
struct Fetcher {
  Fetcher(Wanted all, long shares)
      : share{all.data, all.floats ? Covering(all.floats, shares * kPanel) * kPanel : 0} {}
  INLINE void operator()() { Fetch(share), share.data += share.floats; }
  Wanted share;
};

template <int kVectors, class F>
INLINE void Column(long rows, long depth, Left a, Right b, float* c, long stride, bool add,
                   F before_tile) {
  for (long done; rows > 0; rows -= done, a.data += done * a.row, c += done * stride) {
    before_tile();
    // A tile of under four rows waits on its own sums, so the last two tiles share what is left.
    if (rows == kTallest || rows >= kTallest + 3)
      Tile<kTallest, kVectors>(depth, a, b, c, stride, add), done = kTallest;
    else if (rows >= 4) Tile<4, kVectors>(depth, a, b, c, stride, add), done = 4;
    else if (rows == 3) Tile<3, kVectors>(depth, a, b, c, stride, add), done = 3;
    else Tile<1, kVectors>(depth, a, b, c, stride, add), done = 1;
  }
}

// c[rows, columns] (+)= a[rows, depth] b[depth, columns]
__attribute__((noinline)) void Product(long rows, long columns, long depth, Left a, Right b,
                                       float* c, long stride, bool add, Wanted one = {},
                                       Wanted other = {}) {
  const long runs = Covering(depth, kDepth), longest = Covering(depth, runs);
  const long tiles = runs * Covering(columns, 2 * kLanes) * Covering(rows, kTallest);
  Fetcher fetch_one(one, tiles), fetch_other(other, tiles);
  const auto fetch = [&] { fetch_one(), fetch_other(); };
  for (long k = 0; k < depth; k += longest, add = true) {
    const long run = std::min(longest, depth - k);
    const Left strip{a.data + k * a.depth, a.row, a.depth};
    for (long n = 0; n < columns; n += 2 * kLanes) {
      const Right panel{b.data + k * b.depth + n / kPanel * b.panel, b.depth,
                        kLanes < kPanel ? kLanes : b.panel};
      if (n + kLanes < columns) Column<2>(rows, run, strip, panel, c + n, stride, add, fetch);
      else Column<1>(rows, run, strip, panel, c + n, stride, add, fetch);
    }
  }
}
}  // namespace
