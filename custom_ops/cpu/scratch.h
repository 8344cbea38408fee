#pragma once

#include <cstddef>
#include <vector>

namespace fdmtp {

// Working memory that only grows, so that steady steps allocate nothing. Declare it thread_local.
class Scratch {
 public:
  template <class T>
  T* get(size_t count) {
    const size_t lines = count * sizeof(T) / sizeof(CacheLine) + 1;
    if (lines_.size() < lines) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) CacheLine {
    unsigned char bytes[64];
  };
  std::vector<CacheLine> lines_;
};

}  // namespace fdmtp
