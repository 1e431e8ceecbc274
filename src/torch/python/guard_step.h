// Each step of a guard takes the value of an earlier step, and either gets a new value from it or tests it.
// Steps 0 and 1 are the frame's locals and globals. python/firesteel/_warm/guard_writer.py writes them.
#pragma once

#include "torch/python/python.h"

namespace firesteel::guard {

inline constexpr int kLocals = 0;
inline constexpr int kGlobals = 1;
inline constexpr int kFirstStep = 2;

enum class Op : uint8_t {
  // These give a value.
  Attribute,
  Item,
  ItemAt,  // its key is the value of step `number`
  KeyAt,
  InstanceDict,
  Type,
  Call,
  Constant,
  // These test one.
  Is,
  TypeIs,
  CodeIs,
  Equals,
  Length,
  Keys,
  Contains,  // or, if `number` is zero, lacks
  HasAttribute,
  SameAs,
  Distinct,  // from all others with this test
  Tensor,
};

/// An object that is known by its description until it has been seen in this process.
struct Identity {
  py::object fits;
  py::object known;

  bool accepts(PyObject* candidate, PyObject* described) {
    if (candidate == known.ptr()) return true;
    if (!fits(py::handle(described)).cast<bool>()) return false;
    known = py::reinterpret_borrow<py::object>(candidate);
    return true;
  }
};

struct TensorFacts {
  static constexpr int64_t kAny = -1;

  at::ScalarType dtype;
  uint64_t keys;
  int device;
  bool requires_grad;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  /// The keys that an op on it would see, but for those that a Python mode adds.
  static uint64_t keys_of(const at::Tensor& tensor) {
    const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
    return ((tensor.key_set() | local.included_) - local.excluded_ - c10::python_ks).raw_repr();
  }

  bool describe(const at::Tensor& tensor) const {
    const auto fits = [](int64_t expected, const c10::SymInt& actual) {
      return expected == kAny || actual.maybe_as_int() == expected;
    };
    return tensor.scalar_type() == dtype && keys_of(tensor) == keys && tensor.device().index() == device &&
           tensor.requires_grad() == requires_grad && std::ranges::equal(sizes, tensor.sym_sizes(), fits) &&
           (strides.empty() || std::ranges::equal(strides, tensor.sym_strides(), fits));
  }
};

struct Step {
  Op op;
  int input;
  int number;
  py::object operand;
  void* facts = nullptr;  // the Identity or TensorFacts that the operand holds

  bool gives_value() const { return op < Op::Is; }
  bool has_second_input() const { return op == Op::ItemAt || op == Op::SameAs; }
};

/// One pass over steps.
class Run {
 public:
  /// Appends the step's value, or nothing for a test. Gives whether it succeeded.
  bool take(const Step& step);
  bool are_distinct();

  std::vector<py::object> values;

 private:
  PyObject* get(const Step& step) const;
  bool holds(const Step& step);

  std::vector<PyObject*> distinct_;
};

}  // namespace firesteel::guard
