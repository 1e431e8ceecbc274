#include "support.h"

namespace firesteel {
namespace {

size_t count_at(const Program& program, Buffer::Home home) {
  return std::ranges::count(program.buffers, home, &Buffer::home);
}

TEST(Schedule, ASoftmaxOverDynamicRowsIsOneKernelWithNoScratch) {
  const Program program = scheduled(R"(graph[s0 = 64 in (2, 9999), s1 = 100 in (2, 9999)](%x: f32[s0, s1]) {
    %a: f32[s0, s1] = aten::tanh(%x)
    %b: f32[s0, s1] = aten::_softmax(%a, 1, false)
    return %b })");
  ASSERT_EQ(program.steps.size(), 1);
  EXPECT_EQ(trip_count(program.kernels[0].rows), Expr::size(0, {}, 0));
  EXPECT_EQ(count_at(program, Buffer::Home::Slot), 0);
}

TEST(Schedule, ContiguousDimensionsShareOneLoop) {
  const Program program = scheduled(R"(graph(%x: f32[2, 3, 5, 7], %bias: f32[3, 1, 1]) {
    %y: f32[2, 3, 5, 7] = aten::add.Tensor(%x, %bias, 1)
    return %y })");
  ASSERT_EQ(program.kernels[0].rows.size(), 3);
  EXPECT_EQ(extent_of(program.kernels[0].rows[2]), 35);
}

TEST(Schedule, AReductionAcrossRowsEndsTheKernel) {
  const Program program = scheduled(R"(graph(%x: f32[300, 300]) {
    %a: f32[300, 300] = aten::_softmax(%x, 1, false)
    %b: f32[300] = aten::sum.dim_IntList(%a, [0], false, none)
    return %b })");
  EXPECT_EQ(program.steps.size(), 2);
}

TEST(Schedule, RepeatedLayersShareKernelsAndMemory) {
  std::string text = "graph(%0: f32[64, 64], %w: f32[64, 64]) {";
  for (int layer = 0; layer < 20; ++layer) {
    text += concat("%m", layer, ": f32[64, 64] = aten::mm(%", layer, ", %w)  %", layer + 1,
                   ": f32[64, 64] = aten::relu(%m", layer, ")");
  }
  const Program program = scheduled(text + "return %20 }");
  EXPECT_EQ(program.steps.size(), 20);
  EXPECT_EQ(program.kernels.size(), 1);
  EXPECT_EQ(program.slots.size(), 2);
}

TEST(Schedule, AnUpdateIsInPlaceUnlessTheOldValueIsStillNeeded) {
  const auto with_outputs = [](const std::string& outputs) {
    return scheduled(R"(graph(%cache: f32[100, 8], %row: f32[8]) {
      %new: f32[100, 8] = aten::select_scatter(%cache, %row, 0, 3)
      %both: f32[100, 8] = aten::add.Tensor(%new, %cache, 1)
      return )" + outputs +
                     "}");
  };
  EXPECT_EQ(with_outputs("%new into %cache").steps.size(), 1);
  EXPECT_EQ(count_at(with_outputs("%both, %new into %cache"), Buffer::Home::Slot), 1);
}

TEST(Schedule, ALongReductionRunsInParallel) {
  const Program program = scheduled("graph(%x: f32[1000003]) { %y: f32[] = aten::sum(%x, none) return %y }");
  ASSERT_EQ(program.steps.size(), 2);
  EXPECT_GT(trip_count(program.kernels[0].rows).constant(), 100);
}

}  // namespace
}  // namespace firesteel
