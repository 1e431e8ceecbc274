#include "support.h"

namespace firesteel {
namespace {

/// `before` and `after` are the bodies of graphs over the same inputs.
void expect_rewrite(void (*pass)(Graph&, PassContext&), const std::string& before, const std::string& after) {
  const std::string head = "graph(%x: f32[4, 6]) {";
  Graph graph = verified(head + before + "}");
  Assumptions assume;
  PassContext context{assume, {}};
  pass(graph, context);
  remove_dead_code(graph, context);
  verify(graph);
  EXPECT_EQ(concat(graph), concat(parse_graph(head + after + "}")));
}

void expect_unchanged(void (*pass)(Graph&, PassContext&), const std::string& body) {
  expect_rewrite(pass, body, body);
}

TEST(DeadCode, GoesAlsoInSubgraphsButEffectsStay) {
  expect_rewrite(
      remove_dead_code,
      R"(%a: f32[4, 6] = aten::sin(%x)  %b: f32[4, 6] = aten::cos(%x)
                    lib::run(%b, graph(%y: f32[]) { %c: f32[] = aten::neg(%y) return %y }) ordered  return %x)",
      "%b: f32[4, 6] = aten::cos(%x)  lib::run(%b, graph(%y: f32[]) { return %y }) ordered  return %x");
}

TEST(CommonSubexpressions, MergeUnlessTheyHaveEffectsOrDiffer) {
  expect_rewrite(merge_common_subexpressions,
                 "%a: f32[4, 6] = aten::sin(%x)  %b: f32[4, 6] = aten::sin(%x)  return %a, %b",
                 "%a: f32[4, 6] = aten::sin(%x)  return %a, %a");
  expect_unchanged(merge_common_subexpressions,
                   "%a: f32[] = aten::rand([]) ordered  %b: f32[] = aten::rand([]) ordered  return %a, %b");
  expect_unchanged(merge_common_subexpressions,
                   "%a: f32[] = prim::constant(0.0)  %b: f32[] = prim::constant(-0.0)  return %a, %b");
}

TEST(FoldConstants, ComputesInTheTensorsType) {
  expect_rewrite(fold_constants,
                 R"(%a: i8[] = prim::constant(100)  %b: i8[] = prim::map("add", %a, %a)  return %b)",
                 "%b: i8[] = prim::constant(-56)  return %b");
}

TEST(FoldConstants, DropsOnlyExactIdentities) {
  expect_rewrite(
      fold_constants,
      R"(%one: f32[4, 6] = prim::constant(1.0)  %y: f32[4, 6] = prim::map("mul", %one, %x)  return %y)",
      "return %x");
  for (const std::string op : {"add", "mul"}) {
    expect_unchanged(fold_constants, "%zero: f32[4, 6] = prim::constant(0.0)  %y: f32[4, 6] = prim::map(\"" +
                                         op + "\", %x, %zero)  return %y");
  }
}

TEST(FoldConstants, AGatherByArangeBecomesAView) {
  expect_rewrite(
      fold_constants,
      "%rows: i64[3] = prim::iota(i0<3> + 1)  %y: f32[3] = prim::reindex(%x, [t0<4>, 5], [%rows])  return %y",
      "%y: f32[3] = prim::reindex(%x, [i0<3> + 1, 5], [])  return %y");
}

TEST(OverlapCollectives, StartEarlyAndAreWaitedForLate) {
  expect_rewrite(overlap_collectives,
                 R"(%a: f32[4, 6] = aten::sin(%x)
                    %sum: f32[4, 6] = _c10d_functional::all_reduce(%x, "sum", "0") ordered
                    %done: f32[4, 6] = _c10d_functional::wait_tensor(%sum) ordered
                    %flat: f32[24] = aten::view(%done, [24])
                    %b: f32[4, 6] = aten::cos(%a)  return %b, %flat)",
                 R"(%p: u8[] on("meta") = _c10d_functional::all_reduce(%x, "sum", "0") ordered
                    %a: f32[4, 6] = aten::sin(%x)
                    %b: f32[4, 6] = aten::cos(%a)
                    %done: f32[4, 6] = _c10d_functional::wait_tensor(%p) ordered
                    %flat: f32[24] = aten::view(%done, [24])  return %b, %flat)");
}

TEST(SimplifyViews, AReshapeAndItsInverseVanish) {
  const std::string flat = "%flat: f32[24] = prim::reindex(%x, [floordiv(i0<24>, 6), mod(i0<24>, 6)], [])";
  expect_rewrite(simplify_views,
                 flat + "%y: f32[4, 6] = prim::reindex(%flat, [6*i0<4> + i1<6>], [])  return %y",
                 "return %x");
  expect_unchanged(simplify_views, "%y: f32[4, 5] = prim::reindex(%x, [i0<4>, i1<5>], [])  return %y");
}

}  // namespace
}  // namespace firesteel
