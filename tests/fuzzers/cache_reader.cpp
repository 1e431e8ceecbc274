#include <cstdlib>

#include "cache/entry.h"
#include "support/digest.h"
#include "support/text.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace firesteel;
  const std::string bytes(data, size);
  cache::is_entry_name(bytes);
  cache::decode("name", bytes);
  // With a right checksum, the bytes reach the parser of the record.
  if (!cache::decode("name", concat("firesteel cache entry ", digest("name" + digest(bytes)), '\n', bytes)))
    std::abort();

  const cache::Entry entry{{{"factor", bytes}}, bytes};
  const std::optional<cache::Entry> again = cache::decode("name", cache::encode("name", entry));
  if (!again || again->record != entry.record || again->payload != bytes) std::abort();
  return 0;
}
