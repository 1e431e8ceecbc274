# Defines the target firesteel_llvm: the static LLVM libraries that generate code for this CPU.
set(llvm_major 22)
find_program(LLVM_CONFIG NAMES llvm-config-${llvm_major} llvm-config)

function(ask_llvm result)
  execute_process(COMMAND "${LLVM_CONFIG}" ${ARGN} OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE
                  ERROR_QUIET)
  separate_arguments(answer UNIX_COMMAND "${answer}")
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

ask_llvm(llvm_version --version)
ask_llvm(llvm_headers --includedir)
ask_llvm(llvm_archives --link-static --libfiles orcjit nativecodegen scalaropts)
if(NOT llvm_version MATCHES "^${llvm_major}\\." OR NOT llvm_archives OR NOT EXISTS "${llvm_headers}/llvm/IR/Module.h")
  unset(LLVM_CONFIG CACHE)
  message(FATAL_ERROR
    "Firesteel needs the headers and static libraries of LLVM ${llvm_major}, and did not find them.\n"
    "On Debian or Ubuntu, run:\n"
    "  sudo apt-get install llvm-${llvm_major}-dev zlib1g-dev libzstd-dev\n"
    "If LLVM ${llvm_major} is installed elsewhere, name it:\n"
    "  pip install . -C cmake.define.LLVM_CONFIG=/path/to/bin/llvm-config\n")
endif()

find_library(ZLIB_ARCHIVE libz.a REQUIRED)
find_library(ZSTD_ARCHIVE libzstd.a REQUIRED)
add_library(firesteel_llvm INTERFACE)
target_include_directories(firesteel_llvm SYSTEM INTERFACE "${llvm_headers}")
target_link_libraries(firesteel_llvm INTERFACE ${llvm_archives} "${ZLIB_ARCHIVE}" "${ZSTD_ARCHIVE}" ${CMAKE_DL_LIBS})
