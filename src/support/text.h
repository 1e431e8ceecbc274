#pragma once

#include <sstream>
#include <string>
#include <string_view>

namespace firesteel {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return std::move(out).str();
}

/// Writes `items` with commas between them, each through `write(item)`.
template <class Items, class Write>
void write_list(std::ostream& out, const Items& items, Write write) {
  std::string_view separator;
  for (const auto& item : items) {
    out << separator;
    write(item);
    separator = ", ";
  }
}

template <class Items>
std::string join(const Items& items) {
  std::ostringstream out;
  write_list(out, items, [&](const auto& item) { out << item; });
  return std::move(out).str();
}

}  // namespace firesteel
