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

void read(const char* from, size_t size, int ahead) {
  I32 sum = {};
  for (const char* line = from; line < from + size; line += 64) {
    if (ahead) __builtin_prefetch(line + ahead);
    sum ^= load<I32>(line);
  }
  asm volatile("" : : "m"(sum));
}

// The best distance to prefetch at differs between processors, so several take turns.
double bandwidth(int threads) {
  constexpr int kDistances[] = {0, 2048, 8192}, kPasses = 10;
  char* memory = static_cast<char*>(std::aligned_alloc(kChunkBytes, kBytes));
  madvise(memory, kBytes, MADV_HUGEPAGE);
  // In chunks, so that a slow core does not set the pace.
  const auto sweep = [&](auto visit) {
    std::atomic<size_t> next{0};
    return seconds_on(threads, [&] {
      for (size_t at; (at = next.fetch_add(kChunkBytes)) < kBytes;) visit(memory + at);
    });
  };
  sweep([](char* chunk) { std::memset(chunk, 1, kChunkBytes); });
  double seconds[3] = {};
  for (int pass = 0; pass < 3 * kPasses; ++pass)
    seconds[pass % 3] +=
        sweep([&](char* chunk) { read(chunk, kChunkBytes, kDistances[pass % 3]); });
  return kPasses * kBytes / *std::min_element(seconds, seconds + 3);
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
