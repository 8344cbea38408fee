// The translation unit that setup.py compiles once per instruction set.
#include "kernels.h"

#include "attention.h"
#include "kv_access.h"
#include "latent.h"
#include "packing.h"
#include "product.h"
#include "recurrent.h"
#include "rowwise.h"
#include "vocabulary.h"

namespace fdmtp::FDMTP_ISA {

const Kernels kKernels = {matrix_layout,   measure_run,    begin_matrix,  pack_panel,  unpack_row,
                          prepare_row,     multiply_panel, rms_norm,      rope,        gate_row,
                          soft_cap,        layer_norm,     gelu,          convolve,    delta_step,
                          write_kv,        read_kv,        attend,        merge_tiles, write_latent,
                          read_latent,     2 * kLanes,     attend_latent, argmax,      exponentials,
                          select_at_least, draw,           add_noise};

}  // namespace fdmtp::FDMTP_ISA
