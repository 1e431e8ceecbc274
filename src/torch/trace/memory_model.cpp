#include "torch/trace/memory_model.h"

#include "ir/ops/op_table.h"

namespace firesteel {

bool cover_same_memory(const Layout& a, const Layout& b, Assumptions& assume) {
  return a.offset == b.offset && a.numel() == b.numel() && is_dense(a, assume) && is_dense(b, assume);
}

Node* MemoryModel::append(Node node, std::vector<TensorType> types) {
  // Strides are ordered by their traced values, which a made-up value below two would confuse.
  for (const TensorType& type : types) {
    for (const Expr& size : type.sizes)
      require(!size.is_late() || size.hint() >= std::min<int64_t>(2, size.range().high), "the size ", size,
              " depends on data in a way that is not traced");
  }
  node.origin = origin;
  return graph_->append(std::move(node), std::move(types));
}

Value* MemoryModel::emit(std::string op, Attributes args, const std::string& device) {
  Node node{.op = std::move(op), .args = std::move(args)};
  std::vector<TensorType> types = infer_types(node, device, graph_->default_float, *assume_);
  return append(std::move(node), std::move(types))->result();
}

at::Tensor MemoryModel::new_tensor(Value* value, const Expr& offset) const {
  const Layout layout{value->type.sizes, value->type.strides, offset};
  return at::detail::make_tensor<TraceTensor>(std::make_shared<TraceStorage>(TraceStorage{value, layout}),
                                              layout, value, assume_);
}

at::Tensor MemoryModel::new_view(const TraceTensor& base, Layout layout, Value* value) const {
  at::Tensor view = at::detail::make_tensor<TraceTensor>(base.memory, std::move(layout), value, assume_);
  TraceTensor::of(view)->inherit_keys(base);
  return view;
}

at::Tensor MemoryModel::strided_view(const TraceTensor& base, Layout layout) {
  Value* value = elements_at(base.memory->contents, base.memory->layout, layout);
  return new_view(base, std::move(layout), value);
}

Value* MemoryModel::elements_at(Value* base, const Layout& base_layout, const Layout& layout) {
  if (layout == base_layout) return base;
  return emit("aten::as_strided", {base, layout.sizes, layout.strides, layout.offset - base_layout.offset},
              base->type.device);
}

Value* MemoryModel::read(TraceTensor& tensor) {
  const TraceStorage& storage = *tensor.memory;
  if (std::exchange(tensor.version, storage.version) != storage.version)
    tensor.value = elements_at(storage.contents, storage.layout, tensor.layout);
  return tensor.value;
}

void MemoryModel::write(TraceTensor& tensor, Value* value) {
  TraceStorage& storage = *tensor.memory;
  const Layout& layout = tensor.layout;
  if (layout.numel() == 0) return;
  require(!storage.is_aliased, "it writes to memory that is also viewed as another dtype");
  require(is_nested(layout, *assume_) && is_nested(storage.layout, *assume_),
          "it writes to a tensor whose elements share memory");
  const TensorType& old = storage.contents->type;
  if (value->type.sizes != layout.sizes || value->type.strides != layout.strides ||
      value->type.dtype != old.dtype) {
    value = emit("aten::copy", {read(tensor), value, false}, old.device);
  }
  if (layout == storage.layout || cover_same_memory(layout, storage.layout, *assume_)) {
    storage.contents = elements_at(value, layout, storage.layout);
  } else {
    storage.contents =
        emit("aten::as_strided_scatter",
             {storage.contents, value, layout.sizes, layout.strides, layout.offset - storage.layout.offset},
             old.device);
  }
  tensor.value = value;
  tensor.version = ++storage.version;
}

}  // namespace firesteel
