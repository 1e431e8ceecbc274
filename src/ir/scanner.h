#pragma once

#include <algorithm>
#include <cctype>
#include <charconv>
#include <string>
#include <string_view>

#include "ir/text.h"
#include "support/errors.h"

namespace firesteel {

/// Reads the tokens of IR text. White space and `#` comments may stand between any two.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text), rest_(text) {
    ensure(text.size() <= kMaxTextBytes, "IR text is longer than ", kMaxTextBytes, " bytes");
    accept("\xEF\xBB\xBF");  // the byte order mark that some editors write
  }

  template <class... Parts>
  [[noreturn]] void error(const Parts&... what) const {
    const std::string_view read = text_.substr(0, text_.size() - rest_.size());
    fail("line ", std::ranges::count(read, '\n') + 1, ", column ", read.size() - read.rfind('\n'), ": ",
         what...);
  }

  char peek() {
    while (!rest_.empty() && (rest_[0] == '#' || std::isspace(static_cast<unsigned char>(rest_[0])) != 0)) {
      rest_.remove_prefix(rest_[0] == '#' ? std::min(rest_.find('\n'), rest_.size()) : 1);
    }
    return rest_.empty() ? '\0' : rest_[0];
  }
  bool at_end() { return peek() == '\0' && rest_.empty(); }

  bool accept(std::string_view punctuation) {
    peek();
    return rest_.starts_with(punctuation) && !take(punctuation.size()).empty();
  }
  void expect(std::string_view punctuation) {
    if (!accept(punctuation)) error("expected '", punctuation, "'");
  }

  /// A name or an unsigned number. The dots and the double colon of an op's name are part of it.
  std::string_view peek_word() {
    peek();
    size_t length = 0;
    while (length < rest_.size()) {
      const bool scope = rest_.substr(length).starts_with("::");
      const char next = rest_[length];
      if (!scope && next != '_' && next != '.' && std::isalnum(static_cast<unsigned char>(next)) == 0) break;
      length += scope ? 2 : 1;
    }
    return rest_.substr(0, length);
  }
  std::string_view word() {
    if (peek_word().empty()) error("expected a name");
    return take(peek_word().size());
  }
  bool accept_word(std::string_view wanted) { return peek_word() == wanted && !word().empty(); }

  template <class Number>
  Number number() {
    peek();
    Number value{};
    const auto [end, status] = std::from_chars(rest_.begin(), rest_.end(), value);
    if (status != std::errc()) error("expected a number that fits its type");
    take(end - rest_.begin());
    return value;
  }

  bool at_real() {
    peek();
    const std::string_view unsigned_part = rest_.substr(rest_.starts_with('-') ? 1 : 0);
    if (unsigned_part.starts_with("inf") || unsigned_part.starts_with("nan")) return true;
    const size_t digits = unsigned_part.find_first_not_of("0123456789");
    return digits != 0 && digits != std::string_view::npos &&
           (unsigned_part[digits] == '.' || unsigned_part[digits] == 'e');
  }

  std::string quoted() {
    expect("\"");
    std::string content;
    while (!rest_.starts_with('"')) {
      if (rest_.starts_with('\\')) take(1);
      if (rest_.empty()) error("a string is not closed");
      content += take(1);
    }
    take(1);
    return content;
  }

 private:
  std::string_view take(size_t length) {
    return std::exchange(rest_, rest_.substr(length)).substr(0, length);
  }

  std::string_view text_;
  std::string_view rest_;
};

}  // namespace firesteel
