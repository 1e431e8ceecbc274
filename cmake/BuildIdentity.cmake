# A script that writes a digest of SOURCES and TOOLS to HEADER. Every key of the cache includes it.
set(identity "${TOOLS}")
foreach(source IN LISTS SOURCES)
  file(SHA256 "${source}" hash)
  string(SHA256 identity "${identity}${hash}")
endforeach()
string(SUBSTRING "${identity}" 0 32 identity)
file(WRITE "${HEADER}" "inline constexpr const char* kBuildIdentity = \"${identity}\";\n")
