#include "torch/run/executable.h"

#include <thread>

#include "codegen/cpu/jit.h"
#include "codegen/cuda/compiler.h"
#include "support/scratch.h"
#include "torch/conversions.h"
#include "torch/run/cuda_graphs.h"
#include "torch/run/frame.h"
#include "torch/run/host.h"
#include "torch/run/host_memory.h"

namespace firesteel {
namespace {

std::unique_ptr<Generator> generator_for(c10::Device device, Target target) {
  if (target == Target::Cpu) return std::make_unique<cpu::Jit>(host_isa());
  return std::make_unique<cuda::Compiler>(std::max<int>(device.index(), 0));
}

}  // namespace

/// NVRTC is slow enough to deserve every core, whatever PyTorch's own threads are set to.
int64_t compile_threads(Target target) {
  constexpr int64_t kMost = 16;
  return target == Target::Cpu ? host_machine().threads.size()
                               : std::clamp<int64_t>(std::thread::hardware_concurrency(), 1, kMost);
}

Executable::Executable(Program program, const Settings& settings) : program_(std::move(program)) {
  for (const Buffer& buffer : program_.buffers) {
    devices_.emplace_back(buffer.type.device);
    slot_bytes_.push_back(buffer.home == Buffer::Home::Slot ? buffer.bytes() : 0);
  }
  for (const Step& step : program_.steps) {
    const auto* call = std::get_if<DispatcherCall>(&step.action);
    Prepared& prepared = prepared_.emplace_back(Prepared{c10::Device(step.device)});
    if (call == nullptr) continue;
    if (call->bodies.empty()) prepared.op = find_op(call->op);
    for (const auto& body : call->bodies)
      prepared.bodies.push_back(std::make_shared<Executable>(*body, settings));
  }
  for (const auto& [device, used] : kernel_uses()) {
    const c10::DeviceGuard on_device(device);
    const Target target = program_.kernels[used[0]].target;
    const std::unique_ptr<Generator> generator = generator_for(device, target);
    std::vector<NamedKernel> kernels;
    for (const int kernel : used) kernels.push_back(generator->named(program_.kernels[kernel]));
    const auto loaded =
        compile_kernels(*generator, kernels, ceil_div(compile_threads(target), settings.programs_at_once),
                        settings.store.get(), *settings.progress);
    kernels_.resize(std::max<size_t>(kernels_.size(), device.index() + 2));
    auto& table = kernels_[device.index() + 1];
    table.resize(program_.kernels.size());
    for (size_t k = 0; k < used.size(); ++k) table[used[k]] = loaded[k];
  }
  for (const Segment& segment : program_.segments) {
    if (settings.cuda_graphs)
      segments_.push_back(std::make_unique<SegmentGraphs>(segment, prepared_[segment.begin].device));
  }
  keeps_addresses_ = !segments_.empty() && std::ranges::any_of(program_.buffers, &Buffer::keeps_address);
}

Executable::~Executable() { host_heap().trim(); }

Executable::Uses Executable::kernel_uses() const {
  Uses uses;
  for (size_t position = 0; position < program_.steps.size(); ++position) {
    const Launch* launch = launch_of(program_.steps[position]);
    if (launch == nullptr) continue;
    auto entry = std::ranges::find(uses, prepared_[position].device, &Uses::value_type::first);
    if (entry == uses.end()) entry = uses.insert(entry, {prepared_[position].device, {}});
    entry->second.push_back(launch->kernel);
  }
  for (auto& [device, kernels] : uses) {
    std::ranges::sort(kernels);
    kernels.erase(std::ranges::unique(kernels).begin(), kernels.end());
  }
  return uses;
}

std::vector<std::string> Executable::listings() const {
  std::vector<std::string> texts;
  for (const auto& [device, used] : kernel_uses()) {
    const std::unique_ptr<Generator> generator = generator_for(device, program_.kernels[used[0]].target);
    for (const int kernel : used)
      texts.push_back(generator->listing(generator->named(program_.kernels[kernel])));
  }
  return texts;
}

int64_t Executable::cuda_graphs() const {
  int64_t count = 0;
  for (const auto& segment : segments_) count += segment->count();
  return count;
}

std::vector<at::Tensor> Executable::run(std::vector<at::Tensor> inputs, std::span<int64_t> sizes) const {
  c10::SmallVector<int64_t, 16> offsets{0};
  for (const Sizes& slot : program_.slots) {
    int64_t bytes = 0;
    for (const Expr& size : slot) bytes = std::max(bytes, size.evaluate(sizes));
    offsets.push_back(offsets.back() + round_up(bytes, kCacheLine));
  }
  const c10::DataPtr scratch = from_host_heap(offsets.back());
  auto* const arena = static_cast<std::byte*>(scratch.get());
  c10::SmallVector<std::span<std::byte>, 16> slots;
  for (size_t k = 1; k < offsets.size(); ++k) slots.emplace_back(arena + offsets[k - 1], arena + offsets[k]);

  Frame frame(*this, std::move(inputs), sizes, slots);
  if (keeps_addresses_) {
    const size_t first = segments_[0]->segment().begin;
    frame.result_stream = stream_for_results(
        prepared_[first].device, std::ranges::any_of(program_.steps[first].origins, &Origin::is_backward));
  }
  frame.apply(program_.first_rules);
  size_t next = 0;
  for (const auto& graphs : segments_) {
    frame.run(next, graphs->segment().begin);
    next = graphs->replay(frame) ? graphs->segment().end : graphs->segment().begin;
  }
  frame.run(next, program_.steps.size());
  return frame.take_results();
}

}  // namespace firesteel
