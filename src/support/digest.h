#pragma once

#include <string>
#include <string_view>

namespace firesteel {

/// A cryptographic hash, as 32 hexadecimal digits.
std::string digest(std::string_view bytes);

}  // namespace firesteel
