// The CUDA back end's ops. Given CPU tensors, as under Triton's interpreter, they run on the CPU.
#include "../cuda/ops.h"
#include "runtime.h"

namespace fdmtp::cuda {
namespace {

using Launcher = const char*(const void*, int64_t, void*);

// The first field is `target`. Each negative word stands for the next of the `others`.
template <class Op>
void run(Launcher* launcher, Tensor& target, const std::vector<Tensor>& others,
         std::vector<int64_t> words, int64_t threads) {
  size_t used = 0;
  for (int64_t& word : words) {
    if (word < 0) word = reinterpret_cast<int64_t>(others.at(used++).data());
  }
  words.insert(words.begin(), reinterpret_cast<int64_t>(target.data()));
  PD_CHECK(words.size() * sizeof(int64_t) == sizeof(Op), "the op has other fields than were given");
#ifdef PADDLE_WITH_CUDA
  if (target.is_gpu()) return check_launch(launcher(words.data(), threads, target.stream()));
#endif
  PD_CHECK(target.is_cpu(), "the ops were built without CUDA");
  const Op op = from_words<Op>(words.data());
  for (int64_t thread = 0; thread < threads; ++thread) op(thread);
}

}  // namespace
}  // namespace fdmtp::cuda

#ifdef PADDLE_WITH_CUDA
#define FDMTP_LAUNCHER(name) fdmtp::cuda::fdmtp_launch_##name
#else
#define FDMTP_LAUNCHER(name) nullptr
#endif

#define FDMTP_BIND(name, Op)                                                                 \
  static void Run##Op(paddle::Tensor& target, const std::vector<paddle::Tensor>& others,     \
                      const std::vector<int64_t>& words, int64_t threads) {                  \
    fdmtp::cuda::run<fdmtp::cuda::Op>(FDMTP_LAUNCHER(name), target, others, words, threads); \
  }                                                                                          \
  FDMTP_IN_PLACE_OP(fdmtp_cuda_##name, paddle::Vec("others"))                                \
      .Attrs({"words: std::vector<int64_t>", "threads: int64_t"})                            \
      .SetKernelFn(PD_KERNEL(Run##Op));
FDMTP_CUDA_OPS(FDMTP_BIND)
