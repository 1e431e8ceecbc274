// The loop IR that every target generates code from. It says what may run in parallel, and leaves
// vectors, threads and blocks to the target.
//
//   for each row, in parallel:
//     for each stage, in order:
//       for its loops, in any order:
//         for its folded loops: evaluate the body
//         store
#pragma once

#include <ostream>
#include <vector>

#include "ir/graph.h"
#include "ir/number.h"
#include "ir/target.h"
#include "support/function_ref.h"
#include "symbolic/expr.h"

namespace firesteel {

inline constexpr int kNone = -1;

/// One SSA value. In an expression, `t<k>` is the value of instruction k.
struct Instruction {
  enum class Kind : uint8_t {
    Constant,  // `number`
    Index,     // `expr` as int64, or `expr >= 0` as bool
    Load,      // element `expr` of buffer `target`; unspecified where the mask is off
    Map,       // `op` of the operands
    Check,     // the operand; reports failure `target` where it is false and the mask is on
  };

  Kind kind;
  DType dtype;
  ScalarOp op = ScalarOp::Cast;
  std::vector<int> operands;
  int mask = kNone;
  int target = kNone;
  Expr expr;
  Number number;
};

struct Stage {
  enum class Form : uint8_t {
    Map,      // stores the value; has no folded loops
    Reduce,   // combines the values over the folded loops, and stores that
    Scan,     // stores the running combination at each step of the folded loops
    Scatter,  // combines each value with what is stored, in the order of the folded loops
  };

  Form form = Form::Map;
  Combiner combiner = Combiner::Replace;
  Sizes loops;  // index symbols, outermost first
  Sizes folded;
  Expr position;           // what an arg reduction reports
  bool is_atomic = false;  // a Scatter whose parallel steps may meet at one element
  std::vector<Instruction> body;
  int value = kNone;
  int buffer = kNone;
  Expr offset;

  void for_each_expr(FunctionRef<void(Expr&)> visit);
  /// Roughly, in cycles for one element.
  int64_t body_cost() const;
};

struct KernelBuffer {
  enum class Role : uint8_t {
    Read,
    Written,
    Local,   // each row has its own `size` elements, which no caller sees
    Tile,    // the block of a contraction's result that an epilogue is called on
    Shared,  // `size` elements that the prelude writes
  };

  DType dtype;
  Role role;
  Expr size;
  /// These two matter on CUDA alone.
  bool is_aligned = true;  // to 16 bytes
  bool is_stable = false;  // no step of the program writes it
};

/// Elements of a buffer. The offset counts from the buffer's first element.
struct View : Layout {
  int buffer = kNone;

  bool operator==(const View&) const = default;
};

/// A product, a convolution or attention.
struct TileSource {
  Primitive kind;
  std::vector<View> operands;
  Attributes parameters;  // the primitive's arguments that follow its tensors
  Sizes result_sizes;
  int log_totals = kNone;  // the buffer for attention's second result
};

struct Nest {
  /// Index symbols, outermost first. An epilogue has exactly three: batch, row and column.
  Sizes rows;
  std::vector<Stage> stages;
  /// Of an epilogue on CUDA, in the kernel's buffers.
  std::optional<TileSource> source;
};

struct Kernel : Nest {
  std::vector<KernelBuffer> buffers;
  Target target = Target::Cpu;
  /// On CUDA, independent nests share a launch, and each block first runs a prelude of one row.
  std::vector<Nest> siblings;
  std::optional<Nest> prelude;
  bool is_epilogue = false;

  /// The prelude, if there is one, then this nest and its siblings.
  std::vector<const Nest*> nests() const;
};

std::string_view name_of(Stage::Form form);

/// The number of steps of a loop. A loop of one step has no symbol.
inline Expr extent_of(const Expr& loop) { return loop.is_constant() ? 1 : loop.as_atom()->left; }
Expr trip_count(const Sizes& loops);

/// How far one step of `loop` moves `expr`, from the origin and at the traced sizes.
int64_t step_of(const Expr& expr, int loop_id);

/// Equal text means equal code, so this is also the key under which a kernel is compiled once.
std::ostream& operator<<(std::ostream& out, const Kernel& kernel);

}  // namespace firesteel
