#include "schedule/program.h"

#include "support/text.h"

namespace firesteel {

std::string name_of(const Step& step) {
  if (const auto* launch = std::get_if<Launch>(&step.action)) return concat("kernel ", launch->kernel);
  if (const auto* call = std::get_if<DispatcherCall>(&step.action)) return call->op;
  const auto& contraction = std::get<Contraction>(step.action);
  const std::string_view primitive = info(contraction.kind).name;
  return concat(primitive.substr(primitive.rfind(':') + 1), ' ', contraction.operands[0].sizes, " x ",
                contraction.operands[1].sizes);
}

}  // namespace firesteel
