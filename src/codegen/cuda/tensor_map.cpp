#include "codegen/cuda/tensor_map.h"

#include "codegen/cuda/driver.h"
#include "ir/tiling.h"

namespace firesteel::cuda {

TensorMap::Encoded TensorMap::encode(void* buffer_start) const {
  constexpr int kUint16 = 1;
  constexpr int kSwizzle128 = 3;
  constexpr int kPromote128 = 2;
  std::array<int64_t, 3> bytes{};
  // The driver also checks the stride of a dimension that has one entry.
  for (size_t dim = 1; dim < sizes.size(); ++dim)
    bytes[dim - 1] = 2 * (sizes[dim] == 1 ? kLineAlignment : strides[dim]);
  void* start = static_cast<uint16_t*>(buffer_start) + offset;
  Encoded encoded{};
  if (windows) {
    const std::array steps{1, windows->stride[0], windows->stride[1], 1};
    succeed(driver().encode_windows(&encoded, kUint16, 4, start, sizes.data(), bytes.data(),
                                    windows->first.data(), windows->last.data(), kTileSide, lines,
                                    steps.data(), 0, kSwizzle128, kPromote128, 0));
  } else {
    const std::array box{kTileSide, lines, 1, 1};
    const std::array steps{1, 1, 1, 1};
    succeed(driver().encode_boxes(&encoded, kUint16, 4, start, sizes.data(), bytes.data(), box.data(),
                                  steps.data(), 0, kSwizzle128, kPromote128, 0));
  }
  return encoded;
}

}  // namespace firesteel::cuda
