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
    if (is_worth_prefetching()) {
      const auto scope = out_.block();
      out_.line("const Index block = blockIdx.x;");
      for_own_nest([&](const NestPlan& nest) { prefetch_weights(nest); });
    }
    out_.line("wait_for_previous_kernel();");
    if (plan_.has_prelude) {
      emit_prelude();
      // A block takes several turns, so that the prelude is repeated less.
      const auto turn = out_.block("for (Index block = blockIdx.x; block < ", out_.index(plan_.blocks()),
                                   "; block += gridDim.x)");
      for_own_nest([&](const NestPlan& nest) { emit_stages(nest, true); });
    } else {
      out_.line("const Index block = blockIdx.x;");
      for_own_nest([&](const NestPlan& nest) { emit_stages(nest, false); });
    }
    return {with_signature(name), {out_.sizes().begin(), out_.sizes().end()}};
  }

 private:
  std::string with_signature(const std::string& name) const {
    std::vector<std::string> parameters;
    for (size_t k = 0; k < kernel_.buffers.size(); ++k) {
      const KernelBuffer& buffer = kernel_.buffers[k];
      // A load through a restricted pointer may move above the wait for the previous kernel.
      if (buffer.role < Role::Local)
        parameters.push_back(concat(buffer.role == Role::Read ? "const " : "", type_name(buffer.dtype),
                                    buffer.is_stable ? "* __restrict__ b" : "* b", k));
    }
    parameters.emplace_back("char* scratch");
    std::string sizes;
    for (const int size : out_.sizes()) {
      parameters.push_back(concat("i64 size", size));
      sizes += concat("  const Index s", size, " = size", size, ";\n");
    }
    const int bits = out_.is_narrow() ? 32 : 64;
    return concat("extern \"C\" __global__ void __launch_bounds__(", plan_.threads, ") ", name, '(',
                  join(parameters), ") {\n  typedef i", bits, " Index;\n  typedef u", bits, " Natural;\n",
                  sizes, out_.text(), "}\n");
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
    for (size_t k = 0; k < nest.registers.size(); ++k) {
      const Registers& held = nest.registers[k];
      out_.line(type_name(held.dtype), " held", k, '[', held.turns, "][", held.lanes, "];");
    }
    const bool within_warp = nest.group.threads << nest.group.first_bit <= kWarp;
    const std::string_view barrier = within_warp ? "__syncwarp();" : "__syncthreads();";
    for (const StagePlan& stage : nest.stages) {
      if (stage.waits) out_.line(barrier);
      emit_stage(out_, kernel_, nest, stage);
    }
    if (repeats && std::ranges::any_of(nest.stages, &StagePlan::waits)) out_.line(barrier);
  }

  struct Weights {
    int buffer;
    Expr start;
    Expr length;
  };

  /// The rows of weights that a matrix-vector product streams.
  std::vector<Weights> weights_of(const NestPlan& nest) const {
    std::vector<Weights> found;
    for (const StagePlan& plan : nest.stages) {
      if (plan.lanes.along != Lanes::Along::Folded || !plan.is_scalar() || !plan.lanes.is_whole()) continue;
      const auto is_load = [](const Instruction& load) { return load.kind == Instruction::Kind::Load; };
      const Expr row = Expr::index(kRow, nest.rows.units);
      const auto shared_by_rows = [&](const Instruction& load) {
        return is_load(load) && !load.expr.uses(row);
      };
      if (std::ranges::none_of(plan.stage.body, shared_by_rows)) continue;
      for (const Instruction& load : plan.stage.body) {
        const Expr start =
            load.expr - plan.lanes.symbol() - Expr::index(kUnit, plan.folded.units) * plan.lanes.count;
        const bool is_row = start.uses(row) && !start.any_atom([](const Atom& atom) {
          return atom.kind == AtomKind::Data || (atom.kind == AtomKind::Index && atom.id != kRow);
        });
        if (is_load(load) && load.mask == kNone && kernel_.buffers[load.target].is_stable && is_row)
          found.push_back({load.target, start, plan.folded.units * plan.lanes.count});
      }
    }
    return found;
  }

  /// Memory would be idle while the previous kernel ends. Beyond a few megabytes it was measured to cost
  /// time.
  bool is_worth_prefetching() const {
    constexpr int64_t kMostBytes = int64_t{4} << 20;
    int64_t bytes = 0;
    for (const NestPlan& nest : plan_.main_nests()) {
      for (const Weights& weights : weights_of(nest))
        bytes += (weights.length * nest.rows.units).hint() * byte_size(kernel_.buffers[weights.buffer].dtype);
    }
    return bytes > 0 && bytes <= kMostBytes;
  }

  void prefetch_weights(const NestPlan& nest) {
    constexpr int kLine = 128;
    for (const Weights& weights : weights_of(nest)) {
      const int bytes = byte_size(kernel_.buffers[weights.buffer].dtype);
      out_.line("for (Index k = ", thread_in(nest.group), " * ", kLine / bytes, "; active && k < ",
                out_.index(weights.length), "; k += ", nest.group.threads * kLine / bytes, ") prefetch(b",
                weights.buffer, " + ", out_.index(weights.start), " + k);");
    }
  }

  const Kernel& kernel_;
  const KernelPlan& plan_;
  CodeWriter out_;
};

}  // namespace

std::string thread_in(const Spread& spread) {
  if (spread.threads == 1) return "0";
  return concat("(thread", spread.first_bit == 0 ? "" : concat(" >> ", spread.first_bit), " & ",
                spread.threads - 1, ')');
}

Source emit_kernel(const std::string& name, const Kernel& kernel, const KernelPlan& plan) {
  return KernelEmitter(kernel, plan).emit(name);
}

}  // namespace firesteel::cuda
