// One file of the cache: a checksum, a readable record of what went into its key, and a payload.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace firesteel::cache {

using Record = std::vector<std::pair<std::string, std::string>>;

struct Key {
  std::string kind;     // in lower-case letters
  std::string subject;  // what was compiled
  Record context;       // all else that the result depends on
  std::string variant;  // tells apart entries that agree in all the above

  /// `<subject>-<context>-<variant>.<kind>`, with a digest for each of the first three.
  std::string file_name() const;
};

struct Entry {
  Record record;
  std::string payload;
};

/// Whether `file_name` could have made it.
bool is_entry_name(std::string_view name);

/// The checksum covers the name too, so an entry cannot pass for another.
std::string encode(std::string_view name, const Entry& entry);
/// Gives nothing for bytes that `encode` did not give for this name.
std::optional<Entry> decode(std::string_view name, std::string_view bytes);

}  // namespace firesteel::cache
