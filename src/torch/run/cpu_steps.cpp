// Runs generated kernels and contractions on PyTorch's threads.
#include "codegen/cpu/jit.h"
#include "library/cpu/blocked_product.h"
#include "support/scratch.h"
#include "torch/conversions.h"
#include "torch/run/frame.h"
#include "torch/run/host.h"

namespace firesteel {
namespace {

const cpu::CompiledKernel& kernel_of(const Executable& executable, const Launch& launch) {
  return static_cast<const cpu::CompiledKernel&>(executable.kernel(launch, c10::kCPU));
}

std::array<int64_t, 3> triple(const Attribute& list, std::span<const int64_t> sizes) {
  const auto at = [&](size_t k) { return list.as<Attributes>()[k].as<Expr>().evaluate(sizes); };
  return {at(0), at(1), at(2)};
}

cpu::Strided strided(const Frame& frame, const View& view) {
  cpu::Strided result{.data = frame.data(view.buffer),
                      .dtype = frame.program().buffers[view.buffer].type.dtype};
  result.data = result.at(frame.value(view.offset));
  for (int dim = 0; dim < view.rank(); ++dim) {
    result.sizes[dim] = frame.value(view.sizes[dim]);
    result.strides[dim] = frame.value(view.strides[dim]);
  }
  return result;
}

}  // namespace

c10::SmallVector<void*, 16> Frame::pointers_for(const Launch& launch) const {
  c10::SmallVector<void*, 16> pointers;
  for (const int buffer : launch.buffers) pointers.push_back(buffer == kNone ? nullptr : data_[buffer]);
  return pointers;
}

void Frame::run_rows(const Launch& launch) const {
  const cpu::CompiledKernel& kernel = kernel_of(executable_, launch);
  const cpu::Span units{0, value(kernel.units)};
  if (units.size() == 0) return;
  const auto pointers = pointers_for(launch);
  const ThreadPool& threads = host_machine().threads;
  const int64_t parts = std::min(cpu::threads_for(threads, value(kernel.cycles)), units.size());
  const int64_t scratch_bytes = value(kernel.scratch_bytes);
  int32_t failure = 0;
  threads.run(parts, [&](int64_t part) {
    thread_local Scratch scratch;
    const cpu::Span own = units.part(part, parts);
    kernel.rows(pointers.data(), sizes_.data(), &failure, scratch.reserve<std::byte>(scratch_bytes),
                own.begin, own.end);
  });
  if (failure != 0) raise(launch.failures[failure - 1]);
}

void Frame::run_contraction(const Contraction& step) const {
  if (std::ranges::any_of(step.result_sizes, [&](const Expr& size) { return value(size) == 0; })) return;
  const cpu::CompiledKernel& kernel = kernel_of(executable_, step.epilogue);
  const auto pointers = pointers_for(step.epilogue);
  c10::SmallVector<cpu::Strided, 4> streams;
  for (const cpu::Stream& stream : kernel.streams) {
    cpu::Strided& memory =
        streams.emplace_back(cpu::Strided{.data = pointers[stream.buffer],
                                          .dtype = stream.dtype,
                                          .strides = {value(stream.batch_stride), value(stream.row_stride)}});
    memory.data = memory.at(value(stream.offset));
  }
  int32_t failure = 0;
  const auto epilogue = [&](const cpu::Tile& tile) {
    if (tile.ahead == nullptr) return kernel.epilogue(pointers.data(), sizes_.data(), &failure, &tile);
    for (size_t k = 0; k < streams.size(); ++k) {
      const cpu::Strided& memory = streams[k];
      tile.ahead->add(
          {memory.at(tile.batch * memory.strides[0] + tile.row_begin * memory.strides[1] + tile.column_begin),
           memory.dtype, memory.strides[1], tile.row_end - tile.row_begin,
           tile.column_end - tile.column_begin},
          kernel.streams[k].is_written);
    }
  };
  const auto operand = [&](size_t k) {
    return k < step.operands.size() ? strided(*this, step.operands[k]) : cpu::Strided();
  };
  const Attributes& parameters = step.parameters;
  if (step.kind == Primitive::Matmul) {
    cpu::matmul(host_machine(), operand(0), operand(1), epilogue);
  } else if (step.kind == Primitive::Convolution) {
    const Sizes& result = step.result_sizes;
    cpu::convolution(host_machine(), operand(0), operand(1),
                     {triple(parameters[0], sizes_),
                      triple(parameters[1], sizes_),
                      triple(parameters[2], sizes_),
                      {value(result[2]), value(result[3]), value(result[4])},
                      value(parameters[3].as<Expr>())},
                     epilogue);
  } else {
    cpu::attention(host_machine(),
                   {operand(0), operand(1), operand(2), operand(3),
                    static_cast<float>(parameters[0].as<double>()), parameters[1].as<bool>()},
                   epilogue);
  }
  if (failure != 0) raise(step.epilogue.failures[failure - 1]);
}

}  // namespace firesteel
