#include "codegen/cuda/emitter.h"

#include <algorithm>

namespace firesteel::cuda {
namespace {

using Role = KernelBuffer::Role;

class KernelEmitter {
 public:
  KernelEmitter(const Kernel& kernel, const KernelPlan& plan) : kernel_(kernel), plan_(plan) {}

  Source emit(const std::string& name) {
    declare_memory();
    out_.line("const int thread = threadIdx.x;");
    out_.line("let_next_kernel_start();");
    // Memory would be idle while the previous kernel ends. More turns were measured to cost time.
    if (plan_.streams()) prefetch_weights("blockIdx.x", is_small() ? 8 : 2);
    out_.line("wait_for_previous_kernel();");
    if (plan_.has_prelude) {
      emit_prelude();
      // A block takes several turns, so that the prelude is repeated less.
      const auto turn = out_.block("for (Index block = blockIdx.x; block < ", out_.index(plan_.blocks()),
                                   "; block += gridDim.x)");
      // Converting bytes takes long enough that memory would wait for it.
      if (streams_bytes()) prefetch_weights("block + gridDim.x", 64);
      for_own_nest([&](const NestPlan& nest) { emit_stages(nest, true); });
    } else {
      out_.line("const Index block = blockIdx.x;");
      for_own_nest([&](const NestPlan& nest) { emit_stages(nest, false); });
    }
    return with_signature(name, kernel_, concat(plan_.threads, least_blocks()), {}, out_);
  }

 private:
  /// Asking for few blocks frees the registers in which a thread has all its loads in flight at once.
  std::string least_blocks() const {
    return plan_.streams() && !is_small() ? concat(", ", std::max(512 / plan_.threads, 1)) : "";
  }

  void declare_memory() {
    out_.line(plan_.exchange_bytes == 0
                  ? "void* exchange = nullptr;"
                  : concat("__shared__ Words<16> exchange[", (plan_.exchange_bytes + 15) / 16, "];"));
    for (size_t k = 0; k < plan_.storage.size(); ++k) {
      const Storage& storage = plan_.storage[k];
      const DType dtype = kernel_.buffers[k].dtype;
      if (storage.elements == 0) continue;
      if (storage.is_shared)
        out_.line("__shared__ Words<16> shared", k, '[',
                  ceildiv(storage.elements * byte_size(dtype), kVectorBytes), "];");
      out_.line(type_name(dtype), "* b", k, " = reinterpret_cast<", type_name(dtype), "*>(",
                storage.is_shared ? concat("shared", k) : "scratch + " + out_.index(storage.offset), ");");
    }
  }

  /// Each nest has a run of the blocks.
  void for_own_nest(FunctionRef<void(const NestPlan&)> emit_nest) {
    Expr first = 0;
    for (const NestPlan& nest : plan_.main_nests()) {
      const Expr end = first + nest.rows.turns();
      const auto branch = plan_.main_nests().size() == 1
                              ? out_.block()
                              : out_.block(first == 0 ? "" : "else ", "if (block < ", out_.index(end), ')');
      locate_row(nest, concat("(block - ", out_.index(first), ')'));
      emit_nest(nest);
      first = end;
    }
  }

  void locate_row(const NestPlan& nest, const std::string& block) {
    out_.line("const Index slot = ", thread_in(nest.rows), ';');
    out_.line("const Index row = ", block, " * ", nest.rows.threads, " + slot;");
    const std::string rows = out_.index(nest.rows.units);
    std::string active = divide_exactly(nest.rows.units, nest.rows.threads) ? "true" : "row < " + rows;
    Sizes conditions = nest.conditions;
    if (nest.row_lanes.first != 0)
      conditions.push_back(nest.row_lanes.end - max(nest.row_lanes.first, 0) - 1);
    for (const Expr& condition : conditions) {
      if (!provably_non_negative(condition)) active += concat(" && ", out_.index(condition), " >= 0");
    }
    out_.line("const bool active = ", active, ';');
  }

  void emit_prelude() {
    {
      const auto scope = out_.block();
      locate_row(plan_.nests[0], "0");
      emit_stages(plan_.nests[0], false);
    }
    out_.line("__syncthreads();");
  }

  void emit_stages(const NestPlan& nest, bool repeats) {
    declare_registers(out_, nest);
    const bool within_warp = nest.group.threads << nest.group.first_bit <= kWarp;
    const std::string_view barrier = within_warp ? "__syncwarp();" : "__syncthreads();";
    for (const StagePlan& stage : nest.stages) {
      if (stage.waits) out_.line(barrier);
      emit_stage(out_, kernel_, nest, stage);
    }
    if (repeats && std::ranges::any_of(nest.stages, &StagePlan::waits)) out_.line(barrier);
  }

  void for_each_stream(FunctionRef<void(const NestPlan&, const StagePlan&, const Instruction&)> visit) const {
    for (const NestPlan& nest : plan_.main_nests()) {
      for (const StagePlan& stage : nest.stages) {
        for (const int load : stage.streams) visit(nest, stage, stage.stage.body[load]);
      }
    }
  }

  bool streams_bytes() const {
    bool found = false;
    for_each_stream([&](const NestPlan&, const StagePlan&, const Instruction& load) {
      found |= byte_size(load.dtype) == 1;
    });
    return found;
  }

  bool is_small() const {
    int64_t bytes = 0;
    for_each_stream([&](const NestPlan& nest, const StagePlan& stage, const Instruction& load) {
      bytes += (stage.folded.units * nest.rows.units).hint() * stage.lanes.count * byte_size(load.dtype);
    });
    return bytes <= int64_t{2} << 20;
  }

  /// Fetches into the L2 cache what the threads of `block` will read in their first turns.
  void prefetch_weights(std::string_view block, int64_t turns) {
    constexpr int kLine = 128;
    const auto scope =
        out_.block("if (const Index ahead = ", block, "; ahead < ", out_.index(plan_.blocks()), ')');
    out_.line("const Index block = ahead;");
    for_own_nest([&](const NestPlan& own) {
      for_each_stream([&](const NestPlan& nest, const StagePlan& stage, const Instruction& load) {
        if (&nest != &own) return;
        const int step = kLine / (stage.lanes.count * byte_size(load.dtype));
        out_.line("for (Index unit = ", thread_in(nest.group), " * ", step, "; active && unit < ",
                  out_.index(min(stage.folded.units, turns * nest.group.threads)),
                  "; unit += ", nest.group.threads * step, ") prefetch(b", load.target, " + ",
                  out_.index(load.expr - stage.lanes.symbol()), ");");
      });
    });
  }

  const Kernel& kernel_;
  const KernelPlan& plan_;
  CodeWriter out_;
};

}  // namespace

Source with_signature(const std::string& name, const Kernel& kernel, const std::string& bounds,
                      const std::vector<std::string>& last_parameters, const CodeWriter& body) {
  std::vector<std::string> parameters;
  for (size_t k = 0; k < kernel.buffers.size(); ++k) {
    const KernelBuffer& buffer = kernel.buffers[k];
    // A load through a restricted pointer may move above the wait for the previous kernel.
    if (buffer.role < Role::Local)
      parameters.push_back(concat(buffer.role == Role::Read ? "const " : "", type_name(buffer.dtype),
                                  buffer.is_stable ? "* __restrict__ b" : "* b", k));
  }
  parameters.emplace_back("char* scratch");
  std::string sizes;
  for (const int size : body.sizes()) {
    parameters.push_back(concat("i64 size", size));
    sizes += concat("  const Index s", size, " = size", size, ";\n");
  }
  parameters.insert(parameters.end(), last_parameters.begin(), last_parameters.end());
  const int bits = body.is_narrow() ? 32 : 64;
  return {concat("extern \"C\" __global__ void __launch_bounds__(", bounds, ") ", name, '(', join(parameters),
                 ") {\n  typedef i", bits, " Index;\n  typedef u", bits, " Natural;\n", sizes, body.text(),
                 "}\n"),
          {body.sizes().begin(), body.sizes().end()}};
}

void declare_registers(CodeWriter& out, const NestPlan& nest) {
  for (size_t k = 0; k < nest.registers.size(); ++k) {
    const Registers& held = nest.registers[k];
    out.line(type_name(held.dtype), " held", k, '[', held.turns, "][", held.lanes, "];");
  }
}

std::string thread_in(const Spread& spread) {
  if (spread.threads == 1) return "0";
  return concat("(thread", spread.first_bit == 0 ? "" : concat(" >> ", spread.first_bit), " & ",
                spread.threads - 1, ')');
}

Source emit_kernel(const std::string& name, const Kernel& kernel, const KernelPlan& plan) {
  return KernelEmitter(kernel, plan).emit(name);
}

}  // namespace firesteel::cuda
