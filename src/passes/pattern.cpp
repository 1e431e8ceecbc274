#include "passes/pattern.h"

#include <algorithm>

#include "ir/text.h"

namespace firesteel {
namespace {

bool is_commutative(const Node& node) {
  const bool adds = node.op == "aten::add.Tensor" && node.args[2] == Attribute(1);
  return (adds || node.op == "aten::mul.Tensor") && node.args[0].is<Value*>() && node.args[1].is<Value*>();
}

class Matcher {
 public:
  /// With `numbers`, it matches loosely, and notes what stands where the pattern has those.
  Matcher(const Editor& editor, const Graph& pattern, const Attributes* numbers)
      : editor_(editor), pattern_(pattern), numbers_(numbers) {}

  struct State {
    std::vector<Value*> values;  // for each of the pattern's
    std::vector<Node*> nodes;
    Attributes numbers;
  };

  std::optional<State> match_at(Value* output, std::span<Value* const> inputs) {
    State state{.values = std::vector<Value*>(pattern_.value_count()),
                .nodes = std::vector<Node*>(pattern_.nodes.size())};
    if (numbers_ != nullptr) state.numbers = *numbers_;
    for (size_t k = 0; k < inputs.size(); ++k) state.values[pattern_.inputs[k]->id] = inputs[k];
    state.values[pattern_.outputs[0].value->id] = output;
    depth = 0;
    found = nullptr;
    return extend(state, 0);
  }

  Match to_match(const State& state) const {
    Match match{.nodes = state.nodes};
    for (const Value* input : pattern_.inputs) match.inputs.push_back(state.values[input->id]);
    for (const Output& output : pattern_.outputs) match.outputs.push_back(state.values[output.value->id]);
    return match;
  }

  /// How many nodes the last attempt matched at most, and what it then wanted and found.
  size_t depth = 0;
  const Node* wanted = nullptr;
  const Node* found = nullptr;

 private:
  /// Goes on with the maker of a value that is known, or else with a user of one.
  std::optional<State> extend(const State& state, size_t matched) {
    if (matched == state.nodes.size()) return state;
    for (const bool by_result : {true, false}) {
      for (size_t k = state.nodes.size(); k-- > 0;) {
        if (state.nodes[k] != nullptr) continue;
        for (const Value* link : by_result ? pattern_.nodes[k]->results : pattern_.nodes[k]->operands()) {
          if (const Value* known = state.values[link->id])
            return try_each(state, matched, k,
                            by_result ? std::span(&known->producer, 1) : std::span(editor_.users_of(known)));
        }
      }
    }
    return std::nullopt;
  }

  std::optional<State> try_each(const State& state, size_t matched, size_t position,
                                std::span<Node* const> candidates) {
    const Node& node = *pattern_.nodes[position];
    for (Node* candidate : candidates) {
      if (matched > depth || (matched == depth && found == nullptr))
        std::tie(depth, wanted, found) = std::tuple(matched, &node, candidate);
      if (candidate == nullptr || !editor_.is_alive(candidate) || candidate->op != node.op ||
          std::ranges::count(state.nodes, candidate) != 0)
        continue;
      for (int swapped = 0; swapped <= (is_commutative(*candidate) ? 1 : 0); ++swapped) {
        State next = state;
        next.nodes[position] = candidate;
        if (!unify(node, *candidate, swapped == 1, next)) continue;
        if (std::optional<State> whole = extend(next, matched + 1)) return whole;
      }
    }
    return std::nullopt;
  }

  bool unify(const Node& node, const Node& candidate, bool is_swapped, State& state) const {
    if (node.args.size() != candidate.args.size() || node.results.size() != candidate.results.size())
      return false;
    for (size_t k = 0; k < node.results.size(); ++k) {
      if (!unify(Attribute(node.results[k]), Attribute(candidate.results[k]), state)) return false;
    }
    for (size_t k = 0; k < node.args.size(); ++k) {
      if (!unify(node.args[k], candidate.args[is_swapped && k < 2 ? 1 - k : k], state)) return false;
    }
    return true;
  }

  bool unify(const Attribute& own, const Attribute& other, State& state) const {
    if (own.is<Value*>() && other.is<Value*>()) {
      Value*& image = state.values[own.as<Value*>()->id];
      return (image == nullptr ? image = other.as<Value*>() : image) == other.as<Value*>();
    }
    if (own.is<Value*>() || other.is<Value*>()) return false;
    if (own.is<Attributes>() && other.is<Attributes>()) {
      const bool are_equal =
          std::ranges::equal(own.as<Attributes>(), other.as<Attributes>(),
                             [&](const Attribute& a, const Attribute& b) { return unify(a, b, state); });
      return are_equal || (numbers_ != nullptr && own.values().empty());
    }
    if (numbers_ == nullptr) return own == other;
    for (size_t k = 0; k < numbers_->size(); ++k) {
      if (own == (*numbers_)[k] && other != own && (other.is<double>() || other.is<Expr>()))
        state.numbers[k] = other;
    }
    return true;
  }

  const Editor& editor_;
  const Graph& pattern_;
  const Attributes* numbers_;
};

std::string difference(const Matcher& matcher) {
  if (matcher.found == nullptr) return concat("an input stands where it has ", matcher.wanted->op);
  if (matcher.found->op != matcher.wanted->op)
    return concat(describe(*matcher.found), " stands where it has ", matcher.wanted->op);
  return concat(describe(*matcher.found), " has other arguments");
}

/// Repeated layers have the same types, so each function is traced once for them.
class Traces {
 public:
  struct Entry {
    std::vector<TensorType> types;
    Attributes numbers;
    Subgraph search;
    Subgraph replacement;
  };

  Entry& at(const Replacement& rule, std::vector<TensorType> types, const Attributes& numbers) {
    const auto found = std::ranges::find_if(
        entries_, [&](const Entry& entry) { return entry.types == types && entry.numbers == numbers; });
    if (found != entries_.end()) return *found;
    Subgraph search = rule.search(types, numbers);
    return entries_.emplace_back(Entry{std::move(types), numbers, std::move(search)});
  }

 private:
  std::vector<Entry> entries_;
};

}  // namespace

Findings find_and_replace(Editor& editor, const Replacement& rule, bool applies) {
  constexpr size_t kMostMisses = 5;
  const Value* first_output = rule.example->outputs[0].value;
  const auto which = std::ranges::find(first_output->producer->results, first_output) -
                     first_output->producer->results.begin();
  Findings findings;
  size_t best_depth = 1;
  const auto miss = [&](size_t depth, FunctionRef<std::string()> why) {
    if (depth > std::exchange(best_depth, std::max(depth, best_depth))) findings.near_misses.clear();
    if (depth == best_depth && findings.near_misses.size() < kMostMisses)
      findings.near_misses.push_back(why());
  };
  Traces traces;
  Matcher loose(editor, *rule.example, &rule.example_numbers);
  for (const Node* anchor : editor.nodes_of(first_output->producer->op)) {
    if (!editor.is_alive(anchor) || which >= std::ssize(anchor->results)) continue;
    const std::optional<Matcher::State> rough = loose.match_at(anchor->results[which], {});
    if (!rough) {
      miss(loose.depth, [&] { return difference(loose); });
      continue;
    }
    const auto refuse = [&](FunctionRef<std::string()> why) { miss(rough->nodes.size(), why); };
    const std::vector<Value*> inputs = loose.to_match(*rough).inputs;
    Traces::Entry& traced = traces.at(rule, types_of(inputs), rough->numbers);
    if (!traced.search) {
      refuse([&] {
        return concat("the condition, or the search function, refuses the inputs of ", describe(*anchor));
      });
      continue;
    }
    Matcher strict(editor, *traced.search, nullptr);
    const std::optional<Matcher::State> exact = strict.match_at(anchor->results[which], inputs);
    Match match = exact ? strict.to_match(*exact) : Match();
    const std::optional<std::string> obstacle = exact ? editor.obstacle(match) : difference(strict);
    if (obstacle) {
      refuse([&] { return *obstacle; });
      continue;
    }
    // A replacement that draws random numbers, or finds out a size, must do so anew each time.
    if (applies &&
        (!traced.replacement || std::ranges::any_of(traced.replacement->nodes, [](const auto& node) {
          return node->ordered && (node->op.starts_with("aten::") || !node->binds.empty());
        })))
      traced.replacement = rule.replacement(traced.types, traced.numbers);
    if (applies) editor.replace(match, *traced.replacement);
    findings.matches.push_back(std::move(match));
    findings.numbers.push_back(rough->numbers);
  }
  return findings;
}

}  // namespace firesteel
