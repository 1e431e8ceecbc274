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

/// They keep every sum exact.
std::vector<float> small_integers(int64_t count, int64_t period) {
  std::vector<float> values(count);
  for (int64_t k = 0; k < count; ++k) values[k] = static_cast<float>(k % period) - 3;
  return values;
}

void add_tile(const Tile& tile, float* matrix, int64_t stride) {
  for (int64_t row = tile.row_begin; row < tile.row_end && tile.ahead == nullptr; ++row) {
    for (int64_t column = tile.column_begin; column < tile.column_end; ++column)
      matrix[row * stride + column] +=
          tile.data[(row - tile.row_begin) * tile.stride + column - tile.column_begin];
  }
}

TEST_P(OnEachIsa, AProductDeliversEachElementOnce) {
  const CallingThread thread;
  for (const std::array<int64_t, 3>& shape :
       {std::array<int64_t, 3>{1, 37, 70}, {55, 3100, 83}, {100, 9, 600}, {60, 20, 3}}) {
    const int64_t rows = shape[0];
    const int64_t depth = shape[1];
    const int64_t columns = shape[2];
    const std::vector<float> a = small_integers(rows * depth, 7);
    const std::vector<float> b = small_integers(depth * columns, 11);
    std::vector<float> expected(rows * columns);
    for (int64_t place = 0; place < rows * columns; ++place) {
      for (int64_t k = 0; k < depth; ++k)
        expected[place] += a[place / columns * depth + k] * b[place % columns * depth + k];
    }
    std::vector<float> delivered(rows * columns);
    matmul({microkernels_for(GetParam()), thread}, {a.data(), DType::F32, {1, rows, depth}, {0, depth, 1}},
           {b.data(), DType::F32, {1, depth, columns}, {0, 1, depth}},
           [&](const Tile& tile) { add_tile(tile, delivered.data(), columns); });
    EXPECT_EQ(delivered, expected);
  }
}

/// Shares work out as among that many threads.
class ManyThreads final : public ThreadPool {
 public:
  explicit ManyThreads(int64_t count) : count_(count) {}
  int64_t size() const override { return count_; }
  void run(int64_t count, FunctionRef<void(int64_t)> task) const override {
    EXPECT_LE(count, count_);
    CallingThread().run(count, task);
  }

 private:
  int64_t count_;
};

TEST_P(OnEachIsa, AConvolutionDeliversEachElementOnce) {
  struct Case {
    int64_t images, groups, inputs, outputs, height, width, window, stride;
  };
  for (const auto [images, groups, inputs, outputs, height, width, window, stride] :
       {Case{2, 1, 33, 29, 19, 23, 3, 1},
        {1, 1, 40, 150, 9, 11, 3, 1},
        {3, 3, 17, 16, 13, 6, 3, 1},
        {2, 37, 1, 1, 23, 35, 5, 1},
        {1, 9, 1, 1, 75, 77, 3, 2},
        {2, 1, 3, 20, 37, 41, 7, 2},
        {3, 2, 24, 50, 7, 9, 1, 1}}) {
    const int64_t padding = window / 2;
    const ConvolutionGeometry geometry{{1, stride, stride},
                                       {0, padding, padding},
                                       {1, 1, 1},
                                       {1, (height - 1) / stride + 1, (width - 1) / stride + 1},
                                       groups};
    const int64_t positions = geometry.result[1] * geometry.result[2];
    const int64_t taps = window * window;
    const int64_t plane = height * width;
    const std::vector<float> x = small_integers(images * groups * inputs * plane, 7);
    const std::vector<float> w = small_integers(groups * outputs * inputs * taps, 11);
    std::vector<float> expected(images * groups * outputs * positions);
    for (int64_t place = 0; place < std::ssize(expected); ++place) {
      const int64_t row = place / positions;
      for (int64_t k = 0; k < inputs * taps; ++k) {
        const int64_t down = place % positions / geometry.result[2] * stride + k % taps / window - padding;
        const int64_t across = place % geometry.result[2] * stride + k % window - padding;
        if (down < 0 || down >= height || across < 0 || across >= width) continue;
        expected[place] += w[row % (groups * outputs) * inputs * taps + k] *
                           x[(row / outputs * inputs + k / taps) * plane + down * width + across];
      }
    }
    for (const int64_t threads : {1, 2, 7, 64}) {
      std::vector<float> delivered(expected.size());
      convolution({microkernels_for(GetParam()), ManyThreads(threads)},
                  {x.data(),
                   DType::F32,
                   {images, groups * inputs, 1, height, width},
                   {groups * inputs * plane, plane, plane, width, 1}},
                  {w.data(), DType::F32, {groups * outputs, inputs, 1, window, window}}, geometry,
                  [&](const Tile& tile) {
                    add_tile(tile, &delivered[tile.batch * groups * outputs * positions], positions);
                  });
      EXPECT_EQ(delivered, expected);
    }
  }
}

}  // namespace
}  // namespace firesteel::cpu
