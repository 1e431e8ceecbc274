#include <iomanip>

#include "ir/number.h"
#include "ir/text.h"
#include "support/text.h"

namespace firesteel {
namespace {

class Printer {
 public:
  Printer(std::ostream& out, const Graph& graph, std::string indent)
      : out_(out), graph_(graph), indent_(std::move(indent)), names_(graph.value_count(), -1) {}

  void print() {
    out_ << "graph";
    if (graph_.default_float != DType::F32) out_ << ' ' << graph_.default_float;
    if (!graph_.symbols.empty()) {
      write_list(out_ << '[', graph_.symbols, [&](const Expr& symbol) {
        out_ << symbol << " = " << symbol.hint() << " in (" << symbol.range().low << ", "
             << symbol.range().high << (symbol.is_late() ? ") late" : ")");
      });
      out_ << ']';
    }
    write_list(out_ << '(', graph_.inputs, [&](const Value* input) { define(input); });
    out_ << ") {\n";
    for (const auto& node : graph_.nodes) print_node(*node);
    for (const SizeRule& rule : std::span(graph_.late.rules).subspan(graph_.inherited_rules)) {
      if (rule.symbol >= 0) out_ << indent_ << "  define s" << rule.symbol << " = " << rule.expr << '\n';
      if (rule.symbol < 0)
        out_ << indent_ << "  check " << rule.expr << ' ' << std::quoted(rule.message) << '\n';
    }
    write_list(out_ << indent_ << "  return ", graph_.outputs,
               [&](const Output& output) { print_output(output); });
    out_ << '\n' << indent_ << '}';
  }

 private:
  void define(const Value* value) {
    names_[value->id] = next_name_++;
    use(value);
    out_ << ": " << value->type;
  }

  void use(const Value* value) { out_ << '%' << names_[value->id]; }

  void print_node(const Node& node) {
    write_list(out_ << indent_ << "  ", node.results, [&](const Value* result) { define(result); });
    out_ << (node.results.empty() ? "" : " = ") << node.op;
    write_list(out_ << '(', node.args, [&](const Attribute& arg) { print_attribute(arg); });
    out_ << ')';
    if (node.ordered) out_ << " ordered";
    if (!node.mutated_args.empty()) out_ << " mutates(" << join(node.mutated_args) << ')';
    if (!node.binds.empty()) out_ << " binds(" << join(node.binds) << ')';
    if (!node.fallback_reason.empty()) out_ << " fallback(" << std::quoted(node.fallback_reason) << ')';
    if (node.origin.is_backward) out_ << " backward";
    if (node.origin.checkpoint != 0) out_ << " checkpoint(" << node.origin.checkpoint << ')';
    if (!node.origin.op.empty()) out_ << " from(" << std::quoted(node.origin.op) << ')';
    if (const auto& source = node.origin.source) {
      out_ << " at(" << std::quoted(source->file) << ", " << source->line << ", " << std::quoted(source->code)
           << ')';
    }
    out_ << '\n';
  }

  void print_attribute(const Attribute& attribute) {
    if (attribute.is_none()) out_ << "none";
    if (attribute.is<bool>()) out_ << (attribute.as<bool>() ? "true" : "false");
    if (attribute.is<Expr>()) out_ << attribute.as<Expr>();
    if (attribute.is<double>()) write_real(out_, attribute.as<double>());
    if (attribute.is<std::string>()) out_ << std::quoted(attribute.as<std::string>());
    if (attribute.is<DType>()) out_ << attribute.as<DType>();
    if (attribute.is<Value*>()) use(attribute.as<Value*>());
    if (attribute.is<Subgraph>()) Printer(out_, *attribute.as<Subgraph>(), indent_ + "  ").print();
    if (attribute.is<Attributes>()) {
      write_list(out_ << '[', attribute.as<Attributes>(),
                 [&](const Attribute& item) { print_attribute(item); });
      out_ << ']';
    }
  }

  void print_output(const Output& output) {
    use(output.value);
    if (output.into_input != nullptr) {
      out_ << " into ";
      use(output.into_input);
    } else if (output.has_any_layout) {
      out_ << " saved";
    } else if (output.strides != contiguous_strides(output.value->type.sizes)) {
      out_ << " strides" << output.strides;
    }
  }

  std::ostream& out_;
  const Graph& graph_;
  std::string indent_;
  std::vector<int> names_;
  int next_name_ = 0;
};

}  // namespace

std::ostream& operator<<(std::ostream& out, const TensorType& type) {
  out << type.dtype << type.sizes;
  if (type.strides != contiguous_strides(type.sizes)) out << " strides" << type.strides;
  if (type.offset != 0) out << " offset(" << type.offset << ')';
  if (type.device != "cpu") out << " on(" << std::quoted(type.device) << ')';
  if (type.is_number) out << " number";
  if (!type.is_aligned) out << " unaligned";
  return out;
}

std::ostream& operator<<(std::ostream& out, const Graph& graph) {
  Printer(out, graph, "").print();
  return out << '\n';
}

}  // namespace firesteel
