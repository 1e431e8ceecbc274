#include "cache/store.h"

#include <fcntl.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Support/raw_ostream.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "build_identity.h"
#include "support/numbers.h"
#include "support/text.h"

namespace firesteel::cache {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kBlock = 4096;
/// It has a byte for each block that entries take, so that a write need not add up the folder.
constexpr std::string_view kLedger = "firesteel-blocks";
constexpr std::string_view kUnfinished = ".unfinished-";

std::vector<fs::path> children_of(const fs::path& folder) {
  std::vector<fs::path> children;
  std::error_code error;
  for (fs::directory_iterator next(folder, error); !error && next != fs::end(next); next.increment(error))
    children.push_back(next->path());
  return children;
}

bool is_shard(const fs::path& path) {
  std::error_code error;
  const std::string name = path.filename();
  return name.size() == 2 && llvm::all_of(name, llvm::isHexDigit) && !fs::is_symlink(path, error);
}

void add_files(const fs::path& shard, std::string_view prefix, std::vector<Store::File>& files) {
  for (fs::path& path : children_of(shard)) {
    const std::string name = path.filename();
    struct stat status{};
    if (!name.starts_with(prefix) || !is_entry_name(name.substr(0, name.find(kUnfinished))) ||
        lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode))
      continue;
    files.push_back(
        {std::move(path), round_up(status.st_size, kBlock),
         static_cast<double>(status.st_mtim.tv_sec) + static_cast<double>(status.st_mtim.tv_nsec) * 1e-9});
  }
}

void sort_by_use(std::vector<Store::File>& files) {
  std::ranges::sort(files, std::greater(), &Store::File::last_used);
}

std::error_code write_atomically(const fs::path& path, std::string_view bytes) {
  int descriptor = 0;
  llvm::SmallString<256> unfinished;
  // The folder's own name may hold the placeholder, so the random part is made apart.
  llvm::sys::fs::createUniquePath("%%%%%%%%%%%%", unfinished, false);
  const std::string temporary = concat(path.string(), kUnfinished, unfinished.c_str());
  std::error_code error = llvm::sys::fs::openFileForWrite(temporary, descriptor, llvm::sys::fs::CD_CreateNew,
                                                          llvm::sys::fs::OF_None, 0664);
  if (error) return error;
  llvm::raw_fd_ostream out(descriptor, true);
  out << bytes;
  out.close();
  error = out.error();
  out.clear_error();
  if (!error) fs::rename(temporary, path, error);
  if (error) unlink(temporary.c_str());
  return error;
}

}  // namespace

Store::Store(fs::path folder, int64_t most_bytes, Record context, bool explains)
    : folder_(std::move(folder)), most_bytes_(most_bytes), context_(std::move(context)), explains_(explains) {
  context_.emplace_back("firesteel build", kBuildIdentity);
}

bool Store::is_trusted(const fs::path& path) {
  for (const fs::path& each : {folder_, path.parent_path(), path}) {
    struct stat status{};
    if (stat(each.c_str(), &status) != 0) break;
    const bool is_open = (status.st_mode & S_IWOTH) != 0;
    if (!is_open && (each != folder_ || status.st_uid == geteuid() || status.st_uid == 0)) continue;
    say(true, concat("it holds code, and ", is_open ? "any user may write to " : "another user owns ", each));
    return false;
  }
  return true;
}

fs::path Store::path_for(Key& key) const {
  key.context.insert(key.context.end(), context_.begin(), context_.end());
  const std::string name = key.file_name();
  return folder_ / name.substr(0, 2) / name;
}

std::optional<Entry> Store::read_file(const fs::path& path) {
  if (!is_trusted(path)) return std::nullopt;
  // Read, and not mapped, since another process may truncate it.
  const auto bytes = llvm::MemoryBuffer::getFile(path.string(), false, false, true);
  if (!bytes) return std::nullopt;
  std::optional<Entry> entry = decode(path.filename().string(), (*bytes)->getBuffer());
  if (!entry) say(false, concat(path, " is damaged"));
  return entry;
}

void Store::mark_used(const fs::path& path) { utimensat(AT_FDCWD, path.c_str(), nullptr, 0); }

std::optional<std::string> Store::read(Key key) {
  const fs::path path = path_for(key);
  std::optional<Entry> entry = read_file(path);
  if (!entry) {
    explain_miss(key, path);
    return std::nullopt;
  }
  mark_used(path);
  return std::move(entry->payload);
}

std::vector<Store::File> Store::variants(Key key) {
  const fs::path path = path_for(key);
  const std::string name = path.filename();
  std::vector<File> files;
  add_files(path.parent_path(), name.substr(0, name.rfind('-')), files);
  std::erase_if(files, [&](const File& file) { return file.path.extension() != path.extension(); });
  if (files.empty()) explain_miss(key, path);
  sort_by_use(files);
  return files;
}

void Store::explain_miss(const Key& key, const fs::path& path) {
  if (!explains_) return;
  const std::string name = path.filename();
  std::vector<File> alike;
  add_files(path.parent_path(), name.substr(0, name.find('-')), alike);
  sort_by_use(alike);
  std::vector<std::string> differences;
  if (const std::optional<Entry> nearest = alike.empty() ? std::nullopt : read_file(alike[0].path)) {
    for (const auto& [factor, now] : key.context) {
      const auto then = std::ranges::find(nearest->record, factor, &Record::value_type::first);
      if (then != nearest->record.end() && then->second != now)
        differences.push_back(concat("the ", factor, " was '", then->second, "' and is '", now, '\''));
    }
  }
  say(false, concat("miss for the ", key.kind, ' ', key.subject.substr(0, key.subject.find('\n')), ": ",
                    differences.empty() ? "no sound entry is stored for it" : join(differences)));
}

void Store::write(Key key, std::string payload) {
  const fs::path path = path_for(key);
  Entry entry{{{key.kind, key.subject}}, std::move(payload)};
  entry.record.insert(entry.record.end(), key.context.begin(), key.context.end());
  const std::string bytes = encode(path.filename().string(), entry);
  std::error_code error = llvm::sys::fs::create_directories(folder_.string(), true, llvm::sys::fs::owner_all);
  if (!is_trusted(path.parent_path() / "")) return;
  if (!error) error = llvm::sys::fs::create_directory(path.parent_path().string());
  if (!error) error = write_atomically(path, bytes);
  if (error) return say(true, concat("it cannot be written: ", error.message()));
  count_written(std::ssize(bytes));
}

void Store::count_written(int64_t bytes) {
  // Pruning resets the ledger, which would lose what another thread adds meanwhile.
  static std::mutex accounting;
  const std::scoped_lock lock(accounting);
  const int ledger =
      open((folder_ / kLedger).c_str(), O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0664);
  const std::string blocks(ceil_div(bytes, kBlock), '.');
  const int64_t total = ::write(ledger, blocks.data(), blocks.size()) > 0 ? lseek(ledger, 0, SEEK_END) : 0;
  close(ledger);
  // With room to spare, the next write does not prune again.
  if (total * kBlock > most_bytes_) prune(most_bytes_ - most_bytes_ / 8);
}

std::vector<Store::File> Store::files() const {
  std::vector<File> files;
  for (const fs::path& shard : children_of(folder_)) {
    if (is_shard(shard)) add_files(shard, "", files);
  }
  sort_by_use(files);
  return files;
}

int64_t Store::prune(int64_t most_bytes) {
  int64_t total = 0;
  int64_t kept = 0;
  int64_t removed = 0;
  std::error_code error;
  for (const File& file : files()) {
    total += file.bytes;
    if (total <= most_bytes) {
      kept = total;
    } else if (fs::remove(file.path, error)) {
      ++removed;
      rmdir(file.path.parent_path().c_str());  // only if it is empty now
    }
  }
  if (fs::is_regular_file(fs::symlink_status(folder_ / kLedger, error)))
    kept == 0 ? void(fs::remove(folder_ / kLedger, error))
              : fs::resize_file(folder_ / kLedger, kept / kBlock, error);
  return removed;
}

void Store::say(bool is_warning, std::string text) {
  const std::scoped_lock lock(mutex_);
  messages_.push_back({is_warning, std::move(text)});
}

std::vector<Message> Store::take_messages() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(messages_, {});
}

}  // namespace firesteel::cache
