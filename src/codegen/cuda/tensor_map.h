// How the copy engine reads an operand of half-precision elements.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace firesteel::cuda {

struct TensorMap {
  /// Where the corners of a convolution's windows lie, along the width and the height.
  struct Windows {
    std::array<int, 2> first;
    std::array<int, 2> last;  // counted from the image's last pixel
    std::array<int, 2> stride;
  };
  /// CUtensorMap.
  struct alignas(64) Encoded {
    std::array<std::byte, 128> opaque;
  };

  int buffer = 0;
  int64_t offset = 0;
  std::array<int64_t, 4> sizes{1, 1, 1, 1};  // innermost first
  std::array<int64_t, 4> strides{};
  int lines = 0;  // that one copy brings, of 64 elements each
  std::optional<Windows> windows;

  Encoded encode(void* buffer_start) const;
};

}  // namespace firesteel::cuda
