# Everything before `engine` builds without torch. scripts/layers.py has the order of the folders.

treadle_library(base FOLDERS base LINKS treadle_fmt)
treadle_library(graph FOLDERS graph batch ops passes models schedule compiler objectives
                LINKS treadle_base treadle_json)
add_subdirectory(backends/cpu/kernels)
if(TREADLE_HAS_CUDA)
  add_subdirectory(backends/cuda/kernels)
endif()
add_subdirectory(channel)
add_subdirectory(hlo)
add_subdirectory(trace)

# The files of sampler/ and train/ that handle no tensor.
set(tensor_free sampler/batcher.cpp sampler/cache_slots.cpp sampler/pages.cpp
                sampler/prefix_cache.cpp train/advantages.cpp train/learning_rate.cpp)
target_sources(treadle_graph PRIVATE ${tensor_free})
add_subdirectory(plan)

if(NOT TREADLE_TORCH)
  return()
endif()

set(with_cuda_headers backends/gpu.cpp runtime/cuda_graph.cpp)
treadle_library(engine FOLDERS backends backends/aten backends/cpu backends/cuda backends/reference
                               distributed runtime checkpoint selftest engine sampler train
                EXCEPT ${tensor_free} ${with_cuda_headers}
                LINKS treadle_graph treadle_cpu treadle_torch OpenMP::OpenMP_CXX)
if(TREADLE_HAS_CUDA)
  target_link_libraries(treadle_engine PRIVATE treadle_cuda)
  set_property(SOURCE backends/cuda/cuda_ops.cpp PROPERTY COMPILE_DEFINITIONS TREADLE_HAS_CUDA)
endif()
# Apart, so that no other file sees CUDA's headers.
add_library(treadle_gpu OBJECT ${with_cuda_headers})
target_link_libraries(treadle_gpu PRIVATE treadle_base treadle_torch treadle_torch_cuda)
target_link_libraries(treadle_engine PRIVATE treadle_gpu)
target_precompile_headers(treadle_engine PRIVATE backends/tensor.h)

if(TREADLE_PYTHON)
  file(GLOB bindings CONFIGURE_DEPENDS bindings/*.cpp)
  treadle_python_module(_engine SOURCES ${bindings} LINKS treadle_engine treadle_channel)
  target_compile_options(_engine PRIVATE -O1)
  target_precompile_headers(_engine PRIVATE backends/tensor.h <pybind11/pybind11.h>)

  if(SKBUILD)
    configure_file(${PROJECT_SOURCE_DIR}/cmake/build_info.py.in _build_info.py)
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_build_info.py DESTINATION treadle)
  else()
    configure_file(${PROJECT_SOURCE_DIR}/cmake/build_info.py.in
                   ${TREADLE_PACKAGE_FOLDER}/_build_info.py)
  endif()
endif()
