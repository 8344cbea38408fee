// The model's ops. Each writes into its first argument and handles the first `count[0]` rows.
// Only backends/cpu.py calls them, with buffers of the right shapes.
#include <cstring>

#include "runtime.h"

namespace fdmtp {
namespace {

MatrixShape matrix_shape(const Ints& numbers) { return shape_from(numbers.data()); }

// `rows` holds the address of each.
void PackMatrix(Tensor& packed, const Tensor& fits, const Tensor& rows, const OptionalTensor& bias,
                const OptionalTensor& order, int isa, const Ints& shape, int float_type,
                bool must_be_finite) {
  const WeightSource source = {static_cast<const uint8_t* const*>(rows.data()),
                               FloatType(float_type), bias ? bias->data<float>() : nullptr,
                               order ? order->data<int32_t>() : nullptr, must_be_finite};
  launch(isa, [source, shape = matrix_shape(shape), packed = packed.data<uint8_t>(),
               fits = writable<bool>(fits)](Cpu cpu) {
    *fits = pack_matrix(cpu, shape, source, packed);
  });
}

void Embed(Tensor& out, const Tensor& count, const Tensor& weights, const Tensor& ids, int isa,
           const Ints& shape) {
  launch(isa, [out = out.data<float>(), count = count.data<int32_t>(), shape = matrix_shape(shape),
               weights = weights.data<uint8_t>(), ids = ids.data<int32_t>()](Cpu cpu) {
    embed(cpu, *count, shape, weights, ids, out);
  });
}

void Linear(Tensor& out, const Tensor& count, const Tensor& x, const Tensor& weights,
            const OptionalTensor& gain, int isa, const Ints& shape, float epsilon, bool accumulate,
            int first_column) {
  const Norm norm = {gain ? gain->data<float>() : nullptr, epsilon};
  const Product product = {matrix_shape(shape),
                           weights.data<uint8_t>(),
                           nullptr,
                           out.data<float>() + first_column,
                           accumulate,
                           nullptr,
                           int(out.shape()[1])};
  launch(isa, [count = count.data<int32_t>(), x = x.data<float>(), norm, product](Cpu cpu) {
    linear(cpu, *count, x, norm, product);
  });
}

void GroupedLinear(Tensor& out, const Tensor& count, const Tensor& x, const Tensor& weights,
                   const Tensor& chosen, int isa, const Ints& shape, int stack_size) {
  const Product product = {matrix_shape(shape), weights.data<uint8_t>(), nullptr,
                           out.data<float>()};
  const Choices choices = {chosen.data<int32_t>(), int(chosen.shape()[1]), stack_size,
                           x.shape()[1] == product.shape.inputs};
  launch(isa, [count = count.data<int32_t>(), x = x.data<float>(), choices, product](Cpu cpu) {
    grouped_linear(cpu, *count, x, choices, product);
  });
}

// The rule holds the groups, the chosen groups, and the two switches.
void Route(Tensor& chosen, const Tensor& weights, const Tensor& count, const Tensor& logits,
           const Tensor& bias, int isa, const Ints& rule, float scale) {
  const Routing routing = {int(bias.numel()), int(chosen.shape()[1]), rule[0], rule[1],
                           rule[2] != 0,      rule[3] != 0,           scale,   bias.data<float>()};
  launch(isa, [routing, count = count.data<int32_t>(), logits = logits.data<float>(),
               chosen = chosen.data<int32_t>(), weights = writable<float>(weights)](Cpu cpu) {
    route(cpu, *count, logits, routing, chosen, weights);
  });
}

void AddWeighted(Tensor& out, const Tensor& count, const Tensor& parts, const Tensor& weights,
                 int isa) {
  launch(isa, [width = int(out.shape()[1]), per_row = int(weights.shape()[1]),
               out = out.data<float>(), count = count.data<int32_t>(), parts = parts.data<float>(),
               weights = weights.data<float>()](Cpu cpu) {
    add_weighted(cpu, *count, width, per_row, parts, weights, out);
  });
}

void NormHeads(Tensor& x, const Tensor& count, const Tensor& gain, int isa, float epsilon,
               int first_column) {
  launch(isa, [stride = int(x.shape()[1]), heads = int(gain.shape()[0]), dim = int(gain.shape()[1]),
               x = x.data<float>() + first_column, count = count.data<int32_t>(),
               norm = Norm{gain.data<float>(), epsilon}](Cpu cpu) {
    norm_heads(cpu, *count, stride, heads, dim, x, norm);
  });
}

void RmsNorm(Tensor& out, const Tensor& count, const Tensor& x, const Tensor& gain, int isa,
             float epsilon) {
  launch(isa, [out = out.data<float>(), count = count.data<int32_t>(), x = x.data<float>(),
               width = int(gain.numel()), norm = Norm{gain.data<float>(), epsilon}](Cpu cpu) {
    rms_norm(cpu, *count, width, x, norm, out);
  });
}

void GatherRows(Tensor& out, const Tensor& count, const Tensor& x, const Tensor& rows, int isa) {
  launch(isa, [out = out.data<float>(), count = count.data<int32_t>(), x = x.data<float>(),
               rows = rows.data<int32_t>(), width = x.shape()[1]](Cpu) {
    for (int i = 0; i < *count; ++i)
      std::memcpy(out + i * width, x + rows[i] * width, width * sizeof(float));
  });
}

void ScatterRows(Tensor& out, const Tensor& count, const Tensor& x, const Tensor& rows, int isa) {
  launch(isa, [out = out.data<float>(), count = count.data<int32_t>(), x = x.data<float>(),
               rows = rows.data<int32_t>(), width = x.shape()[1]](Cpu) {
    for (int i = 0; i < *count; ++i) {
      if (rows[i] >= 0) std::memcpy(out + rows[i] * width, x + i * width, width * sizeof(float));
    }
  });
}

void Gate(Tensor& out, const Tensor& count, const Tensor& gates, const Tensor& x, int isa,
          int activation, int first_column) {
  launch(isa, [activation, out = out.data<float>(), count = count.data<int32_t>(),
               gates = gates.data<float>(), x = x.data<float>() + first_column,
               width = int(out.shape()[1]), stride = int(x.shape()[1])](Cpu cpu) {
    gate(cpu, *count, width, Activation(activation), gates, x, stride, out);
  });
}

void ScaleRows(Tensor& x, const Tensor& count, const Tensor& factors, int isa, int width) {
  launch(isa, [width, stride = int(x.shape()[1]), x = x.data<float>(),
               count = count.data<int32_t>(), factors = factors.data<float>()](Cpu cpu) {
    scale_rows(cpu, *count, width, stride, factors, x);
  });
}

void SoftCap(Tensor& x, const Tensor& count, int isa, float cap) {
  launch(isa, [cap, width = int(x.shape()[1]), x = x.data<float>(),
               count = count.data<int32_t>()](Cpu cpu) { soft_cap(cpu, *count, width, cap, x); });
}

void LayerNorm(Tensor& out, const Tensor& count, const Tensor& x, const Tensor& gain,
               const Tensor& bias, int isa, float epsilon) {
  launch(isa, [out = out.data<float>(), count = count.data<int32_t>(), x = x.data<float>(),
               width = int(gain.numel()), norm = Norm{gain.data<float>(), epsilon},
               bias = bias.data<float>()](Cpu cpu) {
    layer_norm(cpu, *count, width, x, norm, bias, out);
  });
}

void Gelu(Tensor& x, const Tensor& count, int isa, bool approximate) {
  launch(isa,
         [approximate, width = int(x.shape()[1]), x = x.data<float>(),
          count = count.data<int32_t>()](Cpu cpu) { gelu(cpu, *count, width, approximate, x); });
}

void Clamp(Tensor& out, const Tensor& count, const Tensor& x, const Tensor& bounds, int isa) {
  launch(isa, [out = out.data<float>(), count = count.data<int32_t>(), x = x.data<float>(),
               width = int(x.shape()[1]), bounds = bounds.data<float>()](Cpu cpu) {
    clamp(cpu, *count, width, x, bounds, out);
  });
}

void MtpNormConcat(Tensor& out, const Tensor& count, const Tensor& embeddings,
                   const Tensor& embedding_gain, const Tensor& hidden, const Tensor& hidden_rows,
                   const Tensor& hidden_gain, int isa, float embedding_epsilon,
                   float hidden_epsilon) {
  const Norm embedding_norm = {embedding_gain.data<float>(), embedding_epsilon};
  const Norm hidden_norm = {hidden_gain.data<float>(), hidden_epsilon};
  launch(isa, [embedding_norm, hidden_norm, out = out.data<float>(), count = count.data<int32_t>(),
               embeddings = embeddings.data<float>(), hidden = hidden.data<float>(),
               rows = hidden_rows.data<int32_t>(), width = int(hidden_gain.numel())](Cpu cpu) {
    mtp_norm_concat(cpu, *count, width, embeddings, embedding_norm, hidden, rows, hidden_norm, out);
  });
}

}  // namespace
}  // namespace fdmtp

FDMTP_IN_PLACE_OP(fdmtp_pack_matrix, "fits", "rows", paddle::Optional("bias"),
                  paddle::Optional("order"))
    .Attrs({"isa: int", "shape: std::vector<int>", "float_type: int", "must_be_finite: bool"})
    .SetKernelFn(PD_KERNEL(fdmtp::PackMatrix));

FDMTP_IN_PLACE_OP(fdmtp_embed, "count", "weights", "ids")
    .Attrs({"isa: int", "shape: std::vector<int>"})
    .SetKernelFn(PD_KERNEL(fdmtp::Embed));

FDMTP_IN_PLACE_OP(fdmtp_linear, "count", "x", "weights", paddle::Optional("gain"))
    .Attrs({"isa: int", "shape: std::vector<int>", "epsilon: float", "accumulate: bool",
            "first_column: int"})
    .SetKernelFn(PD_KERNEL(fdmtp::Linear));

FDMTP_IN_PLACE_OP(fdmtp_grouped_linear, "count", "x", "weights", "chosen")
    .Attrs({"isa: int", "shape: std::vector<int>", "stack_size: int"})
    .SetKernelFn(PD_KERNEL(fdmtp::GroupedLinear));

FDMTP_IN_PLACE_OP(fdmtp_route, "weights", "count", "logits", "bias")
    .Attrs({"isa: int", "rule: std::vector<int>", "scale: float"})
    .SetKernelFn(PD_KERNEL(fdmtp::Route));

FDMTP_IN_PLACE_OP(fdmtp_add_weighted, "count", "parts", "weights")
    .Attrs({"isa: int"})
    .SetKernelFn(PD_KERNEL(fdmtp::AddWeighted));

FDMTP_IN_PLACE_OP(fdmtp_norm_heads, "count", "gain")
    .Attrs({"isa: int", "epsilon: float", "first_column: int"})
    .SetKernelFn(PD_KERNEL(fdmtp::NormHeads));

FDMTP_IN_PLACE_OP(fdmtp_rms_norm, "count", "x", "gain")
    .Attrs({"isa: int", "epsilon: float"})
    .SetKernelFn(PD_KERNEL(fdmtp::RmsNorm));

FDMTP_IN_PLACE_OP(fdmtp_gather_rows, "count", "x", "rows")
    .Attrs({"isa: int"})
    .SetKernelFn(PD_KERNEL(fdmtp::GatherRows));

FDMTP_IN_PLACE_OP(fdmtp_scatter_rows, "count", "x", "rows")
    .Attrs({"isa: int"})
    .SetKernelFn(PD_KERNEL(fdmtp::ScatterRows));

FDMTP_IN_PLACE_OP(fdmtp_gate, "count", "gates", "x")
    .Attrs({"isa: int", "activation: int", "first_column: int"})
    .SetKernelFn(PD_KERNEL(fdmtp::Gate));

FDMTP_IN_PLACE_OP(fdmtp_scale_rows, "count", "factors")
    .Attrs({"isa: int", "width: int"})
    .SetKernelFn(PD_KERNEL(fdmtp::ScaleRows));

FDMTP_IN_PLACE_OP(fdmtp_soft_cap, "count")
    .Attrs({"isa: int", "cap: float"})
    .SetKernelFn(PD_KERNEL(fdmtp::SoftCap));

FDMTP_IN_PLACE_OP(fdmtp_layer_norm, "count", "x", "gain", "bias")
    .Attrs({"isa: int", "epsilon: float"})
    .SetKernelFn(PD_KERNEL(fdmtp::LayerNorm));

FDMTP_IN_PLACE_OP(fdmtp_gelu, "count")
    .Attrs({"isa: int", "approximate: bool"})
    .SetKernelFn(PD_KERNEL(fdmtp::Gelu));

FDMTP_IN_PLACE_OP(fdmtp_clamp, "count", "x", "bounds")
    .Attrs({"isa: int"})
    .SetKernelFn(PD_KERNEL(fdmtp::Clamp));

FDMTP_IN_PLACE_OP(fdmtp_mtp_norm_concat, "count", "embeddings", "embedding_gain", "hidden",
                  "hidden_rows", "hidden_gain")
    .Attrs({"isa: int", "embedding_epsilon: float", "hidden_epsilon: float"})
    .SetKernelFn(PD_KERNEL(fdmtp::MtpNormConcat));
