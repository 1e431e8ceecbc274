# Defines the target firesteel_libtorch, and TORCH_VERSION, from the PyTorch that Python imports.
# PyTorch's own CMake package is not used, since it insists on a CUDA toolkit.
# pip's isolated build hides the environment's own PyTorch behind PYTHONPATH and brings the newest.
# The environment's is the one that the extension will meet, so it is tried first.
foreach(python_flag -E -B)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" ${python_flag} "${CMAKE_CURRENT_LIST_DIR}/find_torch.py"
    OUTPUT_VARIABLE torch_facts OUTPUT_STRIP_TRAILING_WHITESPACE
    ERROR_VARIABLE torch_problem RESULT_VARIABLE torch_status)
  if(NOT torch_status)
    break()
  endif()
endforeach()
if(torch_status)
  message(FATAL_ERROR "${torch_problem}")
endif()
list(GET torch_facts 0 TORCH_VERSION)
list(GET torch_facts 1 torch_root)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Firesteel needs PyTorch 2.11 or later, not ${TORCH_VERSION}. Run: pip install --upgrade torch")
endif()

add_library(firesteel_libtorch INTERFACE)
target_include_directories(firesteel_libtorch SYSTEM INTERFACE "${torch_root}/include"
                           "${torch_root}/include/torch/csrc/api/include")
foreach(library c10 torch_cpu torch_python)
  target_link_libraries(firesteel_libtorch INTERFACE "${torch_root}/lib/lib${library}.so")
endforeach()
