// A folder of entries that any number of processes share without locks. It never throws: whatever
// goes wrong makes a miss, and a message.
#pragma once

#include <filesystem>
#include <mutex>

#include "cache/entry.h"

namespace firesteel::cache {

struct Message {
  bool is_warning;
  std::string text;
};

class Store {
 public:
  struct File {
    std::filesystem::path path;
    int64_t bytes;  // on the disk
    double last_used;
  };

  /// `context` is part of every key. With `explains`, each miss leaves a message that says why.
  Store(std::filesystem::path folder, int64_t most_bytes, Record context, bool explains);

  std::optional<std::string> read(Key key);
  /// The files of the entries that differ from `key` at most in their variant, the last used first.
  std::vector<File> variants(Key key);
  /// Does not count as a use.
  std::optional<Entry> read_file(const std::filesystem::path& path);
  static void mark_used(const std::filesystem::path& path);
  void write(Key key, std::string payload);

  /// Every file of ours, the last used first.
  std::vector<File> files() const;
  /// Removes the least recently used, and gives how many.
  int64_t prune(int64_t most_bytes);

  const std::filesystem::path& folder() const { return folder_; }
  std::vector<Message> take_messages();

 private:
  /// Entries are code, so only this user and those whom they chose may have written them.
  bool is_trusted(const std::filesystem::path& path);
  std::filesystem::path path_for(Key& key) const;
  void explain_miss(const Key& key, const std::filesystem::path& path);
  void count_written(int64_t bytes);
  void say(bool is_warning, std::string text);

  std::filesystem::path folder_;
  int64_t most_bytes_;
  Record context_;
  bool explains_;
  std::mutex mutex_;
  std::vector<Message> messages_;
};

}  // namespace firesteel::cache
