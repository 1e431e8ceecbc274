// Checks that a frame is one for which a saved result of Dynamo holds.
//
// Each step takes the value of an earlier step, and either gets a new value from it or tests it.
// Steps 0 and 1 are the frame's locals and globals. python/firesteel/_warm/guard_writer.py writes them.
#include <torch/csrc/autograd/python_variable.h>

#include "torch/python/python.h"

namespace firesteel {
namespace {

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

/// No two states of any dicts have the same version. Zero is none, as in the Pythons that keep none.
uint64_t version_of([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  if (dict != nullptr && PyDict_Check(dict)) return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#pragma GCC diagnostic pop
#endif
  return 0;
}

PyObject* attributes_of(PyObject* object) {
  PyObject** dict = _PyObject_GetDictPtr(object);
  return dict ? *dict : nullptr;
}

/// Whether the class lets an instance's own dict decide this attribute.
bool leaves_to_instance(PyTypeObject* type, PyObject* name) {
  const py::str getter("__getattribute__");
  const PyObject* member = _PyType_Lookup(type, name);
  return (member == nullptr || Py_TYPE(member)->tp_descr_set == nullptr) &&
         _PyType_Lookup(type, getter.ptr()) == _PyType_Lookup(&PyBaseObject_Type, getter.ptr());
}

/// What a step found in a dict last time. The dict holds it for as long as it has that version.
struct Memo {
  uint64_t version = 0;
  PyObject* value = nullptr;
  unsigned class_version = 0;
};

struct GuardStep {
  Op op;
  int input;
  int number;
  py::object operand;
  void* facts = nullptr;  // the Identity or TensorFacts that the operand holds
  Memo memo;
};

PyObject* key_at(PyObject* dict, int place) {
  PyObject* key = nullptr;
  for (Py_ssize_t cursor = 0; PyDict_Next(dict, &cursor, &key, nullptr) != 0;) {
    if (place-- == 0) return Py_NewRef(key);
  }
  return nullptr;
}

/// The two zeros differ, and a NaN equals itself.
bool are_equal(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_CheckExact(a))
    return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(a)) == std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(b));
  return PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

bool has_keys(PyObject* dict, PyObject* keys) {
  if (!PyDict_Check(dict) || PyDict_GET_SIZE(dict) != PyTuple_GET_SIZE(keys)) return false;
  PyObject* key = nullptr;
  for (Py_ssize_t cursor = 0, place = 0; PyDict_Next(dict, &cursor, &key, nullptr) != 0; ++place) {
    if (!are_equal(key, PyTuple_GET_ITEM(keys, place))) return false;
  }
  return true;
}

PyObject* attribute_of(PyObject* object, PyObject* name, Memo& memo) {
  PyTypeObject* type = Py_TYPE(object);
  if (memo.version != 0 && type->tp_version_tag == memo.class_version &&
      version_of(attributes_of(object)) == memo.version)
    return Py_NewRef(memo.value);
  PyObject* value = PyObject_GetAttr(object, name);
  type = Py_TYPE(object);
  PyObject* dict = value != nullptr && PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) && !PyType_Check(object)
                       ? attributes_of(object)
                       : nullptr;
  if (version_of(dict) != 0 && PyDict_GetItem(dict, name) == value && leaves_to_instance(type, name) &&
      type->tp_version_tag != 0)
    memo = {version_of(dict), value, type->tp_version_tag};
  return value;
}

/// Gives null if the dict lacks the key.
PyObject* entry_of(PyObject* dict, PyObject* key, Memo& memo) {
  const uint64_t version = version_of(dict);
  if (version == 0 || version != memo.version)
    memo = {PyUnicode_CheckExact(key) ? version : 0, PyDict_GetItemWithError(dict, key)};
  return memo.value;
}

PyObject* item_of(PyObject* container, PyObject* key, Memo& memo) {
  return PyDict_Check(container) ? Py_XNewRef(entry_of(container, key, memo))
                                 : PyObject_GetItem(container, key);
}

class FrameGuard {
 public:
  FrameGuard(const py::list& steps, py::dict globals) : globals_(std::move(globals)) {
    steps_.reserve(steps.size());
    for (const py::handle given : steps) {
      const auto [op, input, number, operand] = given.cast<std::tuple<int, int, int, py::object>>();
      GuardStep& step = steps_.emplace_back(GuardStep{static_cast<Op>(op), input, number, operand});
      if (step.op >= Op::Is && step.op <= Op::CodeIs) step.facts = operand.cast<Identity*>();
      if (step.op == Op::Tensor) step.facts = operand.cast<TensorFacts*>();
      if (PyUnicode_CheckExact(operand.ptr())) PyUnicode_InternInPlace(&step.operand.ptr());
    }
  }

  /// The first step that fails, or zero.
  size_t first_failure(const py::object& locals) {
    std::vector<py::object> values;
    values.reserve(steps_.size() + 2);
    values.push_back(locals);
    values.push_back(globals_);
    std::vector<PyObject*> distinct;
    for (GuardStep& step : steps_) {
      PyObject* input = values[step.input].ptr();
      const bool gives_value = step.op < Op::Is;
      const py::object& value = values.emplace_back(
          py::reinterpret_steal<py::object>(gives_value ? get(step, input, values) : nullptr));
      if (gives_value ? value.ptr() != nullptr : holds(step, input, values, distinct)) continue;
      if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0)
        throw py::error_already_set();
      PyErr_Clear();
      return values.size() - 1;
    }
    std::ranges::sort(distinct);
    return std::ranges::adjacent_find(distinct) == distinct.end() ? 0 : values.size();
  }

 private:
  static PyObject* get(GuardStep& step, PyObject* input, const std::vector<py::object>& values) {
    PyObject* operand = step.operand.ptr();
    switch (step.op) {
      case Op::Attribute: return attribute_of(input, operand, step.memo);
      case Op::Item: return item_of(input, operand, step.memo);
      case Op::ItemAt: return item_of(input, values[step.number].ptr(), step.memo = {});
      case Op::KeyAt: return key_at(input, step.number);
      case Op::InstanceDict: return PyObject_GenericGetDict(input, nullptr);
      case Op::Type: return Py_NewRef(Py_TYPE(input));
      case Op::Call: return PyObject_CallOneArg(operand, input);
      default: return Py_NewRef(operand);
    }
  }

  static bool holds(GuardStep& step, PyObject* input, const std::vector<py::object>& values,
                    std::vector<PyObject*>& distinct) {
    PyObject* operand = step.operand.ptr();
    auto* identity = static_cast<Identity*>(step.facts);
    auto* type = reinterpret_cast<PyObject*>(Py_TYPE(input));
    switch (step.op) {
      case Op::Is: return identity->accepts(input, input);
      case Op::TypeIs: return identity->accepts(type, type);
      case Op::CodeIs: return PyFunction_Check(input) && identity->accepts(PyFunction_GET_CODE(input), input);
      case Op::Equals: return are_equal(input, operand);
      case Op::Length:
        return (PyDict_Check(input) ? PyDict_GET_SIZE(input) : PyObject_Length(input)) == step.number;
      case Op::Keys: return has_keys(input, operand);
      case Op::Contains:
        return (PyDict_Check(input) ? static_cast<int>(entry_of(input, operand, step.memo) != nullptr)
                                    : PySequence_Contains(input, operand)) == step.number;
      case Op::HasAttribute: return PyObject_HasAttr(input, operand) == step.number;
      case Op::SameAs: return input == values[step.number].ptr();
      case Op::Distinct: distinct.push_back(input); return true;
      // A test of its type comes first.
      default: return static_cast<TensorFacts*>(step.facts)->describe(THPVariable_Unpack(input));
    }
  }

  std::vector<GuardStep> steps_;
  py::dict globals_;
};

}  // namespace

void bind_frame_guard(py::module_& module) {
  py::class_<Identity>(module, "Identity").def(py::init<py::object>());
  py::class_<TensorFacts>(module, "TensorFacts")
      .def(py::init<at::ScalarType, uint64_t, int, bool, std::vector<int64_t>, std::vector<int64_t>>())
      .def_static("keys_of", &TensorFacts::keys_of);
  py::class_<FrameGuard>(module, "FrameGuard")
      .def(py::init<const py::list&, py::dict>())
      .def("first_failure", &FrameGuard::first_failure)
      .def("__call__",
           [](FrameGuard& self, const py::object& locals) { return self.first_failure(locals) == 0; });
}

}  // namespace firesteel
