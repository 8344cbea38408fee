// Prints what this machine can do in a second: `limits THREADS bytes|bf16|int8`.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "../../custom_ops/cpu/kernels/simd.h"

using namespace fdmtp::FDMTP_ISA;

// Far more than any cache holds.
constexpr size_t kBytes = size_t{1} << 30, kChunkBytes = 2 << 20;
constexpr int kSums = 12, kSteps = 30'000'000;

#ifdef __aarch64__
#define IN_REGISTER "w"
#else
#define IN_REGISTER "x"
#endif

template <class Body>
double seconds_on(int threads, Body body) {
  std::vector<std::thread> running;
  const auto started = std::chrono::steady_clock::now();
  for (int thread = 0; thread < threads; ++thread) running.emplace_back(body);
  for (std::thread& each : running) each.join();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
}

// Reads a chunk's worth, from several places at once. They must not share the cache's sets.
template <int kPlaces, int kAhead>
void read(const char* memory, size_t at) {
  constexpr size_t kShare = kChunkBytes / kPlaces, kStride = kBytes / kPlaces + 17 * 64;
  const char* first = memory + at / kPlaces;
  I32 sum = {};
  for (const char* line = first; line < first + kShare; line += 64) {
    FDMTP_UNROLL
    for (int place = 0; place < kPlaces; ++place) {
      if (kAhead) __builtin_prefetch(line + place * kStride + kAhead);
      sum ^= load<I32>(line + place * kStride);
    }
  }
  asm volatile("" : : "m"(sum));
}

// The fastest way to read differs between processors, so several take turns.
double bandwidth(int threads) {
  constexpr int kWays = 4, kPasses = 8;
  constexpr void (*kReads[kWays])(const char*, size_t) = {read<1, 0>, read<1, 2048>, read<1, 8192>,
                                                          read<4, 512>};
  char* memory = static_cast<char*>(std::aligned_alloc(kChunkBytes, kBytes + kChunkBytes));
  madvise(memory, kBytes, MADV_HUGEPAGE);
  // In chunks, so that a slow core does not set the pace.
  const auto sweep = [&](auto visit) {
    std::atomic<size_t> next{0};
    return seconds_on(threads, [&] {
      for (size_t at; (at = next.fetch_add(kChunkBytes)) < kBytes;) visit(memory, at);
    });
  };
  sweep([](char* all, size_t at) { std::memset(all + at, 1, kChunkBytes); });
  double seconds[kWays] = {};
  for (int pass = 0; pass < kWays * kPasses; ++pass)
    seconds[pass % kWays] += sweep(kReads[pass % kWays]);
  return kPasses * kBytes / *std::min_element(seconds, seconds + kWays);
}

// `step` multiplies and adds `terms` pairs in each lane.
template <class Sum, class Step>
double operations(int threads, int terms, Step step) {
  const double seconds = seconds_on(threads, [&] {
    Sum sums[kSums] = {}, factor = {};
    for (int i = 0; i < kSteps; ++i) {
      FDMTP_UNROLL
      for (int s = 0; s < kSums; ++s) {
        asm volatile("" : "+" IN_REGISTER(factor));  // Otherwise the sums are seen to be equal.
        sums[s] = step(sums[s], factor);
      }
    }
    FDMTP_UNROLL
    for (int s = 0; s < kSums; ++s) asm volatile("" : : IN_REGISTER(sums[s]));
  });
  return 2.0 * terms * kLanes * kSums * kSteps * threads / seconds;
}

double limit(int threads, const std::string& kind) {
  if (kind == "bytes") return bandwidth(threads);
  if (kind == "int8")
    return operations<I32>(threads, 4, [](I32 sum, I32 x) { return dot4(sum, x, x); });
#ifdef FDMTP_HAS_BF16_DOT
  return operations<F32>(threads, 2, [](F32 sum, F32 x) { return dot2(sum, (I32)x, (I32)x); });
#else
  return operations<F32>(threads, 1, [](F32 sum, F32 x) { return fma(x, x, sum); });
#endif
}

int main(int, char** arguments) {
  std::printf("%g\n", limit(std::stoi(arguments[1]), arguments[2]));
}
