#include "torch/python/guard_shortcut.h"

#include <torch/csrc/Dtype.h>

#include <cstring>
#include <unordered_set>

namespace firesteel::guard {
namespace {

/// No two states of any dicts have the same version. Later Pythons keep none.
const void* version_of([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  if (dict != nullptr && PyDict_Check(dict)) return &reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#pragma GCC diagnostic pop
#endif
  return nullptr;
}

uint64_t word_at(const void* address) {
  uint64_t word = 0;
  std::memcpy(&word, address, sizeof word);
  return word;
}

bool is_of_a_class(PyObject* object) {
  return PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_HEAPTYPE) != 0 && !PyType_Check(object);
}

/// Where it keeps its own dict, if that has a version.
PyObject** attributes_of(PyObject* object) {
  PyObject** dict = is_of_a_class(object) ? _PyObject_GetDictPtr(object) : nullptr;
  return dict != nullptr && version_of(*dict) != nullptr ? dict : nullptr;
}

/// Whether the class lets an instance's own dict decide this attribute.
bool leaves_to_instance(PyTypeObject* type, PyObject* name) {
  static PyObject* const getter = PyUnicode_InternFromString("__getattribute__");
  const PyObject* member = _PyType_Lookup(type, name);
  return (member == nullptr || Py_TYPE(member)->tp_descr_set == nullptr) &&
         _PyType_Lookup(type, getter) == _PyType_Lookup(&PyBaseObject_Type, getter) &&
         type->tp_version_tag != 0;
}

bool is_immutable(PyObject* value) {
  if (PyTuple_CheckExact(value))
    return std::ranges::all_of(std::span(PySequence_Fast_ITEMS(value), PyTuple_GET_SIZE(value)),
                               is_immutable);
  return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
         PyUnicode_CheckExact(value) || THPDtype_Check(value);
}

}  // namespace

class Shortcut::Builder {
 public:
  Builder(Shortcut& shortcut, const Run& passed, std::span<const Changes> changes)
      : rounds_(shortcut.rounds_), again_(passed), changes_(changes), states_(kFirstStep) {
    states_[kGlobals].is_fixed = true;
  }

  void add(const Step& step) {
    const int place = static_cast<int>(states_.size());
    size_t round = states_[step.input].round;
    if (step.has_second_input()) round = std::max(round, states_[step.number].round);
    rounds_.resize(std::max(rounds_.size(), round + 1));
    watched_.resize(rounds_.size());
    if (states_[step.input].is_fixed && settle(step, place)) {
      states_.push_back({.round = round, .is_fixed = true, .is_known = true});
      return;
    }
    states_[step.input].is_needed = true;
    if (step.has_second_input()) states_[step.number].is_needed = true;
    // Another object at the same address would have another version.
    PyObject* value = value_at(place);
    const bool is_fixed = value != nullptr && step.op != Op::Call && !changes_[place].in_identity &&
                          (version_of(value) != nullptr || attributes_of(value) != nullptr);
    rounds_[round].kept.push_back({step, place, is_fixed ? value : nullptr});
    states_.push_back({.round = round + (is_fixed ? 1 : 0), .is_fixed = is_fixed});
  }

  /// Numbers the values as a pass will append them, and gives their count.
  size_t finish() {
    std::vector<int> numbers(states_.size());
    numbers[kGlobals] = kGlobals;
    int next = kFirstStep;
    for (size_t round = 0; round < rounds_.size(); ++round) {
      for (int place = kFirstStep; place < std::ssize(states_); ++place) {
        const State& state = states_[place];
        if (!state.is_known || !state.is_needed || state.round != round) continue;
        rounds_[round].known.push_back(value_at(place));
        numbers[place] = next++;
      }
      for (Kept& kept : rounds_[round].kept) {
        kept.step.input = numbers[kept.step.input];
        if (kept.step.has_second_input()) kept.step.number = numbers[kept.step.number];
        numbers[kept.place] = next++;
      }
    }
    return next;
  }

 private:
  struct State {
    size_t round = 0;        // in which steps can use it
    bool is_fixed = false;   // it is the same object in each pass
    bool is_known = false;   // and no step has to get it
    bool is_needed = false;  // by a kept step
  };

  PyObject* value_at(int place) const { return again_.values[place].ptr(); }

  /// Gives whether the words that it adds decide the step.
  bool settle(const Step& step, int place) {
    const std::optional<std::vector<const void*>> words = deciding_words(step, value_at(place));
    if (!words || (!words->empty() && changes_[step.input].in_contents)) return false;
    // Python code has run since the step was taken, and may have changed its result.
    if (!again_.take(step) || again_.values.back().ptr() != value_at(place)) return false;
    const size_t round = states_[step.input].round;
    for (const void* address : *words) {
      if (!watched_[round].insert(address).second) continue;
      rounds_[round].words.push_back({address, word_at(address)});
      rounds_[round].owners.push_back(step.input);
    }
    return true;
  }

  /// In the order in which it is safe to read them. A class's version is followed by padding.
  std::optional<std::vector<const void*>> deciding_words(const Step& step, PyObject* result) const {
    using Words = std::vector<const void*>;
    PyObject* input = value_at(step.input);
    PyObject* operand = step.operand.ptr();
    PyTypeObject* type = Py_TYPE(input);
    PyObject** attributes = attributes_of(input);
    const auto* type_slot = static_cast<const void*>(&input->ob_type);
    const auto* dict_slot = static_cast<const void*>(attributes);
    const auto only_if = [](bool applies, Words words) {
      return applies ? std::optional(std::move(words)) : std::nullopt;
    };
    // What a kept step gave may be a new object at an old address.
    const bool is_known = states_[step.input].is_known;
    switch (step.op) {
      case Op::Constant: return Words();
      case Op::Is: return only_if(is_known, {});
      case Op::Equals: return only_if(is_known && is_immutable(input), {});
      case Op::Type:
      case Op::TypeIs:
        if (is_known && PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE) && !PyModule_Check(input))
          return Words();
        return Words{type_slot};
      case Op::InstanceDict:
        if (attributes == nullptr || *attributes != result) return std::nullopt;
        return Words{type_slot, dict_slot};
      case Op::Attribute:
        if (attributes == nullptr || PyDict_GetItem(*attributes, operand) != result ||
            !leaves_to_instance(type, operand))
          return std::nullopt;
        return Words{type_slot, &type->tp_version_tag, dict_slot, version_of(*attributes)};
      case Op::Item:
      case Op::Contains:
      case Op::Length:
      case Op::Keys:
        if (version_of(input) == nullptr || !is_immutable(operand)) return std::nullopt;
        return is_known ? Words{version_of(input)} : Words{type_slot, version_of(input)};
      default: return std::nullopt;
    }
  }

  std::vector<Round>& rounds_;
  Run again_;
  std::span<const Changes> changes_;
  std::vector<State> states_;
  std::vector<std::unordered_set<const void*>> watched_;  // in each round
};

Shortcut::Shortcut(std::span<const Step> steps, const Run& passed, std::span<const Changes> changes) {
  Builder builder(*this, passed, changes);
  for (const Step& step : steps) builder.add(step);
  value_count_ = builder.finish();
}

Shortcut::Outcome Shortcut::take(const py::object& locals, const py::object& globals) const {
  using enum Outcome::Kind;
  Run run;
  run.values.reserve(value_count_);
  run.values.insert(run.values.end(), {locals, globals});
  for (const Round& round : rounds_) {
    const auto differs = std::ranges::find_if(
        round.words, [](const Word& word) { return word_at(word.address) != word.expected; });
    if (differs != round.words.end()) return {ContentsDiffer, round.owners[differs - round.words.begin()]};
    for (PyObject* value : round.known) run.values.push_back(py::reinterpret_borrow<py::object>(value));
    for (const Kept& kept : round.kept) {
      if (!run.take(kept.step)) return {Fails};
      if (kept.expected != nullptr && run.values.back().ptr() != kept.expected)
        return {IdentityDiffers, kept.place};
    }
  }
  return {run.are_distinct() ? Holds : Fails};
}

}  // namespace firesteel::guard
