// Runs the ops as kernels. It needs no framework, so it also builds where there is no Paddle.
#include "ops.h"

namespace fdmtp::cuda {
namespace {

#ifdef __CUDACC__
constexpr int kBlockThreads = 128;

template <class Op>
__global__ void run_threads(Op op, int64_t threads) {
  const int64_t thread = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  if (thread < threads) op(thread);
}

template <class Op>
const char* launch(Op op, int64_t threads, void* stream) {
  if (threads == 0) return nullptr;
  const unsigned blocks = (threads + kBlockThreads - 1) / kBlockThreads;
  run_threads<<<blocks, kBlockThreads, 0, static_cast<cudaStream_t>(stream)>>>(op, threads);
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
#else
// Compiled as C++, it rehearses a GPU.
template <class Op>
const char* launch(Op op, int64_t threads, void*) {
  for (int64_t thread = 0; thread < threads; ++thread) op(thread);
  return nullptr;
}
#endif

}  // namespace

#define FDMTP_DEFINE_LAUNCH(name, Op)                                                 \
  const char* fdmtp_launch_##name(const void* words, int64_t threads, void* stream) { \
    return launch(from_words<Op>(words), threads, stream);                            \
  }
FDMTP_CUDA_OPS(FDMTP_DEFINE_LAUNCH)

}  // namespace fdmtp::cuda
