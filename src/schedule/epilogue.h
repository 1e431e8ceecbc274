#pragma once

#include "schedule/plan.h"

namespace firesteel {

/// Makes `consumer`, which reads `result`, the epilogue of the contraction in `task`, if it takes
/// each element once and runs along the rows of a tile.
bool attach_epilogue(Task& task, Definition consumer, int result, const std::vector<Buffer>& buffers);
/// On CUDA, adds such a consumer of what an epilogue stores as a further stage of it.
bool extend_epilogue(Task& task, Definition consumer, const std::vector<Buffer>& buffers);

}  // namespace firesteel
