#include <cmath>
#include <numeric>

#include "codegen/cpu/jit.h"
#include "support.h"

namespace firesteel::cpu {
namespace {

class OnEachIsa : public testing::TestWithParam<Isa> {
  void SetUp() override {
#if defined(__x86_64__)
    const bool runs = GetParam() == Isa::Avx512
                          ? __builtin_cpu_supports("avx512vl")
                          : GetParam() == Isa::Baseline || __builtin_cpu_supports("avx2");
#else
    const bool runs = GetParam() == Isa::Baseline;
#endif
    if (!runs) GTEST_SKIP();
  }
};

INSTANTIATE_TEST_SUITE_P(Cpu, OnEachIsa, testing::Values(Isa::Baseline, Isa::Avx2, Isa::Avx512));

constexpr std::string_view kExp =
    "graph[s0 = 50 in (2, 9999)](%x: f32[s0]) { %y: f32[s0] = aten::exp(%x) return %y }";

TEST_P(OnEachIsa, ATailStopsAtTheLastElement) {
  const Program program = scheduled(kExp);
  Progress progress;
  const auto code =
      compile_kernels(Jit(GetParam()), {Jit(GetParam()).named(program.kernels[0])}, 1, nullptr, progress);
  const auto& kernel = dynamic_cast<const CompiledKernel&>(*code[0]);
  for (int64_t length = 2; length < 40; ++length) {
    std::vector<float> x(length);
    std::iota(x.begin(), x.end(), -9.0F);
    std::vector<float> y(length + 20, -1.0F);
    const std::array<void*, 2> buffers{x.data(), y.data()};
    const std::array<int64_t, 3> sizes{length};
    kernel.rows(buffers.data(), sizes.data(), nullptr, nullptr, 0, kernel.units.evaluate(sizes));
    for (int64_t k = 0; k < length; ++k) EXPECT_FLOAT_EQ(y[k], std::exp(x[k]));
    EXPECT_EQ(std::ranges::count(y, -1.0F), 20);
  }
}

TEST_P(OnEachIsa, AKernelIsCompiledOnceWhileItLives) {
  const Program program = scheduled(kExp);
  Progress progress;
  const auto compile = [&] {
    return compile_kernels(Jit(GetParam()), {Jit(GetParam()).named(program.kernels[0])}, 2, nullptr,
                           progress);
  };
  compile();
  const auto kept = compile();
  EXPECT_EQ(progress.kernels_compiled, 2);
  EXPECT_EQ(compile()[0]->code, kept[0]->code);
  EXPECT_EQ(progress.kernels_compiled, 2);
}

#if defined(__x86_64__)
TEST_P(OnEachIsa, CodeUsesTheWidestRegisters) {
  const std::string assembly = Jit(GetParam()).listing(Jit(GetParam()).named(scheduled(kExp).kernels[0]));
  EXPECT_EQ(assembly.find("zmm") != std::string::npos, GetParam() == Isa::Avx512);
  EXPECT_THAT(assembly,
              testing::ContainsRegex(GetParam() == Isa::Baseline ? "mulps" : "vfmadd[0-9]+ps.*[yz]mm"));
}
#endif

TEST_P(OnEachIsa, AProductDeliversEachElementOnce) {
  const CallingThread thread;
  for (const std::array<int64_t, 3>& shape :
       {std::array<int64_t, 3>{1, 37, 70}, {55, 3100, 83}, {100, 9, 600}, {60, 20, 3}}) {
    const int64_t rows = shape[0];
    const int64_t depth = shape[1];
    const int64_t columns = shape[2];
    // Small integers keep every sum exact.
    std::vector<float> a(rows * depth);
    std::vector<float> b(depth * columns);
    for (size_t k = 0; k < a.size(); ++k) a[k] = static_cast<float>(k % 7) - 3;
    for (size_t k = 0; k < b.size(); ++k) b[k] = static_cast<float>(k % 11) - 5;
    std::vector<float> expected(rows * columns);
    for (int64_t place = 0; place < rows * columns; ++place) {
      for (int64_t k = 0; k < depth; ++k)
        expected[place] += a[place / columns * depth + k] * b[place % columns * depth + k];
    }
    std::vector<float> delivered(rows * columns);
    matmul({microkernels_for(GetParam()), thread}, {a.data(), DType::F32, {1, rows, depth}, {0, depth, 1}},
           {b.data(), DType::F32, {1, depth, columns}, {0, 1, depth}}, [&](const Tile& tile) {
             if (tile.ahead != nullptr) return;
             for (int64_t row = tile.row_begin; row < tile.row_end; ++row) {
               for (int64_t column = tile.column_begin; column < tile.column_end; ++column) {
                 delivered[row * columns + column] +=
                     tile.data[(row - tile.row_begin) * tile.stride + column - tile.column_begin];
               }
             }
           });
    EXPECT_EQ(delivered, expected);
  }
}

}  // namespace
}  // namespace firesteel::cpu
