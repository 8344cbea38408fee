#include "thread_pool.h"

#include <algorithm>
#include <chrono>

namespace fdmtp {
namespace {

// Long enough to bridge the Python between two passes of one step.
constexpr auto kSpinTime = std::chrono::microseconds(1000);
constexpr int kSpinsPerYield = 256;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns -1 once the range is empty.
int claim(std::atomic<uint64_t>& range, bool from_front) {
  uint64_t seen = range.load(std::memory_order_relaxed);
  for (;;) {
    const uint32_t first = seen, end = seen >> 32;
    if (first >= end) return -1;
    const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
    if (range.compare_exchange_weak(seen, rest, std::memory_order_acquire))
      return from_front ? first : end - 1;
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  for (int thread = 1; thread < threads; ++thread)
    helpers_.emplace_back(&ThreadPool::serve, this, thread);
}

ThreadPool::~ThreadPool() {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    stopping_ = true;
    ++job_;
  }
  wake_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::run(int chunks, const void* body, Call call) {
  counts_ = {counts_.barriers + (chunks > 1), std::max(counts_.most_chunks, chunks)};
  if (chunks <= 1 || helpers_.empty()) {
    for (int chunk = 0; chunk < chunks; ++chunk) call(body, chunk);
    return;
  }
  body_ = body;
  call_ = call;
  unfinished_.store(chunks, std::memory_order_relaxed);
  const uint64_t threads = shares_.size();
  for (uint64_t thread = 0; thread < threads; ++thread) {
    const uint64_t first = chunks * thread / threads, end = chunks * (thread + 1) / threads;
    shares_[thread].range.store(end << 32 | first, std::memory_order_release);
  }
  ++job_;
  if (sleepers_ > 0) {
    std::lock_guard<std::mutex> lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  for (int spins = 1; unfinished_.load(std::memory_order_acquire) > 0; ++spins)
    spins % kSpinsPerYield ? relax() : std::this_thread::yield();
}

void ThreadPool::drain(int thread) {
  const int threads = shares_.size();
  int finished = 0;
  for (int offset = 0; offset < threads; ++offset) {
    std::atomic<uint64_t>& range = shares_[(thread + offset) % threads].range;
    for (int chunk; (chunk = claim(range, offset == 0)) >= 0; ++finished) call_(body_, chunk);
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  for (;;) {
    const uint64_t job = job_;
    if (stopping_) return;
    drain(thread);
    wait_for_job(job);
  }
}

void ThreadPool::wait_for_job(uint64_t last_job) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spins = 0; spins < kSpinsPerYield; ++spins) {
      if (job_.load(std::memory_order_relaxed) != last_job) return;
      relax();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);

  std::unique_lock<std::mutex> lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, [&] { return job_ != last_job; });
  --sleepers_;
}

}  // namespace fdmtp
