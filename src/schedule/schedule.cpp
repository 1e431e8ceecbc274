#include <algorithm>
#include <unordered_map>

#include "schedule/plan.h"
#include "support/errors.h"

namespace firesteel {
namespace {

/// The buffers that one fused task writes and that nothing else touches.
std::vector<bool> find_locals(const Plan& plan) {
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
  return local;
}

std::vector<Origin> origins_of(const Task& task) {
  std::vector<Origin> origins;
  if (task.contraction || task.call) origins.push_back(task.origin);
  for (const Definition& definition : task.definitions) {
    for (const Origin& origin : definition.origins) {
      const auto same = [&](const Origin& other) {
        return other.source == origin.source && other.op == origin.op;
      };
      if (std::ranges::none_of(origins, same)) origins.push_back(origin);
    }
  }
  return origins;
}

}  // namespace

Program schedule(const Graph& graph) {
  Plan plan = lower(graph);
  fuse(plan);
  reuse_in_place(plan);

  Program program{.buffers = plan.buffers, .results = plan.results};
  const std::vector<bool> local = find_locals(plan);
  std::unordered_map<std::string, int> kernel_ids;
  for (Task& task : plan.tasks) {
    Step& step = program.steps.emplace_back(Step{.origins = origins_of(task)});
    if (task.call) {
      step.action = *std::move(task.call);
      continue;
    }
    Launch launch;
    Kernel kernel =
        build_kernel(task, plan.buffers, [&](int buffer) -> bool { return local[buffer]; }, launch);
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
  plan_memory(program);
  return program;
}

}  // namespace firesteel
