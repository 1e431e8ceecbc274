#include <unordered_map>

#include "ir/scanner.h"
#include "ir/text.h"

namespace firesteel {
namespace {

class Parser {
 public:
  Parser(Scanner& scan, int depth, Sizes symbols = {})
      : scan_(scan), depth_(depth), symbols_(std::move(symbols)) {}

  Graph parse() && {
    if (!scan_.accept_word("graph")) scan_.error("expected 'graph'");
    if (!scan_.peek_word().empty()) graph_.default_float = dtype();
    if (scan_.accept("[")) list("]", [&] { declare_symbol(); });
    scan_.expect("(");
    list(")", [&] {
      auto [name, type] = definition();
      define(name, graph_.add_input(std::move(type)));
    });
    scan_.expect("{");
    while (!scan_.accept_word("return"))
      scan_.peek_word() == "define" || scan_.peek_word() == "check" ? size_rule() : node();
    list("}", [&] { output(); });
    return std::move(graph_);
  }

 private:
  /// Items with commas between them, up to and including `close`.
  void list(std::string_view close, FunctionRef<void()> item) {
    if (scan_.accept(close)) return;
    nested([&] {
      item();
      while (scan_.accept(",")) item();
    });
    scan_.expect(close);
  }

  void nested(FunctionRef<void()> read) {
    if (++depth_ > kMaxTextDepth) scan_.error("nested more than ", kMaxTextDepth, " deep");
    read();
    --depth_;
  }

  void declare_symbol() {
    const int id = static_cast<int>(symbols_.size());
    if (!scan_.accept_word(concat('s', id))) scan_.error("expected the symbol s", id);
    scan_.expect("=");
    const auto hint = scan_.number<int64_t>();
    scan_.expect("in");
    scan_.expect("(");
    Range range;
    range.low = scan_.number<int64_t>();
    scan_.expect(",");
    range.high = scan_.number<int64_t>();
    scan_.expect(")");
    if (hint < range.low || hint > range.high) scan_.error("the value of s", id, " is outside its range");
    graph_.symbols.push_back(symbols_.emplace_back(Expr::size(id, range, hint, scan_.accept_word("late"))));
  }

  int late_symbol(int id) {
    if (id >= std::ssize(symbols_) || !symbols_[id].is_late()) scan_.error('s', id, " is not a late size");
    return id;
  }

  void size_rule() {
    SizeRule& rule = graph_.late.rules.emplace_back();
    if (scan_.word() == "define") {
      scan_.expect("s");
      rule.symbol = late_symbol(scan_.number<uint16_t>());
      scan_.expect("=");
    }
    rule.expr = expr();
    if (rule.symbol < 0) rule.message = scan_.quoted();
  }

  Expr expr() {
    Expr sum;
    nested([&] {
      sum = term();
      for (char sign = scan_.peek(); sign == '+' || sign == '-'; sign = scan_.peek()) {
        scan_.accept(std::string_view(&sign, 1));
        sum = sign == '+' ? sum + term() : sum - term();
      }
    });
    return sum;
  }

  Expr term() {
    Expr result = factor();
    while (scan_.accept("*")) result *= factor();
    return result;
  }

  Expr enclosed_expr(std::string_view open, std::string_view close) {
    scan_.expect(open);
    Expr result = expr();
    scan_.expect(close);
    return result;
  }

  Expr factor() {
    static const std::unordered_map<std::string_view, Expr (*)(const Expr&, const Expr&)> kFunctions = {
        {"floordiv", floordiv}, {"mod", mod}, {"min", min}, {"max", max}, {"ge", at_least}, {"eq", equal}};
    if (std::isalpha(static_cast<unsigned char>(scan_.peek())) == 0) return scan_.number<int64_t>();
    if (const auto function = kFunctions.find(scan_.peek_word()); function != kFunctions.end()) {
      scan_.word();
      const Expr left = enclosed_expr("(", ",");
      const Expr right = expr();
      scan_.expect(")");
      return function->second(left, right);
    }
    const char letter = scan_.peek();
    if (!scan_.accept("s") && !scan_.accept("i") && !scan_.accept("t")) scan_.error("expected an expression");
    const int id = scan_.number<uint16_t>();
    if (letter == 'i') return Expr::index(id, enclosed_expr("<", ">"));
    if (letter == 't') return Expr::data(id, enclosed_expr("<", ">"));
    if (id >= std::ssize(symbols_)) scan_.error("s", id, " is not declared");
    return symbols_[id];
  }

  Sizes sizes() {
    Sizes result;
    scan_.expect("[");
    list("]", [&] { result.push_back(expr()); });
    return result;
  }

  DType dtype() {
    const std::optional<DType> found = find_named<DType>(kDTypes, scan_.peek_word());
    if (!found) scan_.error("expected a dtype");
    scan_.word();
    return *found;
  }

  std::string enclosed_string() {
    scan_.expect("(");
    std::string text = scan_.quoted();
    scan_.expect(")");
    return text;
  }

  std::pair<std::string_view, TensorType> definition() {
    scan_.expect("%");
    const std::string_view name = scan_.word();
    scan_.expect(":");
    TensorType type;
    type.dtype = dtype();
    type.sizes = sizes();
    type.strides = scan_.accept_word("strides") ? sizes() : contiguous_strides(type.sizes);
    if (type.strides.size() != type.sizes.size()) scan_.error("expected one stride for each size");
    if (scan_.accept_word("offset")) type.offset = enclosed_expr("(", ")");
    if (scan_.accept_word("on")) type.device = enclosed_string();
    type.is_number = scan_.accept_word("number");
    type.is_aligned = !scan_.accept_word("unaligned");
    return {name, std::move(type)};
  }

  void define(std::string_view name, Value* value) {
    if (!values_.emplace(name, value).second) scan_.error('%', name, " is defined twice");
  }

  Value* value() {
    scan_.expect("%");
    const auto found = values_.find(scan_.peek_word());
    if (found == values_.end()) scan_.error('%', scan_.peek_word(), " is not defined");
    scan_.word();
    return found->second;
  }

  Attribute attribute() {
    if (scan_.peek() == '%') return value();
    if (scan_.peek() == '"') return scan_.quoted();
    if (scan_.accept("[")) {
      Attributes elements;
      list("]", [&] { elements.push_back(attribute()); });
      return elements;
    }
    if (scan_.accept_word("none")) return {};
    if (scan_.accept_word("true")) return true;
    if (scan_.accept_word("false")) return false;
    if (scan_.peek_word() == "graph") return std::make_shared<Graph>(Parser(scan_, depth_, symbols_).parse());
    if (scan_.at_real()) return scan_.number<double>();
    if (find_named<DType>(kDTypes, scan_.peek_word())) return dtype();
    return expr();
  }

  void node() {
    std::vector<std::string_view> names;
    std::vector<TensorType> types;
    if (scan_.peek() == '%') {
      list("=", [&] { std::tie(names.emplace_back(), types.emplace_back()) = definition(); });
    }
    Node parsed{.op = std::string(scan_.word())};
    parsed.primitive = find_named<Primitive>(kPrimitives, parsed.op).value_or(Primitive::None);
    scan_.expect("(");
    list(")", [&] { parsed.args.push_back(attribute()); });
    annotations(parsed);
    const Node* added = graph_.append(std::move(parsed), std::move(types));
    for (size_t k = 0; k < names.size(); ++k) define(names[k], added->results[k]);
  }

  void annotations(Node& parsed) {
    parsed.ordered = scan_.accept_word("ordered");
    if (scan_.accept_word("mutates")) {
      scan_.expect("(");
      list(")", [&] { parsed.mutated_args.push_back(scan_.number<uint16_t>()); });
    }
    if (scan_.accept_word("binds")) {
      scan_.expect("(");
      list(")", [&] { parsed.binds.push_back(late_symbol(scan_.number<uint16_t>())); });
    }
    if (scan_.accept_word("fallback")) parsed.fallback_reason = enclosed_string();
    parsed.origin.is_backward = scan_.accept_word("backward");
    if (scan_.accept_word("checkpoint"))
      parsed.origin.checkpoint = static_cast<int>(enclosed_expr("(", ")").constant());
    if (scan_.accept_word("from")) parsed.origin.op = enclosed_string();
    if (!scan_.accept_word("at")) return;
    SourceLine source;
    scan_.expect("(");
    source.file = scan_.quoted();
    scan_.expect(",");
    source.line = scan_.number<int>();
    scan_.expect(",");
    source.code = scan_.quoted();
    scan_.expect(")");
    parsed.origin.source = std::make_shared<const SourceLine>(std::move(source));
  }

  void output() {
    Output parsed{value()};
    if (scan_.accept_word("into")) {
      parsed.into_input = value();
      parsed.strides = parsed.into_input->type.strides;
    } else if (scan_.accept_word("saved")) {
      parsed.has_any_layout = true;
    } else {
      parsed.strides = scan_.accept_word("strides") ? sizes() : contiguous_strides(parsed.value->type.sizes);
    }
    graph_.outputs.push_back(std::move(parsed));
  }

  Scanner& scan_;
  int depth_;
  Sizes symbols_;  // of this graph and those around it
  Graph graph_;
  std::unordered_map<std::string_view, Value*> values_;
};

}  // namespace

Graph parse_graph(std::string_view text) {
  Scanner scan(text);
  try {
    Graph graph = Parser(scan, 0).parse();
    if (!scan.at_end()) scan.error("text follows the graph");
    return graph;
  } catch (const Unsupported& overflow) {
    scan.error(overflow.what());
  }
}

}  // namespace firesteel
