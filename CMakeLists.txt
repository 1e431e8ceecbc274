cmake_minimum_required(VERSION 3.24)
project(firesteel LANGUAGES CXX)

option(FIRESTEEL_PYTHON "Build the Python extension, which needs PyTorch" ON)
option(FIRESTEEL_TESTS "Build the tests of the core" OFF)
option(FIRESTEEL_SANITIZE "Use ASan and UBSan, and build the fuzzers, which needs Clang" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_MESSAGE NEVER)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-psabi -ffunction-sections)
add_link_options(-Wl,--gc-sections)
if(FIRESTEEL_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS")
  add_compile_options(-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
endif()

include(cmake/LLVM.cmake)
find_package(Threads REQUIRED)
find_package(Boost REQUIRED CONFIG)

# The graph and its passes, which a user's own pass links too.
file(GLOB_RECURSE ir_sources CONFIGURE_DEPENDS src/symbolic/*.cpp src/ir/*.cpp src/passes/*.cpp)
add_library(firesteel_ir STATIC ${ir_sources})
target_include_directories(firesteel_ir PUBLIC src)
target_link_libraries(firesteel_ir PRIVATE Boost::headers)

# Everything else that does not need PyTorch.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/src/(torch|symbolic|ir|passes)/|/microkernels\\.cpp$")
add_library(firesteel_core STATIC ${core_sources})
target_link_libraries(firesteel_core PRIVATE firesteel_llvm PUBLIC firesteel_ir Threads::Threads)

# NVRTC compiles the device libraries at run time, so they are built in as text.
foreach(name device_library hopper_instructions tile_library attention_library)
  set(library "${CMAKE_SOURCE_DIR}/src/codegen/cuda/${name}.cuh")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${library}")
  file(READ "${library}" ${name})
endforeach()
file(CONFIGURE OUTPUT generated/device_library_text.h @ONLY CONTENT
     "inline constexpr const char* kDeviceLibraryText = R\"cuda(@device_library@)cuda\";
inline constexpr const char* kTileLibraryText = R\"cuda(@hopper_instructions@@tile_library@@attention_library@)cuda\";\n")
target_include_directories(firesteel_core PRIVATE "${CMAKE_BINARY_DIR}/generated")

file(GLOB_RECURSE own_files CONFIGURE_DEPENDS src/*.cpp src/*.h src/*.cuh python/*.py)
add_custom_command(OUTPUT generated/build_identity.h DEPENDS ${own_files} VERBATIM
  COMMAND "${CMAKE_COMMAND}" "-DSOURCES=${own_files}" "-DTOOLS=${llvm_version}" -DHEADER=generated/build_identity.h
          -P "${CMAKE_SOURCE_DIR}/cmake/BuildIdentity.cmake")
target_sources(firesteel_core PRIVATE generated/build_identity.h)

function(add_microkernels isa)
  add_library(microkernels_${isa} OBJECT src/library/cpu/microkernels.cpp)
  target_include_directories(microkernels_${isa} PRIVATE src)
  target_compile_definitions(microkernels_${isa} PRIVATE FIRESTEEL_MICROKERNELS=k${isa}Microkernels)
  target_compile_options(microkernels_${isa} PRIVATE -O2 -ffp-contract=fast ${ARGN})
  target_sources(firesteel_core PRIVATE $<TARGET_OBJECTS:microkernels_${isa}>)
endfunction()
add_microkernels(Baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_microkernels(Avx2 -march=x86-64-v3 -mprfchw)
  add_microkernels(Avx512 -march=x86-64-v4 -mprfchw)
endif()

if(FIRESTEEL_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  include(cmake/Torch.cmake)
  file(GLOB_RECURSE torch_sources CONFIGURE_DEPENDS src/torch/*.cpp)
  python_add_library(_core MODULE WITH_SOABI ${torch_sources})
  target_link_libraries(_core PRIVATE firesteel_core firesteel_libtorch)
  # Triton and others bring their own LLVM into the process, so ours must not be visible.
  target_link_options(_core PRIVATE -Wl,--exclude-libs,ALL)
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY firesteel)
  file(GENERATE OUTPUT firesteel/torch_version.txt CONTENT "${TORCH_VERSION}")
  install(TARGETS _core DESTINATION firesteel)
  install(FILES "${CMAKE_BINARY_DIR}/firesteel/torch_version.txt" DESTINATION firesteel)
  include(cmake/PassPackage.cmake)
endif()

if(FIRESTEEL_TESTS)
  find_package(GTest REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/core/*.cpp)
  add_executable(core_tests ${test_sources})
  target_link_libraries(core_tests PRIVATE firesteel_core GTest::gmock GTest::gtest_main)

  find_package(Boost REQUIRED CONFIG COMPONENTS context)
  add_library(cuda_emulator MODULE tests/emulator/emulator.cpp tests/emulator/hopper.cpp)
  target_include_directories(cuda_emulator PRIVATE src)
  target_link_libraries(cuda_emulator PRIVATE Boost::context ${CMAKE_DL_LIBS})
  # A misaligned vector, which a GPU refuses, must not pass here either.
  target_compile_definitions(cuda_emulator PRIVATE
    "FIRESTEEL_KERNEL_COMPILER=\"${CMAKE_CXX_COMPILER} -std=c++20 -w -Wno-psabi -shared -fPIC -ffp-contract=off \
-fsanitize=alignment -fsanitize-undefined-trap-on-error -include '${CMAKE_SOURCE_DIR}/tests/emulator/kernel_environment.h'\"")
  install(TARGETS cuda_emulator DESTINATION firesteel)
endif()

if(FIRESTEEL_SANITIZE)
  foreach(target ir_parser cache_reader)
    add_executable(fuzz_${target} tests/fuzzers/${target}.cpp)
    target_link_libraries(fuzz_${target} PRIVATE firesteel_core)
    target_link_options(fuzz_${target} PRIVATE -fsanitize=fuzzer)
  endforeach()
elseif(FIRESTEEL_TESTS)
  # This keeps them compiling, and gives clang-tidy their flags.
  add_library(fuzzers OBJECT tests/fuzzers/ir_parser.cpp tests/fuzzers/cache_reader.cpp)
  target_link_libraries(fuzzers PRIVATE firesteel_core)
endif()
