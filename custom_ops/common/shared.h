#pragma once

// Marks code that both the CPU ops and the CUDA ops run.
#ifdef __CUDACC__
#define FDMTP_SHARED __host__ __device__
#else
#define FDMTP_SHARED
#endif
