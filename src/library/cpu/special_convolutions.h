// The convolutions that have a faster way than one product over their windows.
#pragma once

#include "library/cpu/contractions.h"

namespace firesteel::cpu {

/// Each channel is convolved by itself, with float32 weights.
void depthwise(const Machine& machine, const Strided& input, const Strided& weight,
               const ConvolutionGeometry& geometry, Epilogue epilogue);

/// For 3x3 windows at a stride of one. Gives false, having done nothing, where it would not pay or be right.
bool try_winograd(const Machine& machine, const Strided& input, const Strided& weight,
                  const ConvolutionGeometry& geometry, Epilogue epilogue);

}  // namespace firesteel::cpu
