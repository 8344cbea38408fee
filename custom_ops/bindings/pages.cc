// The system calls behind backends/cpu_memory.py, which Python's own library lacks.
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>

#pragma GCC visibility push(default)
extern "C" {

// `nodes` has a bit for each NUMA node. The call is made directly, as libnuma is seldom installed.
bool fdmtp_interleave_pages(void* address, size_t size, unsigned long nodes) {
  return syscall(SYS_mbind, address, size, MPOL_INTERLEAVE, &nodes, 8 * sizeof nodes + 1, 0) == 0;
}

// False under `numactl --membind` and the like, or if the system will not say.
bool fdmtp_has_default_memory_policy() {
  int mode = 0;
  return syscall(SYS_get_mempolicy, &mode, nullptr, 0, nullptr, 0) == 0 && mode == MPOL_DEFAULT;
}

// Shows a file in place of the memory at `address`. Python's mmap would keep the file open.
bool fdmtp_map_file(void* address, size_t size, int file) {
  return mmap(address, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, file, 0) == address;
}

// Replaces a file's pages with a copy on huge pages, in one step, so others may go on reading.
bool fdmtp_replace_with_copy(void* address, size_t size, unsigned long nodes) {
  constexpr size_t kHugePage = 2 << 20;
  const size_t page = getpagesize(), length = (size + page - 1) / page * page;
  void* room =
      mmap(nullptr, length + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return false;
  // A huge page survives only a move by a multiple of its size.
  const size_t skipped = (uintptr_t(address) - uintptr_t(room)) % kHugePage;
  char* copy = static_cast<char*>(room) + skipped;
  if (skipped) munmap(room, skipped);
  munmap(copy + length, kHugePage - skipped);
  madvise(copy, length, MADV_HUGEPAGE);
  if (nodes) fdmtp_interleave_pages(copy, length, nodes);
  std::memcpy(copy, address, size);
  if (mremap(copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, address) == address) return true;
  munmap(copy, length);
  return false;
}

}  // extern "C"
#pragma GCC visibility pop
