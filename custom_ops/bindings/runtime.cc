#include "runtime.h"

#include <memory>
#include <mutex>
#include <vector>

#include "../cpu/isa.h"
#include "../cpu/kv_layout.h"

namespace fdmtp {
namespace {

struct Launch {
  const Kernels* kernels;
  std::function<void(Cpu)> work;
};
using Recording = std::vector<Launch>;

// The pool runs one job at a time.
std::mutex pool_mutex;
std::unique_ptr<ThreadPool> pool = std::make_unique<ThreadPool>(1);
thread_local std::unique_ptr<Recording> recording;

}  // namespace

void launch(int isa, std::function<void(Cpu)> work) {
  const Kernels* kernels = find_kernels(isa);
  PD_CHECK(kernels != nullptr, "this processor lacks instruction set ", isa);
  if (recording) return recording->push_back({kernels, std::move(work)});
  std::lock_guard<std::mutex> lock(pool_mutex);
  work({*kernels, *pool});
}

// Called through ctypes, as none of these takes a tensor.
#pragma GCC visibility push(default)
extern "C" {

// Found in the file before it is loaded, since loading it into another Paddle may crash.
extern const char fdmtp_build_note[] = "built against paddle " FDMTP_PADDLE_VERSION;

bool fdmtp_supports_isa(int isa) { return find_kernels(isa) != nullptr; }

void fdmtp_set_threads(int threads) {
  std::lock_guard<std::mutex> lock(pool_mutex);
  pool = std::make_unique<ThreadPool>(threads);
}

void fdmtp_take_job_counts(JobCounts* counts) {
  std::lock_guard<std::mutex> lock(pool_mutex);
  *counts = pool->take_counts();
}

size_t fdmtp_matrix_bytes(int isa, const int* shape) {
  return find_kernels(isa)->matrix_layout(shape_from(shape)).bytes;
}

size_t fdmtp_kv_block_bytes(KvType type, int kv_heads, int head_dim, int block_size,
                            int latent_rank) {
  return kv_heads *
         head_bytes(kv_cache(nullptr, type, kv_heads, head_dim, block_size, latent_rank, nullptr));
}

void fdmtp_begin_recording() { recording = std::make_unique<Recording>(); }

void* fdmtp_end_recording() { return recording.release(); }

void fdmtp_replay(void* handle) {
  std::lock_guard<std::mutex> lock(pool_mutex);
  for (const Launch& step : *static_cast<Recording*>(handle)) step.work({*step.kernels, *pool});
}

void fdmtp_free_recording(void* handle) { delete static_cast<Recording*>(handle); }
}
#pragma GCC visibility pop

}  // namespace fdmtp
