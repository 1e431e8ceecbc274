#include <algorithm>

#include "codegen/cuda/thread_plan.h"

namespace firesteel::cuda {
namespace {

using Kind = Instruction::Kind;
using Role = KernelBuffer::Role;

/// Of the 48 KiB that any GPU gives a block, the rest is for the exchange between warps.
constexpr int64_t kMaxSharedBytes = 32 << 10;
constexpr int64_t kMaxHeldElements = 32;
constexpr int64_t kMaxRegisters = 80;

/// An element that a thread has had in hand, and that a later stage may want again.
struct Held {
  int buffer;
  Expr address;
  StagePlan* stage;
  int instruction;  // the load, or none for the stage's result
};

bool loads(const Stage& stage, int buffer) {
  return std::ranges::any_of(
      stage.body, [&](const Instruction& load) { return load.kind == Kind::Load && load.target == buffer; });
}

bool has_one_spread(const StagePlan& plan) { return plan.stage.loops.empty() != plan.stage.folded.empty(); }

/// Whether each thread of `reader` wants just what the same thread had.
bool reaches(const Held& held, const StagePlan& reader, int block_threads) {
  const StagePlan& source = *held.stage;
  // A scalar that overwrites its own operand is computed by one thread, and not by all.
  if (held.instruction == kNone && source.is_scalar()) return !loads(source.stage, source.stage.buffer);
  const Spread& spread = source.unit_spread();
  const Expr turns = spread.turns();
  // Every thread of a block has 64 registers, at least.
  const int64_t most = block_threads > 512 ? kMaxHeldElements / 2 : kMaxHeldElements;
  return has_one_spread(source) && has_one_spread(reader) && spread == reader.unit_spread() &&
         source.lanes.count == reader.lanes.count && source.lanes.first == reader.lanes.first &&
         source.lanes.end == reader.lanes.end && turns.is_constant() && turns.constant() > 0 &&
         turns.constant() * source.lanes.count <= most;
}

void forward_in_registers(const Kernel& kernel, NestPlan& nest, int block_threads) {
  std::vector<Held> known;
  int64_t used = 0;
  const auto registers_of = [&](const Held& held) {
    int& place = held.instruction == kNone ? held.stage->result : held.stage->fills[held.instruction];
    const StagePlan& source = *held.stage;
    const bool is_scalar = held.instruction == kNone && source.is_scalar();
    const Registers registers{kernel.buffers[held.buffer].dtype,
                              is_scalar ? 1 : source.unit_spread().turns().constant(),
                              is_scalar ? nest.row_lanes.count : source.lanes.count};
    if (place != kNone || (!is_scalar && used + registers.turns * registers.lanes > kMaxRegisters))
      return place;
    used += registers.turns * registers.lanes;
    nest.registers.push_back(registers);
    return place = static_cast<int>(nest.registers.size()) - 1;
  };
  for (StagePlan& plan : nest.stages) {
    const Stage& stage = plan.stage;
    plan.reads.assign(stage.body.size(), kNone);
    plan.fills.assign(stage.body.size(), kNone);
    for (int k = 0; k < std::ssize(stage.body); ++k) {
      const Instruction& load = stage.body[k];
      if (load.kind != Kind::Load || load.expr.uses(AtomKind::Data)) continue;
      const auto found = std::ranges::find_if(known, [&](const Held& held) {
        return held.buffer == load.target && held.address == load.expr && held.stage != &plan &&
               reaches(held, plan, block_threads);
      });
      if (found != known.end()) {
        plan.reads[k] = registers_of(*found);
      } else if (load.mask == kNone && kernel.buffers[load.target].role == Role::Read &&
                 load.expr.uses(Expr::index(kUnit, 2))) {
        known.push_back({load.target, load.expr, &plan, k});
      }
    }
    if (stage.form <= Stage::Form::Reduce) known.push_back({stage.buffer, stage.offset, &plan, kNone});
  }
}

std::vector<int> memory_read_by(const StagePlan& plan) {
  std::vector<int> buffers;
  for (size_t k = 0; k < plan.reads.size(); ++k) {
    if (plan.stage.body[k].kind == Kind::Load && plan.reads[k] == kNone)
      buffers.push_back(plan.stage.body[k].target);
  }
  return buffers;
}

void place_barriers(NestPlan& nest) {
  std::vector<int> read;
  std::vector<int> written;
  for (StagePlan& plan : nest.stages) {
    const std::vector<int> reads = memory_read_by(plan);
    plan.waits =
        nest.group.threads > 1 && (std::ranges::find_first_of(reads, written) != reads.end() ||
                                   (plan.stores && std::ranges::count(read, plan.stage.buffer) != 0));
    if (plan.waits) read = written = {};
    read.insert(read.end(), reads.begin(), reads.end());
    if (plan.stores) written.push_back(plan.stage.buffer);
  }
}

/// Gives each row's share of a local buffer its own addresses, in shared memory while that lasts.
void place_local(const Kernel& kernel, int buffer, NestPlan& nest, KernelPlan& plan, int64_t& shared_bytes,
                 bool is_prelude) {
  const KernelBuffer& local = kernel.buffers[buffer];
  const Expr size = ceildiv(local.size * nest.row_lanes.count, kVectorBytes) * kVectorBytes;
  const int64_t bytes = size.hint() * nest.rows.threads * byte_size(local.dtype);
  Storage& storage = plan.storage[buffer];
  storage.is_shared = size.is_constant() && shared_bytes + bytes <= kMaxSharedBytes;
  Expr rows = nest.rows.threads;
  if (storage.is_shared) {
    shared_bytes += bytes;
  } else {
    // Every block repeats the prelude, and writes the same values.
    rows = is_prelude ? 1 : nest.rows.units;
    storage.offset = plan.scratch_bytes;
    plan.scratch_bytes += rows * size * byte_size(local.dtype);
  }
  storage.elements = rows * size;
  const auto relocate = [&](Expr& address) {
    address = Expr::index(storage.is_shared ? kSlot : kRow, rows) * size + address * nest.row_lanes.count +
              nest.row_lanes.symbol();
  };
  for (StagePlan& stage : nest.stages) {
    if (stage.stage.buffer == buffer) relocate(stage.stage.offset);
    for (Instruction& load : stage.stage.body) {
      if (load.kind == Kind::Load && load.target == buffer) relocate(load.expr);
    }
  }
}

}  // namespace

void place_values(const Kernel& kernel, KernelPlan& plan) {
  plan.storage.resize(kernel.buffers.size());
  int64_t shared_bytes = 0;
  for (size_t buffer = 0; buffer < kernel.buffers.size(); ++buffer) {
    if (kernel.buffers[buffer].role != Role::Shared) continue;
    plan.storage[buffer].elements = kernel.buffers[buffer].size;
    shared_bytes +=
        kernel.buffers[buffer].size.constant() * byte_size(kernel.buffers[buffer].dtype) + kVectorBytes;
  }
  for (NestPlan& nest : plan.nests) {
    forward_in_registers(kernel, nest, plan.threads);
    for (StagePlan& writer : nest.stages) {
      const int buffer = writer.stage.buffer;
      if (kernel.buffers[buffer].role != Role::Local) continue;
      writer.stores = std::ranges::any_of(nest.stages, [&](const StagePlan& reader) {
        return std::ranges::count(memory_read_by(reader), buffer) != 0;
      });
      if (writer.stores)
        place_local(kernel, buffer, nest, plan, shared_bytes, plan.has_prelude && &nest == plan.nests.data());
    }
    place_barriers(nest);
  }
}

}  // namespace firesteel::cuda
