#include "ir/verifier.h"

#include <algorithm>
#include <unordered_set>

#include "ir/accessors.h"
#include "ir/text.h"

namespace firesteel {
namespace {

template <class T>
bool is_list_of(const Attribute& arg) {
  return arg.is<Attributes>() && std::ranges::all_of(arg.as<Attributes>(), &Attribute::is<T>);
}

bool matches(const Attribute& arg, char letter) {
  switch (letter) {
    case 'v': return arg.is<Value*>();
    case 'o': return arg.is<Value*>() || arg.is_none();
    case 'i': return arg.is<Expr>();
    case 'n': return arg.is<double>() || (arg.is<Expr>() && arg.as<Expr>().is_constant());
    case 'r': return arg.is<double>();
    case 'b': return arg.is<bool>();
    case 's': return arg.is<std::string>();
    case 'I': return is_list_of<Expr>(arg);
    case 'V': return is_list_of<Value*>(arg);
    default: break;
  }
  const auto* piece = std::get_if<Attributes>(&arg);
  return piece != nullptr && std::ranges::equal(*piece, std::string_view("vII"), matches);
}

void verify_signature(const Node& node) {
  std::string_view signature = info(node.primitive).signature;
  const bool repeats = signature.ends_with('*');
  if (repeats) signature.remove_suffix(1);
  ensure(repeats ? node.args.size() >= signature.size() : node.args.size() == signature.size(), "it takes ",
         signature.size(), " arguments, not ", node.args.size());
  for (size_t k = 0; k < node.args.size(); ++k) {
    ensure(matches(node.args[k], signature[std::min(k, signature.size() - 1)]), "argument ", k,
           " is of the wrong kind");
  }
  ensure(node.results.size() == 1 || (node.results.size() == 2 && node.primitive == Primitive::Attention),
         "it has one result");
}

void verify_sizes(std::span<const Expr> found, std::span<const Expr> expected) {
  if (may_be_equal(found, expected)) return;
  fail("found sizes [", join(found), "] where [", join(expected), "] are needed");
}

void verify_dtype(DType found, DType expected) {
  ensure(found == expected, "found ", found, " where ", expected, " is needed");
}

void verify_symbols(const Expr& expr, size_t rank, size_t index_tensors) {
  const bool stray = expr.any_atom([&](const Atom& atom) {
    const auto id = static_cast<size_t>(atom.id);
    return (atom.kind == AtomKind::Index && id >= rank) ||
           (atom.kind == AtomKind::Data && id >= index_tensors);
  });
  ensure(!stray, expr, " uses an index that does not exist");
}

void verify_access(const Access& access, const TensorType& domain) {
  verify_dtype(access.source->type.dtype, domain.dtype);
  ensure(access.index.size() == access.source->type.sizes.size(), "it needs one index for each dimension");
  for (const Sizes* exprs : {&access.index, &access.conditions}) {
    for (const Expr& expr : *exprs) verify_symbols(expr, domain.sizes.size(), access.index_tensors.size());
  }
  for (const Value* tensor : access.index_tensors) {
    verify_dtype(tensor->type.dtype, DType::I64);
    verify_sizes(tensor->type.sizes, domain.sizes);
  }
}

void verify_map(const Node& node) {
  const ScalarOp op = scalar_op_of(node);
  const ScalarClass scalar_class = info(op).scalar_class;
  const TensorType& result = node.result()->type;
  const std::vector<Value*> operands = node.operands();
  ensure(std::ssize(operands) == info(op).arity, info(op).name, " takes ", info(op).arity, " operands");
  const DType dtype = operands.back()->type.dtype;
  ensure(accepts(op, dtype), info(op).name, " is not defined for ", dtype);
  for (size_t k = 0; k < operands.size(); ++k) {
    verify_sizes(operands[k]->type.sizes, result.sizes);
    verify_dtype(operands[k]->type.dtype,
                 scalar_class == ScalarClass::Select && k == 0 ? DType::Bool : dtype);
  }
  if (scalar_class == ScalarClass::Convert) return;
  verify_dtype(result.dtype, scalar_class == ScalarClass::Compare ? DType::Bool : dtype);
}

void verify_ranks(const Node& node, int rank) {
  for (const Value* operand : node.operands())
    ensure(operand->type.rank() == rank, "operands have rank ", rank);
  ensure(node.result()->type.rank() == rank, "the result has rank ", rank);
  verify_dtype(node.result()->type.dtype, DType::F32);
}

void verify_primitive(const Node& node) {
  verify_signature(node);
  const TensorType& result = node.result()->type;
  const auto verify_like_result = [&](const Value* operand) {
    verify_dtype(operand->type.dtype, result.dtype);
    verify_sizes(operand->type.sizes, result.sizes);
  };
  switch (node.primitive) {
    case Primitive::Constant:
      ensure(node.args[0].is<double>() == is_float(result.dtype), "the number is not a ", result.dtype);
      return;
    case Primitive::Iota:
      verify_symbols(node.args[0].as<Expr>(), result.sizes.size(), 0);
      return verify_dtype(result.dtype, DType::I64);
    case Primitive::Map: return verify_map(node);
    case Primitive::Check: verify_dtype(result.dtype, DType::Bool); [[fallthrough]];
    case Primitive::Restride: return verify_like_result(node.operand(0));
    case Primitive::Reindex: return verify_access(access_of(node), result);
    case Primitive::Piecewise:
      for (const Access& piece : pieces_of(node)) verify_access(piece, result);
      return ensure(pieces_of(node).back().conditions.empty(), "the last piece has no conditions");
    case Primitive::Reduce: {
      const TensorType& source = node.operand(1)->type;
      ensure(source.rank() >= result.rank(), "the result has more dimensions than the source");
      verify_sizes(result.sizes, std::span(source.sizes).first(result.rank()));
      return verify_dtype(result.dtype, finds_position(combiner_of(node)) ? DType::I64 : source.dtype);
    }
    case Primitive::Scatter: verify_access(access_of(node), node.operand(2)->type); [[fallthrough]];
    case Primitive::Scan:
      ensure(!finds_position(combiner_of(node)), "only a reduction finds positions");
      return verify_like_result(node.operand(1));
    case Primitive::Matmul: {
      verify_ranks(node, 3);
      const Sizes& a = node.operand(0)->type.sizes;
      verify_sizes(node.operand(1)->type.sizes, Sizes{a[0], a[2], result.sizes[2]});
      return verify_sizes(result.sizes, Sizes{a[0], a[1], result.sizes[2]});
    }
    case Primitive::Convolution: return verify_ranks(node, 5);
    case Primitive::PixelConvolution:
    case Primitive::Attention:
    case Primitive::AttentionGradient: return verify_ranks(node, 4);
    default: return;
  }
}

void verify_node(const Node& node, const std::unordered_set<const Value*>& defined) {
  for (const Value* operand : node.operands())
    ensure(defined.contains(operand), "an operand is not yet defined");
  size_t mutated = 0;
  for (const int position : node.mutated_args) {
    ensure(position < std::ssize(node.args), "it mutates an argument that it does not have");
    mutated += node.args[position].values().size();
  }
  ensure(mutated <= node.results.size(), "it needs a result for each tensor that it mutates");
  for (const Attribute& arg : node.args) {
    if (arg.is<Subgraph>()) verify(*arg.as<Subgraph>());
  }
  if (node.primitive != Primitive::None) verify_primitive(node);
}

}  // namespace

void verify_outputs(std::span<const Output> before, std::span<const Output> after) {
  ensure(before.size() == after.size(), "the graph has ", after.size(), " outputs, and had ", before.size());
  for (size_t k = 0; k < before.size(); ++k) {
    const Value& value = *after[k].value;
    if (!can_stand_for(value.type, before[k].value->type))
      fail("output ", k, value.producer ? ", the result of " + describe(*value.producer) + "," : "", " is ",
           value.type, ", and was ", before[k].value->type);
  }
}

void verify(const Graph& graph) {
  std::unordered_set<const Value*> defined(graph.inputs.begin(), graph.inputs.end(), graph.value_count());
  for (const auto& node : graph.nodes) {
    try {
      verify_node(*node, defined);
    } catch (const CompileError& error) {
      fail(describe(*node), ": ", error.what());
    }
    defined.insert(node->results.begin(), node->results.end());
  }
  for (const Output& output : graph.outputs) {
    ensure(defined.contains(output.value), "an output is not defined");
    ensure(output.has_any_layout || output.strides.size() == output.value->type.sizes.size(),
           "an output needs one stride for each size");
    if (output.into_input == nullptr) continue;
    ensure(output.into_input->producer == nullptr, "an output can only be written into an input");
    verify_dtype(output.value->type.dtype, output.into_input->type.dtype);
    verify_sizes(output.value->type.sizes, output.into_input->type.sizes);
  }
}

}  // namespace firesteel
