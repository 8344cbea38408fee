// What the op bindings share: the process's threads, and the recording of passes.
#pragma once

#include <functional>

#include "../cpu/layers.h"
#include "paddle/common/ddim.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"

// Declares an op that writes into its first argument.
#define FDMTP_IN_PLACE_OP(name, ...)   \
  PD_BUILD_OP(name)                    \
      .Inputs({"target", __VA_ARGS__}) \
      .Outputs({"result"})             \
      .SetInplaceMap({{"target", "result"}})

namespace fdmtp {

using paddle::Tensor;
using Ints = std::vector<int>;
using OptionalTensor = paddle::optional<Tensor>;

// Runs `work` now or, while this thread is recording, adds it to the recording. As with a CUDA
// graph, `work` holds raw pointers and reads its row count through one, so a replay sees new data.
void launch(int isa, std::function<void(Cpu)> work);

inline MatrixShape shape_from(const int* v) {
  return {v[0], v[1], v[2], v[3] != 0, Activation(v[4]), BlockType(v[5]), v[6], v[7], v[8] != 0};
}

inline void check_launch(const char* error) { PD_CHECK(!error, "CUDA failed: ", error); }

// An op may declare only some of the tensors it writes as in place.
template <class T>
T* writable(const Tensor& tensor) {
  return const_cast<T*>(tensor.data<T>());
}

}  // namespace fdmtp
