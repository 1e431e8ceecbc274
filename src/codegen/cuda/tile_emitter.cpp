// The code of a tile kernel: the calls of the device libraries, and the epilogues around the stages' code.
#include <algorithm>

#include "codegen/cuda/emitter.h"
#include "support/numbers.h"

namespace firesteel::cuda {
namespace {

class TileEmitter {
 public:
  TileEmitter(const Kernel& kernel, const TilePlan& plan)
      : kernel_(kernel),
        plan_(plan),
        tiling_(plan.tiling),
        source_(*kernel.source),
        warps_(tiling_.rows / 16) {}

  Source emit(const std::string& name) {
    declare_tiles();
    out_.line("let_next_kernel_start();");
    out_.line("const int warp = from_thread(threadIdx.x / 32, 0);");
    out_.line("float* const tile = reinterpret_cast<float*>(shared_memory() + ", plan_.result_start, ");");
    out_.line("Tiles::start();");
    if (!is_attention(source_.kind)) out_.line("Tiles::Stages ring;");
    {
      const auto feeders = out_.block("if (warp >= ", first_feeder(), ')');
      is_attention(source_.kind) ? each_tile([&] { feed_attention(); }) : feed_product();
      out_.line("return;");
    }
    if (tiling_.is_persistent) multiply_for_others();
    out_.line("wait_for_previous_kernel();");
    out_.line("const Index fold = threadIdx.x % 8;");
    each_tile([&] { finish_tile(); });
    std::vector<std::string> maps;
    for (size_t k = 0; k < plan_.maps.size(); ++k)
      maps.push_back(concat("const __grid_constant__ TensorMap map", k));
    return with_signature(name, kernel_, concat(plan_.threads, ", ", tiling_.resident), maps, out_);
  }

 private:
  void declare_tiles() {
    const bool is_bfloat = kernel_.buffers[source_.operands[0].buffer].dtype == DType::BF16;
    const auto declare = [&](std::string_view tiles, const std::vector<int64_t>& settings) {
      out_.line("typedef ", tiles, '<', is_bfloat, ", ", join(settings), "> Tiles;");
    };
    if (source_.kind == Primitive::Attention) {
      declare("Attention", {tiling_.columns, tiling_.stages, plan_.slices, plan_.maps[1].sizes[1],
                            plan_.bias_rows, plan_.is_causal});
    } else if (source_.kind == Primitive::AttentionGradient) {
      declare("AttentionGradient",
              {tiling_.stages, plan_.slices, plan_.maps[0].sizes[1], plan_.maps[1].sizes[1], plan_.bias_rows,
               plan_.is_causal, plan_.keeps_keys});
    } else {
      declare("Product", {tiling_.rows, tiling_.columns, tiling_.stages, plan_.steps, plan_.slices,
                          plan_.has_turned_left, plan_.has_turned_right, tiling_.is_persistent});
    }
  }

  int first_feeder() const { return tiling_.is_persistent ? 2 * warps_ : warps_; }

  void each_tile(FunctionRef<void()> emit_tile) {
    if (tiling_.is_persistent) out_.line("#pragma unroll 1");
    const auto tile = tiling_.is_persistent ? out_.block("for (Index row = blockIdx.x; row < ", plan_.blocks,
                                                         "; row += gridDim.x)")
                                            : out_.block();
    if (!tiling_.is_persistent) out_.line("const Index row = blockIdx.x;");
    locate_tile();
    emit_tile();
  }

  void multiply_for_others() {
    out_.line("Handover handover{warp % ", warps_, "};");
    const auto multipliers = out_.block("if (warp >= ", warps_, ')');
    each_tile([&] {
      compute();
      out_.line("handover.wait_until_free();");
      out_.line("spread_tile<", tiling_.rows, ">(tile, sums, handover.warp);");
      out_.line("handover.pass_on(true);");
    });
    out_.line("return;");
  }

  void finish_tile() {
    if (starts_loads_first()) start_loads(plan_.epilogues[0]);
    if (tiling_.is_persistent) {
      out_.line("handover.wait_until_full();");
    } else {
      compute();
      // The tile takes the place of the stages.
      out_.line("meet<", 2 * tiling_.rows, ">();");
      out_.line("spread_tile<", tiling_.rows, ">(tile, sums, warp);");
      out_.line("__syncwarp();");
    }
    for (size_t nest = 0; nest < plan_.epilogues.size(); ++nest) {
      const auto branch = out_.block("if (nest == ", nest, ')');
      if (!starts_loads_first()) start_loads(plan_.epilogues[nest]);
      emit_epilogue(plan_.epilogues[nest]);
    }
    if (tiling_.is_persistent) out_.line("handover.pass_on(false);");
  }

  void locate_tile() {
    out_.line("const Index batch = ", out_.index(plan_.place[0]), ';');
    out_.line("const Index tile_row = ", out_.index(plan_.place[1]), ';');
    if (!provably_non_negative(plan_.row_tiles - 1 - plan_.place[1]))
      out_.line("if (tile_row >= ", plan_.row_tiles, tiling_.is_persistent ? ") continue;" : ") return;");
    out_.line("const int first_row = tile_row * ", tiling_.rows, ';');
    out_.line("Index tile_column = ", out_.index(plan_.place[2]), ';');
    out_.line("int nest = 0;");
    for (size_t nest = 0; nest + 1 < plan_.epilogues.size(); ++nest) {
      const int64_t tiles = plan_.epilogues[nest].column_tiles;
      out_.line("if (nest == ", nest, " && tile_column >= ", tiles, ") tile_column -= ", tiles, ", ++nest;");
    }
  }

  void feed_product() {
    out_.line("if (!is_elected()) return;");
    {
      const auto left = out_.block("if (warp == ", first_feeder(), ')');
      out_.line("prefetch_map(&map0);");
      each_tile([&] { feed_left(); });
    }
    const auto right = out_.block("else");
    each_tile([&] { feed_right(); });
  }

  void feed_left() {
    if (source_.kind == Primitive::PixelConvolution) locate_first_window();
    out_.line("wait_for_previous_kernel();");
    if (source_.kind == Primitive::Matmul)
      return out_.line("Tiles::feed_matrix<true>(ring, &map0, first_row, batch);");
    const Sizes dilation = source_.parameters[2].sizes();
    feed_taps(true, concat("fetch_pixels(to, barrier, &map0, channel, x, y, image, tap_x * ", dilation[1],
                           ", tap_y * ", dilation[0], ");"));
  }

  void feed_right() {
    std::string map = "&map1";
    for (size_t k = 2; k < plan_.maps.size(); ++k) map = concat("nest == ", k - 1, " ? &map", k, " : ", map);
    out_.line("const TensorMap* map = ", map, ';');
    out_.line("prefetch_map(map);");
    const auto is_stable = [&](const TensorMap& each) { return kernel_.buffers[each.buffer].is_stable; };
    if (!std::ranges::all_of(std::span(plan_.maps).subspan(1), is_stable))
      out_.line("wait_for_previous_kernel();");
    out_.line("const int first_column = ",
              plan_.is_skewed ? out_.index(plan_.epilogues[0].first_column)
                              : concat("tile_column * ", tiling_.columns),
              ';');
    if (source_.kind == Primitive::PixelConvolution)
      return feed_taps(false, "fetch_box(to, barrier, map, channel, first_column, tap_x, tap_y);");
    out_.line("Tiles::feed_matrix<false>(ring, map, first_column, ", plan_.is_skewed ? "0" : "batch", ");");
  }

  void locate_first_window() {
    const TensorMap::Windows& windows = *plan_.maps[0].windows;
    const Sizes at = unflatten(Expr::index(kTileRow, plan_.row_tiles) * tiling_.rows,
                               std::span(source_.result_sizes).first(3));
    out_.line("const int image = ", out_.index(at[0]), ';');
    out_.line("const int y = ", out_.index(at[1] * windows.stride[1] + windows.first[1]), ';');
    out_.line("const int x = ", out_.index(at[2] * windows.stride[0] + windows.first[0]), ';');
  }

  void feed_taps(bool is_left, std::string_view fetch) {
    const std::array<int64_t, 4>& weight = plan_.maps[1].sizes;
    const int64_t runs = ceil_div(weight[0], kTileSide);
    out_.line("Tiles::feed<", is_left, ">(ring, [&](u32 step, u32 to, u32 barrier) {");
    out_.line("  const int channel = step % ", runs, " * ", kTileSide, ", tap_x = step / ", runs, " % ",
              weight[2], ", tap_y = step / ", runs * weight[2], ';');
    out_.line("  ", fetch);
    out_.line("});");
  }

  void feed_attention() {
    const Sizes& sizes = source_.result_sizes;
    const Sizes at = unflatten(Expr::index(kBatch, sizes[0] * sizes[1]), std::span(sizes).first(2));
    std::vector<std::string> heads;
    for (const TensorMap& map : plan_.maps) {
      out_.line("prefetch_map(&map", heads.size(), ");");
      heads.push_back(concat("{&map", heads.size(), ", int(",
                             out_.index(floordiv(at[1], sizes[1].constant() / map.sizes[2])), "), int(",
                             out_.index(map.sizes[3] == 1 ? 0 : at[0]), ")}"));
    }
    out_.line("wait_for_previous_kernel();");
    if (source_.kind == Primitive::AttentionGradient) heads.insert(heads.begin(), query_numbers());
    out_.line("Tiles::feed(first_row, ", join(heads), ");");
  }

  std::string query_numbers() {
    const auto start_of = [&](const View& numbers) {
      return concat('b', numbers.buffer, " + ", out_.index(numbers.offset), " + batch * ", numbers.sizes[2]);
    };
    return concat('{', start_of(source_.operands[4]), ", ", start_of(source_.operands[5]), '}');
  }

  void compute() {
    out_.line("float sums[", tiling_.columns / 2, "] = {};");
    if (!is_attention(source_.kind)) return out_.line("Tiles::compute(ring, sums, warp % ", warps_, ");");
    const std::string scale = literal(source_.parameters[0].as<double>(), DType::F32);
    if (source_.kind == Primitive::AttentionGradient)
      return out_.line("Tiles::compute(sums, ", query_numbers(), ", first_row, ", scale, ");");
    out_.line("float log_totals[2];");
    out_.line("Tiles::compute(sums, log_totals, first_row, ", scale, ");");
    if (source_.log_totals == kNone) return;
    const Expr& queries = source_.result_sizes[2];
    out_.line("Tiles::store_log_totals(b", source_.log_totals, " + batch * ", queries,
              " + first_row, log_totals, ", queries, " - first_row);");
  }

  /// The first strip's loads are in flight during the products, if there are registers for both.
  bool starts_loads_first() const {
    constexpr int kOtherRegisters = 28;
    int registers = (tiling_.is_persistent ? 0 : tiling_.columns / 2) + kOtherRegisters;
    for (const EarlyLoad& load : plan_.epilogues[0].early)
      registers += load.turns * 2 * byte_size(kernel_.buffers[load.buffer].dtype);
    return plan_.epilogues.size() == 1 && !is_attention(source_.kind) &&
           registers <= registers_for(plan_.threads / kWarp * tiling_.resident);
  }

  void start_loads(const EpiloguePlan& epilogue) {
    for (const EarlyLoad& load : epilogue.early)
      out_.line(packed_type(load), " ahead", load.registers, '[', load.turns, "] = {};");
    load_strip(epilogue, "0");
  }

  std::string packed_type(const EarlyLoad& load) const {
    return concat("Packed<", type_name(kernel_.buffers[load.buffer].dtype), '>');
  }

  void each_turn(const EpiloguePlan& epilogue, FunctionRef<void()> emit_turn) {
    out_.line("#pragma unroll");
    const auto turn = out_.block("for (int turn = 0; turn < ", kTurnsInStrip, "; ++turn)");
    out_.line("const Index unit = threadIdx.x / 32 * 16 + turn * 4 + threadIdx.x % 32 / 8;");
    std::string active = "true";
    for (const Expr& condition : epilogue.nest.conditions) {
      if (!provably_non_negative(condition)) active += concat(" && ", out_.index(condition), " >= 0");
    }
    out_.line("const bool active = ", active, ';');
    emit_turn();
  }

  void load_strip(const EpiloguePlan& epilogue, std::string_view strip) {
    if (epilogue.early.empty()) return;
    const auto guard = out_.block("if (const Index slot = ", strip, "; slot < ", tiling_.strips(), ')');
    each_turn(epilogue, [&] {
      for (const EarlyLoad& load : epilogue.early)
        out_.line("if (active && turn < ", load.turns, ") ahead", load.registers, "[turn % ", load.turns,
                  "] = *reinterpret_cast<const ", packed_type(load), "*>(b", load.buffer, " + ",
                  out_.index(load.address), ");");
    });
  }

  void emit_epilogue(const EpiloguePlan& epilogue) {
    out_.line("#pragma unroll 1");
    const auto strip = out_.block("for (Index strip = 0; strip < ", tiling_.strips(), "; ++strip)");
    for (const EarlyLoad& load : epilogue.early) {
      out_.line(packed_type(load), " now", load.registers, '[', load.turns, "];");
      out_.line("memcpy(now", load.registers, ", ahead", load.registers, ", sizeof(now", load.registers,
                "));");
    }
    if (tiling_.strips() > 1) load_strip(epilogue, "strip + 1");
    out_.line("const Index slot = strip;");
    each_turn(epilogue, [&] {
      declare_registers(out_, epilogue.nest);
      out_.line("load<true>(held0[0], tile + place_in_tile<", tiling_.rows,
                ">(slot, unit, 8 * fold), 0, 8);");
      for (const EarlyLoad& load : epilogue.early)
        out_.line("memcpy(held", load.registers, ", &now", load.registers, "[turn % ", load.turns,
                  "], sizeof(held", load.registers, "));");
      for (const StagePlan& stage : epilogue.nest.stages) emit_stage(out_, kernel_, epilogue.nest, stage);
    });
  }

  const Kernel& kernel_;
  const TilePlan& plan_;
  const Tiling& tiling_;
  const TileSource& source_;
  int warps_;  // that multiply
  CodeWriter out_;
};

}  // namespace

Source emit_kernel(const std::string& name, const Kernel& kernel, const TilePlan& plan) {
  return TileEmitter(kernel, plan).emit(name);
}

}  // namespace firesteel::cuda
