#include <algorithm>
#include <unordered_map>

#include "schedule/plan.h"
#include "support/errors.h"

namespace firesteel {
namespace {

BufferFacts find_facts(const Plan& plan) {
  std::vector<const Task*> only_user(plan.buffers.size());
  std::vector<bool> local(plan.buffers.size());
  for (const Task& task : plan.tasks) {
    for (const int buffer : task.writes()) {
      local[buffer] = only_user[buffer] == nullptr && task.definitions.size() > 1 &&
                      plan.buffers[buffer].home != Buffer::Home::Input;
      only_user[buffer] = &task;
    }
    for (const int buffer : task.reads()) local[buffer] = local[buffer] && only_user[buffer] == &task;
  }
  for (const View& result : plan.results) local[result.buffer] = false;
  BufferFacts facts{.is_local = std::move(local)};
  for (const Task* writer : only_user) facts.is_written.push_back(writer != nullptr);
  return facts;
}

void add_origins(const Task& task, std::vector<Origin>& origins) {
  if (task.contraction || task.call) origins.push_back(task.origin);
  for (const Definition& definition : task.definitions) {
    for (const Origin& origin : definition.origins) {
      const auto same = [&](const Origin& other) {
        return other.source == origin.source && other.op == origin.op;
      };
      if (std::ranges::none_of(origins, same)) origins.push_back(origin);
    }
  }
}

/// Each rule runs as soon as the last of its late sizes is known.
void place_rules(std::span<const SizeRule> rules, Program& program) {
  std::unordered_map<int, int> known_after;
  for (int position = 0; position < std::ssize(program.steps); ++position) {
    if (const auto* call = std::get_if<DispatcherCall>(&program.steps[position].action)) {
      for (const int symbol : call->binds) known_after[symbol] = position;
    }
  }
  for (const SizeRule& rule : rules) {
    int position = kNone;
    rule.expr.any_atom([&](const Atom& atom) {
      if (atom.is_late && known_after.contains(atom.id)) position = std::max(position, known_after[atom.id]);
      return false;
    });
    if (rule.symbol >= 0) known_after[rule.symbol] = position;
    (position == kNone ? program.first_rules : program.steps[position].rules_after).push_back(rule);
  }
}

}  // namespace

Program schedule(const Graph& graph, const Capabilities& capabilities) {
  Plan plan = lower(graph, capabilities);
  fuse(plan);
  reuse_in_place(plan);

  Program program{.buffers = plan.buffers, .results = plan.results};
  const BufferFacts facts = find_facts(plan);
  std::unordered_map<std::string, int> kernel_ids;
  for (const Bundle& together : bundle(plan)) {
    Step& step = program.steps.emplace_back();
    if (together.prelude != nullptr) add_origins(*together.prelude, step.origins);
    for (const Task* member : together.tasks) {
      add_origins(*member, step.origins);
      std::ranges::copy(member->writes(), std::back_inserter(step.written));
    }
    const auto seen = std::ranges::find_if(
        step.written, [&](int buffer) { return plan.buffers[buffer].type.device != kOpaqueDevice; });
    step.device = seen == step.written.end() ? "cpu" : plan.buffers[*seen].type.device;
    Task& task = *together.tasks.front();
    if (task.call) {
      step.action = *std::move(task.call);
      continue;
    }
    Launch launch;
    Kernel kernel = build_kernel(together, plan.buffers, facts, launch);
    const auto [entry, is_new] = kernel_ids.emplace(concat(kernel), static_cast<int>(program.kernels.size()));
    if (is_new) {
      program.kernels.push_back(std::move(kernel));
      program.kernel_texts.push_back(entry->first);
    }
    launch.kernel = entry->second;
    if (task.contraction) {
      task.contraction->epilogue = std::move(launch);
      step.action = *std::move(task.contraction);
    } else {
      step.action = std::move(launch);
    }
  }
  place_rules(std::span(graph.late.rules).subspan(graph.inherited_rules), program);
  plan_memory(program);
  find_segments(program);
  return program;
}

}  // namespace firesteel
