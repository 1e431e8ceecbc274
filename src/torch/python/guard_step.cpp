#include "torch/python/guard_step.h"

#include <torch/csrc/autograd/python_variable.h>

namespace firesteel::guard {
namespace {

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

PyObject* item_of(PyObject* container, PyObject* key) {
  return PyDict_Check(container) ? Py_XNewRef(PyDict_GetItemWithError(container, key))
                                 : PyObject_GetItem(container, key);
}

}  // namespace

bool Run::take(const Step& step) {
  const py::object& value =
      values.emplace_back(py::reinterpret_steal<py::object>(step.gives_value() ? get(step) : nullptr));
  if (step.gives_value() ? value.ptr() != nullptr : holds(step)) return true;
  if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0)
    throw py::error_already_set();
  PyErr_Clear();
  return false;
}

bool Run::are_distinct() {
  std::ranges::sort(distinct_);
  return std::ranges::adjacent_find(distinct_) == distinct_.end();
}

PyObject* Run::get(const Step& step) const {
  PyObject* input = values[step.input].ptr();
  PyObject* operand = step.operand.ptr();
  switch (step.op) {
    case Op::Attribute: return PyObject_GetAttr(input, operand);
    case Op::Item: return item_of(input, operand);
    case Op::ItemAt: return item_of(input, values[step.number].ptr());
    case Op::KeyAt: return key_at(input, step.number);
    case Op::InstanceDict: return PyObject_GenericGetDict(input, nullptr);
    case Op::Type: return Py_NewRef(Py_TYPE(input));
    case Op::Call: return PyObject_CallOneArg(operand, input);
    default: return Py_NewRef(operand);
  }
}

bool Run::holds(const Step& step) {
  PyObject* input = values[step.input].ptr();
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
      return (PyDict_Check(input) ? PyDict_Contains(input, operand) : PySequence_Contains(input, operand)) ==
             step.number;
    case Op::HasAttribute: return PyObject_HasAttr(input, operand) == step.number;
    case Op::SameAs: return input == values[step.number].ptr();
    case Op::Distinct: distinct_.push_back(input); return true;
    // A test of its type comes first.
    default: return static_cast<TensorFacts*>(step.facts)->describe(THPVariable_Unpack(input));
  }
}

}  // namespace firesteel::guard
