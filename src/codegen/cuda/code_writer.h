#pragma once

#include <set>

#include "codegen/cuda/expressions.h"
#include "support/text.h"

namespace firesteel::cuda {

/// Indented lines of code. It notes what the indices in them need.
class CodeWriter {
 public:
  /// Closes its brace when it ends.
  class Block {
   public:
    explicit Block(CodeWriter& writer) : writer_(writer) { ++writer_.depth_; }
    Block(const Block&) = delete;
    Block& operator=(const Block&) = delete;
    ~Block() {
      --writer_.depth_;
      writer_.text_.append(2 * writer_.depth_, ' ').append("}\n");
    }

   private:
    CodeWriter& writer_;
  };

  template <class... Parts>
  void line(const Parts&... parts) {
    text_.append(2 * depth_, ' ').append(concat(parts..., '\n'));
  }

  template <class... Parts>
  [[nodiscard]] Block block(const Parts&... head) {
    line(head..., sizeof...(head) == 0 ? "{" : " {");
    return Block(*this);
  }

  /// Runs only where all the conditions hold.
  [[nodiscard]] Block block_if(const std::vector<std::string>& conditions) {
    std::string all;
    for (const std::string& condition : conditions) all += (all.empty() ? "" : " && ") + condition;
    return all.empty() ? block() : block("if (", all, ')');
  }

  std::string index(const Expr& expr) {
    is_narrow_ = is_narrow_ && fits_32_bits(expr);
    expr.any_atom([&](const Atom& atom) {
      if (atom.kind == AtomKind::Size) sizes_.insert(atom.id);
      return false;
    });
    return index_text(expr);
  }

  const std::string& text() const { return text_; }
  bool is_narrow() const { return is_narrow_; }
  const std::set<int>& sizes() const { return sizes_; }

 private:
  std::string text_;
  size_t depth_ = 1;
  bool is_narrow_ = true;
  std::set<int> sizes_;
};

}  // namespace firesteel::cuda
