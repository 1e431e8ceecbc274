// Most steps of a guard only read dicts and classes, which have versions. While those stay as they were
// in a pass that succeeded, so do the steps' results, and comparing the versions is all that is needed.
//
// It holds no reference to what it has seen, so that a dropped model is freed. Each address is valid
// once the comparisons before it have held, and until Python code runs.
#pragma once

#include "torch/python/guard_step.h"

namespace firesteel::guard {

/// What has been seen to differ between passes that succeeded, for each value.
struct Changes {
  bool in_contents = false;
  bool in_identity = false;
};

class Shortcut {
 public:
  /// `passed` has the values of a pass that has just succeeded.
  Shortcut(std::span<const Step> steps, const Run& passed, std::span<const Changes> changes);

  struct Outcome {
    enum class Kind : uint8_t { Holds, Fails, ContentsDiffer, IdentityDiffers };
    Kind kind;
    int place = 0;  // of the value that differs
  };
  Outcome take(const py::object& locals, const py::object& globals) const;

 private:
  class Builder;

  struct Word {
    const void* address;
    uint64_t expected;
  };
  /// A step that must still be taken. Later rounds may rely on its giving the same object.
  struct Kept {
    Step step;
    int place;
    const PyObject* expected = nullptr;
  };
  struct Round {
    std::vector<Word> words;
    std::vector<int> owners;       // the value that each word belongs to
    std::vector<PyObject*> known;  // what kept steps need of the values that the words vouch for
    std::vector<Kept> kept;
  };

  std::vector<Round> rounds_;
  size_t value_count_ = kFirstStep;
};

}  // namespace firesteel::guard
