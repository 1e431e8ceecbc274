#include "cache/entry.h"

#include <llvm/ADT/StringExtras.h>

#include "support/digest.h"
#include "support/text.h"

namespace firesteel::cache {
namespace {

constexpr size_t kDigits = 32;

/// A value's further lines are indented, so the first empty line ends the record.
std::string text_of(const Record& record) {
  std::string text;
  for (const auto& [name, value] : record) {
    text += concat(name, ": ");
    for (const char letter : value) text += letter == '\n' ? "\n " : std::string_view(&letter, 1);
    text += '\n';
  }
  return text;
}

std::string first_line(std::string_view name, std::string_view rest) {
  return concat("firesteel cache entry ", digest(concat(name, digest(rest))));
}

}  // namespace

std::string Key::file_name() const {
  return concat(digest(subject), '-', digest(text_of(context)), '-', digest(variant), '.', kind);
}

bool is_entry_name(std::string_view name) {
  llvm::StringRef rest = name;
  for (const llvm::StringRef separator : {"-", "-", "."}) {
    if (rest.size() <= kDigits || !llvm::all_of(rest.take_front(kDigits), llvm::isHexDigit)) return false;
    rest = rest.drop_front(kDigits);
    if (!rest.consume_front(separator)) return false;
  }
  return !rest.empty() && llvm::all_of(rest, llvm::isLower);
}

std::string encode(std::string_view name, const Entry& entry) {
  const std::string rest = concat(text_of(entry.record), '\n', entry.payload);
  return concat(first_line(name, rest), '\n', rest);
}

std::optional<Entry> decode(std::string_view name, std::string_view bytes) {
  auto [line, rest] = llvm::StringRef(bytes).split('\n');
  if (line != first_line(name, rest)) return std::nullopt;
  Entry entry;
  for (std::tie(line, rest) = rest.split('\n'); !line.empty(); std::tie(line, rest) = rest.split('\n')) {
    if (line.consume_front(" ") && !entry.record.empty()) {
      entry.record.back().second += '\n' + line.str();
    } else {
      entry.record.emplace_back(line.split(": "));
    }
  }
  entry.payload = rest;
  return entry;
}

}  // namespace firesteel::cache
