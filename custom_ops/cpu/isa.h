// Picks a set of kernels at run time.
#pragma once

#include "kernels/kernels.h"

#if defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace fdmtp {

enum Isa { kPlain, kAvx2, kAvx512Bw, kAvx512Vnni, kAvx512, kNeonDotprod, kNeonI8mm, kNumIsas };

// Null if this processor cannot run them.
inline const Kernels* find_kernels(int isa) {
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == kAvx2 && has_avx2) return &avx2::kKernels;
  const bool has_bw = has_avx2 && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_bw && __builtin_cpu_supports("avx512vnni");
  if (isa == kAvx512Bw && has_bw) return &avx512_bw::kKernels;
  if (isa == kAvx512Vnni && has_vnni) return &avx512_vnni::kKernels;
  if (isa == kAvx512 && has_vnni && __builtin_cpu_supports("avx512bf16")) return &avx512::kKernels;
#elif defined(__aarch64__)
  const auto first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  if (isa == kNeonDotprod && (first & HWCAP_ASIMDDP)) return &neon_dotprod::kKernels;
  if (isa == kNeonI8mm && (first & HWCAP_ASIMDDP) && (second & HWCAP2_I8MM) &&
      (second & HWCAP2_BF16))
    return &neon_i8mm::kKernels;
#endif
  return isa == kPlain ? &plain::kKernels : nullptr;
}

}  // namespace fdmtp
