#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace fdmtp {

inline int chunks_of(int count, int size) { return (count + size - 1) / size; }

// How finely work was cut up.
struct JobCounts {
  int barriers;  // jobs of several chunks, at whose end the caller waits for the others
  int most_chunks;
};

// Runs numbered chunks of work on the calling thread and its helpers.
//
// Each thread starts on its own contiguous share, which keeps the prefetchers streaming, then takes
// chunks from the back of other shares. The caller waits for chunks, not threads, so a helper that
// has lost its core to another process holds nothing up.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return shares_.size(); }
  // Since the last call.
  JobCounts take_counts() { return std::exchange(counts_, {}); }

  template <class Body>
  void for_each(int chunks, const Body& body) {
    run(chunks, &body,
        [](const void* erased, int chunk) { (*static_cast<const Body*>(erased))(chunk); });
  }

 private:
  using Call = void (*)(const void* body, int chunk);

  // The unclaimed chunks [low half, high half).
  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};
  };

  void run(int chunks, const void* body, Call call);
  void drain(int thread);
  void serve(int thread);
  void wait_for_job(uint64_t last_job);

  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  // Read only after claiming a chunk, when the job cannot be over.
  alignas(64) const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint64_t> job_{0};
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  JobCounts counts_ = {};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace fdmtp
