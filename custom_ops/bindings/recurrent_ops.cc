// The ops that touch a recurrent layer's states, on the terms of layer_ops.cc.
#include "../cpu/recurrent.h"
#include "runtime.h"

namespace fdmtp {
namespace {

auto rows_reader(const Tensor& count, const Tensor& parents, const Tensor& sources,
                 const Tensor& states) {
  return [count = count.data<int32_t>(), parents = parents.data<int32_t>(),
          sources = sources.data<int32_t>(),
          states = states.data<int32_t>()] { return StateRows{*count, parents, sources, states}; };
}

void CausalConv(Tensor& out, const Tensor& count, const Tensor& parents, const Tensor& sources,
                const Tensor& states, const Tensor& x, const Tensor& weights, const Tensor& cache,
                int isa) {
  const Convolution args = {x.data<float>(),         weights.data<float>(),
                            int(weights.shape()[0]), int(weights.shape()[1]),
                            writable<float>(cache),  out.data<float>()};
  launch(isa, [args, rows = rows_reader(count, parents, sources, states)](Cpu cpu) {
    causal_conv(cpu, rows(), args);
  });
}

// The shape holds the numbers of key and value heads, and then their sizes.
void GatedDeltaRule(Tensor& out, const Tensor& count, const Tensor& parents, const Tensor& sources,
                    const Tensor& states, const Tensor& qkv, const Tensor& gates,
                    const Tensor& rates, const Tensor& cache, int isa, const Ints& shape) {
  const DeltaRule args = {
      qkv.data<float>(), gates.data<float>(),    rates.data<float>(), shape[0], shape[1], shape[2],
      shape[3],          writable<float>(cache), out.data<float>()};
  launch(isa, [args, rows = rows_reader(count, parents, sources, states)](Cpu cpu) {
    gated_delta_rule(cpu, rows(), args);
  });
}

}  // namespace
}  // namespace fdmtp

FDMTP_IN_PLACE_OP(fdmtp_causal_conv, "count", "parents", "sources", "states", "x", "weights",
                  "cache")
    .Attrs({"isa: int"})
    .SetKernelFn(PD_KERNEL(fdmtp::CausalConv));

FDMTP_IN_PLACE_OP(fdmtp_gated_delta_rule, "count", "parents", "sources", "states", "qkv", "gates",
                  "rates", "cache")
    .Attrs({"isa: int", "shape: std::vector<int>"})
    .SetKernelFn(PD_KERNEL(fdmtp::GatedDeltaRule));
