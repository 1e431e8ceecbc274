#include "schedule/program.h"

#include <algorithm>
#include "support/text.h"

namespace firesteel {

std::vector<int> buffers_of(const Step& step) {
  std::vector<int> buffers;
  const auto add_views = [&](const std::vector<View>& views) {
    for (const View& view : views) buffers.push_back(view.buffer);
  };
  if (const auto* launch = std::get_if<Launch>(&step.action)) buffers = launch->buffers;
  if (const auto* contraction = std::get_if<Contraction>(&step.action)) {
    buffers = contraction->epilogue.buffers;
    add_views(contraction->operands);
  }
  if (const auto* call = std::get_if<DispatcherCall>(&step.action)) {
    buffers = call->results;
    add_views(call->operands);
  }
  std::erase(buffers, kNone);
  std::ranges::sort(buffers);
  buffers.erase(std::ranges::unique(buffers).begin(), buffers.end());
  return buffers;
}

std::string name_of(const Step& step) {
  if (const auto* launch = std::get_if<Launch>(&step.action)) return concat("kernel ", launch->kernel);
  if (const auto* call = std::get_if<DispatcherCall>(&step.action)) return call->op;
  const auto& contraction = std::get<Contraction>(step.action);
  const std::string_view primitive = info(contraction.kind).name;
  return concat(primitive.substr(primitive.rfind(':') + 1), ' ', contraction.operands[0].sizes, " x ",
                contraction.operands[1].sizes);
}

}  // namespace firesteel
