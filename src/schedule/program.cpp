#include "schedule/program.h"

#include <algorithm>
#include "ir/text.h"
#include "support/text.h"

namespace firesteel {

const Launch* launch_of(const Step& step) {
  const auto* contraction = std::get_if<Contraction>(&step.action);
  return contraction ? &contraction->epilogue : std::get_if<Launch>(&step.action);
}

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

std::string label_of(const Step& step) {
  constexpr size_t kMostOps = 6;
  std::vector<std::string> ops;
  for (const Origin& origin : step.origins) {
    std::string op = origin.op.substr(origin.op.rfind(':') + 1);
    op = op.substr(0, op.find('.'));
    if (ops.size() < kMostOps && std::ranges::count(ops, op) == 0) ops.push_back(op);
  }
  return std::holds_alternative<DispatcherCall>(step.action) ? name_of(step)
                                                             : concat(name_of(step), " (", join(ops), ')');
}

std::ostream& operator<<(std::ostream& out, const Program& program) {
  out << "program\n";
  for (const Buffer& buffer : program.buffers) {
    if (buffer.home == Buffer::Home::Unused) continue;
    out << "  b" << &buffer - program.buffers.data() << ": " << buffer.type;
    if (buffer.home != Buffer::Home::Tensor)
      out << (buffer.home == Buffer::Home::Input ? " is input " : " in slot ") << buffer.place;
    out << '\n';
  }
  const auto write_buffers = [&](std::string_view title, const std::vector<int>& buffers) {
    if (!buffers.empty()) write_list(out << title, buffers, [&](int buffer) { out << 'b' << buffer; });
  };
  for (size_t position = 0; const Step& step : program.steps) {
    const auto segment = std::ranges::find(program.segments, position++, &Segment::begin);
    if (segment != program.segments.end())
      out << "  the next " << segment->end - segment->begin << " steps may be a CUDA graph\n";
    write_buffers(concat("  ", label_of(step), " on "), buffers_of(step));
    write_buffers("; writes ", step.written);
    write_buffers("; frees ", step.release_after);
    out << '\n';
    for (const SizeRule& rule : step.rules_after)
      out << (rule.symbol < 0 ? "  check " : concat("  s", rule.symbol, " = ")) << rule.expr << '\n';
  }
  write_list(out << "  return ", program.results, [&](const View& result) { out << 'b' << result.buffer; });
  return out << '\n';
}

}  // namespace firesteel
