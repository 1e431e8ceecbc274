# Installs what a pass outside this tree is built with: headers, a static library and a CMake package.
file(GLOB_RECURSE pass_headers CONFIGURE_DEPENDS src/support/*.h src/symbolic/*.h src/ir/*.h src/passes/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pass_headers})
set(interface "")
foreach(header IN LISTS pass_headers)
  file(SHA256 "${header}" hash)
  string(SHA256 interface "${interface}${hash}")
endforeach()
set_source_files_properties(src/torch/python/passes.cpp PROPERTIES COMPILE_DEFINITIONS "FIRESTEEL_INTERFACE=\"${interface}\"")

configure_file(cmake/FiresteelConfig.cmake.in FiresteelConfig.cmake @ONLY)
install(FILES "${CMAKE_BINARY_DIR}/FiresteelConfig.cmake" DESTINATION firesteel/cmake)
install(TARGETS firesteel_ir DESTINATION firesteel/lib)
install(DIRECTORY src/support src/symbolic src/ir src/passes DESTINATION firesteel/include FILES_MATCHING PATTERN *.h)
