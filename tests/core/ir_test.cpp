#include "ir/ops/op_table.h"
#include "support.h"

namespace firesteel {
namespace {

TEST(Text, ParsesBackWhatItPrints) {
  const std::string text =
      R"ir(graph f64[s0 = 8 in (2, 100)](%0: f32[s0, 4] strides[1, s0], %1: bool[] on("cuda:0")) {
  %2: f32[4] offset(s0 - 1) = aten::select.int(%0, 0, -1) at("a \"b\".py", 3, "x[-1] # \\")
  %3: bf16[2*s0] = lib::op([%0, none], 1e-05, -inf, 2.0, true, "text", i64, floordiv(s0 + 1, 2)) ordered mutates(0) fallback("why")
  lib::print(%3) ordered
  %4: f32[4] = prim::reindex(%2, [-1*i0<4> + 3], []) from("aten::flip")
  %5: f32[] = higher_order::cond(%1, graph(%0: f32[]) {
    return %0
  })
  return %0 strides[1, s0], %0 into %0
}
)ir";
  EXPECT_EQ(concat(verified(text)), text);
}

TEST(Text, TakesCommentsNamesAndWindowsFiles) {
  EXPECT_EQ(concat(parse_graph("\xEF\xBB\xBF# note\r\ngraph( %x : f32[2*3] ){\r\n\treturn %x # end\r\n}")),
            "graph(%0: f32[6]) {\n  return %0\n}\n");
}

TEST(Text, ErrorsGiveThePlace) {
  EXPECT_THAT([] { parse_graph("graph() {\n  return %x\n}"); },
              fails_with("line 2, column 11: %x is not defined"));
  EXPECT_THAT([] { parse_graph("graph(%x: f33[1])"); }, fails_with("expected a dtype"));
  EXPECT_THAT([] { parse_graph("graph() { op(\"open"); }, fails_with("not closed"));
  EXPECT_THAT([] { parse_graph("graph() { op(" + std::string(100000, '[')); },
              fails_with("nested more than"));
}

TEST(Verifier, NamesTheOpAndTheLine) {
  const auto with = [](const std::string& node) {
    return [=] { verified("graph(%x: f32[4], %n: i64[5]) {" + node + " return %y }"); };
  };
  EXPECT_THAT(with(R"(%y: f32[4] = prim::map("add", %x, %n) from("aten::add") at("m.py", 7, "x + n"))"),
              fails_with("aten::add at m.py:7 (x + n): found"));
  EXPECT_THAT(with(R"(%y: i64[5] = prim::map("exp", %n))"), fails_with("exp is not defined for i64"));
  EXPECT_THAT(with("%y: f32[4] = prim::reindex(%x, [i1<4>], [])"),
              fails_with("an index that does not exist"));
  EXPECT_THAT(with("%y: f32[] = prim::reduce(%x)"), fails_with("takes 2 arguments"));
}

TEST(Verifier, AWrongResultTypeIsFoundOnDecomposition) {
  EXPECT_THAT(
      [] { scheduled(R"(graph(%x: f32[4]) { %y: f32[3] = aten::relu(%x) at("m.py", 9, "") return %y })"); },
      fails_with("aten::relu at m.py:9: its result is f32[4], not f32[3]"));
}

std::string inferred(const std::string& inputs, const std::string& call) {
  const Graph graph = parse_graph("graph[s0 = 8 in (2, 100)](" + inputs + ") {" + call + " return }");
  Assumptions assume;
  return join(infer_types(*graph.nodes[0], "cpu", DType::F32, assume));
}

TEST(OpTable, InfersSizesDtypesAndEagersStrides) {
  EXPECT_EQ(inferred("%a: i32[s0, 3] strides[1, s0], %b: f64[]", "aten::add.Tensor(%a, %b, 1)"),
            "f64[s0, 3] strides[1, s0]");
  EXPECT_EQ(inferred("%a: f32[s0, 6]", "aten::view(%a, [-1, 2])"), "f32[3*s0, 2]");
  EXPECT_EQ(inferred("%a: f32[s0, 6]", "aten::slice.Tensor(%a, 1, 1, 9223372036854775807, 2)"),
            "f32[s0, 3] strides[6, 2] offset(1)");
  EXPECT_EQ(inferred("%a: bf16[s0, 6]", "aten::max.dim(%a, 1, true)"), "bf16[s0, 1], i64[s0, 1]");
  EXPECT_THROW(inferred("%a: i64[4]", "aten::gelu(%a, \"none\")"), Unsupported);
}

TEST(Number, ConvertsAsCastsDo) {
  EXPECT_EQ(convert(1.00390625, DType::BF16), Number(1.0));
  EXPECT_EQ(convert(1.01171875, DType::BF16), Number(1.015625));
  EXPECT_EQ(convert(65520.0, DType::F16), Number(std::numeric_limits<double>::infinity()));
  EXPECT_EQ(convert(int64_t{200}, DType::I8), Number(int64_t{-56}));
  EXPECT_FALSE(fits(int64_t{256}, DType::U8));
}

}  // namespace
}  // namespace firesteel
